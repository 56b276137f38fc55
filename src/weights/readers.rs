//! Threads that fill memory with buckets, several reads at once.

use std::{
    ops::Range,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        mpsc::{Receiver, Sender, channel},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::throttle::Throttle;
use crate::{
    backend::Window,
    checkpoint::{Caching, FileReader},
    error::{Error, Result},
    plan::Buckets,
    size::{KIB, MIB},
    trace::{Activity, Trace},
};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How one bucket gets to where the device takes it from.
#[derive(Clone)]
pub struct Route {
    /// `None` if the RAM tier already has it.
    pub read: Option<Caching>,
    pub ram: Option<Window>,
    pub target: Window,
}

#[derive(Default)]
struct Progress {
    jobs_left: usize,
    cancelled: bool,
    error: Option<Error>,
}

/// A bucket on its way.
#[derive(Default)]
pub struct PendingRead {
    progress: Mutex<Progress>,
    changed: Condvar,
}

impl PendingRead {
    /// Until no reader has the bucket's memory any more, or the time is up.
    pub fn wait(&self, timeout: Duration) {
        drop(
            self.changed.wait_timeout_while(lock(&self.progress), timeout, |progress| progress.jobs_left > 0),
        );
    }

    /// Waits for the outcome.
    pub fn finish(&self) -> Result<()> {
        self.wait(Duration::MAX);
        lock(&self.progress).error.take().map_or(Ok(()), Err)
    }

    pub fn is_done(&self) -> bool {
        lock(&self.progress).jobs_left == 0
    }

    pub fn cancel(&self) {
        lock(&self.progress).cancelled = true;
        self.changed.notify_all();
    }

    /// Whether the time came before a cancellation did.
    fn sleep_until(&self, time: Instant) -> bool {
        let timeout = time.saturating_duration_since(Instant::now());
        let waited =
            self.changed.wait_timeout_while(lock(&self.progress), timeout, |progress| !progress.cancelled);
        !waited.unwrap_or_else(PoisonError::into_inner).0.cancelled
    }
}

/// A range of a bucket's bytes.
struct Job {
    buckets: Arc<Buckets>,
    bucket: usize,
    range: Range<u64>,
    route: Route,
}

pub struct Readers {
    jobs: Option<Sender<(Job, Arc<PendingRead>)>>,
    threads: Vec<JoinHandle<()>>,
    throttle: Option<Arc<Throttle>>,
    /// For all that they fetch for a GPU.
    pub link: Option<Throttle>,
}

impl Readers {
    pub fn start(read_limit: Option<u64>, link_limit: Option<u64>, trace: &Arc<Trace>) -> Result<Self> {
        let (sender, receiver) = channel();
        let receiver = Arc::new(Mutex::new(receiver));
        let throttle = read_limit.map(|rate| Arc::new(Throttle::new(rate)));
        // Four reads at once fill an NVMe drive; copies into device memory gain from a few more.
        let count = std::thread::available_parallelism().map_or(4, usize::from).clamp(4, 8);
        let threads = (0..count).map(|number| {
            let reader = Reader {
                number,
                files: FileReader::default(),
                throttle: throttle.clone(),
                trace: trace.clone(),
            };
            let receiver = receiver.clone();
            std::thread::Builder::new()
                .name(format!("reader {number}"))
                .spawn(move || reader.serve(&receiver))
        });
        let threads = threads
            .collect::<Result<_, _>>()
            .map_err(|e| Error::OutOfMemory(format!("cannot start a thread: {e}")))?;
        Ok(Self { jobs: Some(sender), threads, throttle, link: link_limit.map(Throttle::new) })
    }

    /// # Safety
    /// Until the read is done, nothing else may touch the route's target, nor write its RAM
    /// block, nor read that block if this fills it.
    pub unsafe fn fetch(&self, buckets: &Arc<Buckets>, bucket: usize, route: Route) -> Arc<PendingRead> {
        // A simulated device's memory has no room.
        let bytes = if route.target.is_empty() { 0 } else { buckets.buckets[bucket].bytes };
        let step = (bytes / 4).next_multiple_of(64 * KIB).clamp(256 * KIB, 4 * MIB);
        let pending = Arc::new(PendingRead::default());
        lock(&pending.progress).jobs_left = bytes.div_ceil(step) as usize;
        let starts = (0..bytes).step_by(step as usize);
        // The last job takes the route itself: no window may outlive the read.
        for (start, route) in starts.zip(std::iter::repeat_n(route, bytes.div_ceil(step) as usize)) {
            let job = Job { buckets: buckets.clone(), bucket, range: start..bytes.min(start + step), route };
            let sent = self.jobs.as_ref().is_some_and(|jobs| jobs.send((job, pending.clone())).is_ok());
            assert!(sent, "the readers run until they are dropped");
        }
        pending
    }

    /// Gives back the time that cancelled reads had reserved.
    pub fn forget_cancelled(&self) {
        self.throttle.as_deref().into_iter().chain(&self.link).for_each(Throttle::forget);
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.jobs = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

struct Reader {
    number: usize,
    files: FileReader,
    throttle: Option<Arc<Throttle>>,
    trace: Arc<Trace>,
}

impl Reader {
    fn serve(mut self, jobs: &Mutex<Receiver<(Job, Arc<PendingRead>)>>) {
        loop {
            let Ok((job, pending)) = lock(jobs).recv() else { return };
            let cancelled = lock(&pending.progress).cancelled;
            let outcome = if cancelled { Err(Error::Interrupted) } else { self.run(&job, &pending) };
            drop(job);
            let mut progress = lock(&pending.progress);
            progress.jobs_left -= 1;
            progress.error = progress.error.take().or(outcome.err());
            pending.changed.notify_all();
        }
    }

    fn run(&mut self, job: &Job, pending: &PendingRead) -> Result<()> {
        let Route { read, ram, target } = &job.route;
        if let Some(caching) = *read {
            self.read(job, ram.as_ref().unwrap_or(target), caching, pending)?;
        }
        if let Some(ram) = ram {
            let range = job.range.start as usize..job.range.end as usize;
            let start = Instant::now();
            // SAFETY: by `fetch`'s contract, and because a bucket's jobs have disjoint ranges.
            unsafe {
                target.write(range.clone(), |memory| {
                    memory.copy_from_slice(ram.read(range));
                    Ok(())
                })?;
            }
            self.trace.record(Activity::HostCopy(self.number), start, start.elapsed());
        }
        Ok(())
    }

    fn read(&mut self, job: &Job, target: &Window, caching: Caching, pending: &PendingRead) -> Result<()> {
        let tiles = &job.buckets.tiles[job.buckets.buckets[job.bucket].tiles.clone()];
        let pieces = tiles
            .iter()
            .flat_map(|tile| tile.layout.pieces.iter().map(|(at, span)| (tile.offset + at, span)));
        let parts = pieces.filter_map(|(at, span)| {
            let start = at.max(job.range.start);
            let end = (at + span.bytes).min(job.range.end);
            (start < end).then(|| (start as usize..end as usize, span.slice(start - at..end - at)))
        });
        let bytes = parts.clone().map(|(_, span)| span.bytes).sum();
        let start = Instant::now();
        let allowed_end = self.throttle.as_ref().map(|throttle| throttle.reserve(bytes));
        for (range, span) in parts {
            // SAFETY: by `fetch`'s contract, and because a bucket's jobs have disjoint ranges.
            unsafe { target.write(range, |memory| self.files.read(&span, memory, caching)) }?;
        }
        if allowed_end.is_some_and(|end| !pending.sleep_until(end)) {
            return Err(Error::Interrupted);
        }
        self.trace.count(|counts| counts.read_bytes += bytes);
        self.trace.record(Activity::Read(self.number), start, start.elapsed());
        Ok(())
    }
}
