//! Where the time goes: totals for the report and, on request, a timeline.

use std::{
    io::Write,
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use crate::error::{Error, Result};

/// A timeline stops growing here, at about 100 MB of JSON.
const MAX_EVENTS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// The numbered reader thread reads a file.
    Read(usize),
    /// The numbered reader thread copies from the RAM tier.
    HostCopy(usize),
    /// The GPU copies weights.
    Upload,
    Compute,
    CpuCompute,
    WaitForWeights,
    WaitForGpu,
    Pass,
    TowerPass,
}

impl Activity {
    /// The event's name, and the number and name of its track.
    fn labels(self) -> (&'static str, usize, String) {
        match self {
            Self::Pass => ("pass", 1, "passes".into()),
            Self::TowerPass => ("vision tower", 1, "passes".into()),
            Self::WaitForWeights => ("wait for weights", 2, "host".into()),
            Self::WaitForGpu => ("wait for GPU", 2, "host".into()),
            Self::Compute => ("compute", 3, "GPU kernels".into()),
            Self::CpuCompute => ("compute", 5, "CPU kernels".into()),
            Self::Upload => ("upload", 4, "GPU copies".into()),
            Self::Read(reader) => ("read", 6 + reader, format!("reader {reader}")),
            Self::HostCopy(reader) => ("copy from RAM", 6 + reader, format!("reader {reader}")),
        }
    }
}

/// Running totals. Times are wall time during which at least one thread did the thing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub read_bytes: u64,
    pub upload_bytes: u64,
    /// The experts that rows chose, and those of them that were in VRAM or in RAM already.
    pub expert_bytes: u64,
    pub expert_vram_bytes: u64,
    pub expert_ram_bytes: u64,
    pub dispatches: u64,
    pub cpu_bytes: u64,
    pub submissions: u64,
    pub gpu_waits: u64,
    pub hand_overs: u64,
    pub passes: u64,
    pub read_seconds: f64,
    pub upload_seconds: f64,
    /// The readers' part of that.
    pub host_copy_seconds: f64,
    pub gpu_seconds: f64,
    pub cpu_seconds: f64,
    pub stall_seconds: f64,
    pub gpu_wait_seconds: f64,
}

impl Counts {
    pub fn kernel_seconds(&self) -> f64 {
        self.gpu_seconds + self.cpu_seconds
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            read_bytes: self.read_bytes - earlier.read_bytes,
            upload_bytes: self.upload_bytes - earlier.upload_bytes,
            expert_bytes: self.expert_bytes - earlier.expert_bytes,
            expert_vram_bytes: self.expert_vram_bytes - earlier.expert_vram_bytes,
            expert_ram_bytes: self.expert_ram_bytes - earlier.expert_ram_bytes,
            dispatches: self.dispatches - earlier.dispatches,
            submissions: self.submissions - earlier.submissions,
            gpu_waits: self.gpu_waits - earlier.gpu_waits,
            hand_overs: self.hand_overs - earlier.hand_overs,
            host_copy_seconds: self.host_copy_seconds - earlier.host_copy_seconds,
            passes: self.passes - earlier.passes,
            read_seconds: self.read_seconds - earlier.read_seconds,
            upload_seconds: self.upload_seconds - earlier.upload_seconds,
            gpu_seconds: self.gpu_seconds - earlier.gpu_seconds,
            cpu_seconds: self.cpu_seconds - earlier.cpu_seconds,
            cpu_bytes: self.cpu_bytes - earlier.cpu_bytes,
            stall_seconds: self.stall_seconds - earlier.stall_seconds,
            gpu_wait_seconds: self.gpu_wait_seconds - earlier.gpu_wait_seconds,
        }
    }
}

/// The union of intervals that arrive roughly in order of their ends.
#[derive(Default)]
struct Busy(Vec<(Instant, Instant)>);

impl Busy {
    /// The seconds of this interval that no recent one covered.
    fn add(&mut self, mut start: Instant, mut end: Instant) -> f64 {
        let mut covered = Duration::ZERO;
        self.0.retain(|&(from, to)| {
            let apart = to < start || from > end;
            if !apart {
                start = start.min(from);
                end = end.max(to);
                covered += to - from;
            }
            apart
        });
        if self.0.len() == 64 {
            self.0.remove(0);
        }
        self.0.push((start, end));
        (end - start).saturating_sub(covered).as_secs_f64()
    }
}

#[derive(Default)]
struct State {
    counts: Counts,
    reading: Busy,
    copying: Busy,
    timeline: Option<Vec<(Activity, Instant, Duration)>>,
}

#[derive(Default)]
pub struct Trace(Mutex<State>);

impl Trace {
    pub fn with_timeline() -> Self {
        Self(Mutex::new(State { timeline: Some(Vec::new()), ..State::default() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn counts(&self) -> Counts {
        self.state().counts
    }

    pub fn count(&self, update: impl FnOnce(&mut Counts)) {
        update(&mut self.state().counts);
    }

    pub fn record(&self, activity: Activity, start: Instant, duration: Duration) {
        let state = &mut *self.state();
        let counts = &mut state.counts;
        let seconds = duration.as_secs_f64();
        match activity {
            Activity::Read(_) => counts.read_seconds += state.reading.add(start, start + duration),
            Activity::HostCopy(_) => {
                let seconds = state.copying.add(start, start + duration);
                counts.upload_seconds += seconds;
                counts.host_copy_seconds += seconds;
            }
            Activity::Upload => counts.upload_seconds += seconds,
            Activity::Compute => counts.gpu_seconds += seconds,
            Activity::CpuCompute => counts.cpu_seconds += seconds,
            Activity::WaitForWeights => counts.stall_seconds += seconds,
            Activity::WaitForGpu => counts.gpu_wait_seconds += seconds,
            Activity::Pass => counts.passes += 1,
            Activity::TowerPass => {}
        }
        if let Some(timeline) = state.timeline.as_mut().filter(|timeline| timeline.len() < MAX_EVENTS) {
            timeline.push((activity, start, duration));
        }
    }

    /// Writes the timeline in the Trace Event format, which Perfetto opens.
    pub fn write_timeline(&self, path: &Path) -> Result<()> {
        let timeline = self.state().timeline.clone().unwrap_or_default();
        let origin = timeline.iter().map(|event| event.1).min().unwrap_or_else(Instant::now);
        let mut tracks = std::collections::BTreeMap::new();
        let mut events = Vec::new();
        for (activity, start, duration) in timeline {
            let (name, track, track_name) = activity.labels();
            tracks.insert(track, track_name);
            let start = (start - origin).as_micros();
            let duration = duration.as_micros();
            events.push(format!(
                r#"{{"name":"{name}","ph":"X","pid":1,"tid":{track},"ts":{start},"dur":{duration}}}"#
            ));
        }
        events.extend(tracks.iter().map(|(track, name)| {
            format!(r#"{{"name":"thread_name","ph":"M","pid":1,"tid":{track},"args":{{"name":"{name}"}}}}"#)
        }));
        std::fs::File::create(path)
            .and_then(|mut file| writeln!(file, "{{\"traceEvents\":[\n{}\n]}}", events.join(",\n")))
            .map_err(Error::io("write", path))
    }
}

/// How work is watched from outside: where it notes its time, and how it is told to stop.
#[derive(Clone, Default)]
pub struct Monitor {
    pub trace: Arc<Trace>,
    pub interrupt: Arc<AtomicBool>,
}

impl Monitor {
    /// With a trace of its own.
    pub fn new(interrupt: &Arc<AtomicBool>) -> Self {
        Self { trace: Arc::default(), interrupt: interrupt.clone() }
    }

    pub fn check_interrupt(&self) -> Result<()> {
        if self.interrupt.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_reads_count_once() {
        let trace = Trace::default();
        let origin = Instant::now();
        for (reader, start, length) in [(0, 1, 2), (1, 4, 1), (2, 0, 6), (0, 8, 1)] {
            trace.record(
                Activity::Read(reader),
                origin + Duration::from_secs(start),
                Duration::from_secs(length),
            );
        }
        assert_eq!(trace.counts().read_seconds, 7.0);
    }
}
