//! A GPU and a CPU that compute nothing, and only keep a clock of what their work would take.
//!
//! The GPU has one queue for copies and kernels. The host's time passes while the CPU computes, and while it
//! records or waits for the GPU. Every result is zeros, but for experts, which are chosen evenly.

use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use super::{
    buffer::{Buffer, Place},
    host_block::{HOST_ALIGNMENT, HostBlock},
    info::{Api, DeviceInfo, Upload},
    kernel::{Choice, Kernel, Route},
    ledger::{Claim, Ledger},
    memory::DeviceMemory,
    pair::Processor,
    remembered::Remembered,
    seam::{Backend, Device, Read, Staging, Submission, Traits},
    window::Window,
};
use crate::{error::Result, random::Random, size::GIB, trace::Monitor};

const RECORDING_SECONDS: f64 = 2e-6;
const SUBMISSION_SECONDS: f64 = 20e-6;
const DISPATCHES_PER_SUBMISSION: usize = 64;

pub type KernelSeconds = Box<dyn Fn(Processor, &Kernel) -> f64 + Send + Sync>;

pub struct Costs {
    pub kernel_seconds: KernelSeconds,
    pub link_bytes_per_second: f64,
    pub ram_bytes_per_second: f64,
    /// Of the readers, which meanwhile take half of the cores.
    pub copied_bytes_per_second: f64,
    pub pinnable_bytes: u64,
    /// Each wait for the GPU ends so much later than the work does.
    pub hand_over_seconds: f64,
}

/// In seconds.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub now: f64,
    pub cpu: f64,
    pub gpu: f64,
    /// Of that, what could run while the CPU computes other experts.
    pub gpu_experts: f64,
    pub link: f64,
    pub hand_overs: f64,
    /// The host records and submits.
    pub host: f64,
}

struct Recorded {
    seconds: f64,
    not_before: f64,
    is_upload: bool,
}

#[derive(Default)]
struct Clock {
    totals: Totals,
    recorded: Vec<Recorded>,
    /// When each ends.
    submissions: Vec<f64>,
    uploads_end: f64,
    copies_end: f64,
    pinned_bytes: u64,
}

pub struct Machine {
    costs: Costs,
    clock: Mutex<Clock>,
}

impl Machine {
    pub fn new(costs: Costs) -> Arc<Self> {
        Arc::new(Self { costs, clock: Mutex::new(Clock { submissions: vec![0.0], ..Clock::default() }) })
    }

    pub fn device(self: &Arc<Self>, processor: Processor) -> Arc<dyn Device> {
        let info = DeviceInfo { name: "simulated".into(), backend: Api::Vulkan, software: false };
        Arc::new(SimulatedDevice { machine: self.clone(), processor, info, ledger: Ledger::new(None) })
    }

    pub fn totals(&self) -> Totals {
        self.clock().totals
    }

    fn clock(&self) -> MutexGuard<'_, Clock> {
        self.clock.lock().unwrap()
    }
}

struct SimulatedDevice {
    machine: Arc<Machine>,
    processor: Processor,
    info: DeviceInfo,
    ledger: Ledger,
}

impl Device for SimulatedDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn driver(&self) -> String {
        "none".into()
    }

    fn traits(&self) -> Traits {
        let is_cpu = self.processor == Processor::Helper;
        Traits {
            shares_host_memory: is_cpu,
            is_cpu,
            routes_experts: !is_cpu,
            max_binding_bytes: GIB,
            backend_bytes: 0,
        }
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn memory(&self) -> Option<DeviceMemory> {
        None
    }

    fn uploads(&self) -> Vec<Upload> {
        vec![Upload::Ring]
    }

    fn remembered(&self, _: &str) -> Option<Remembered> {
        None
    }

    fn warm_up_count(&self) -> u64 {
        0
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn backend(self: Arc<Self>, monitor: Monitor) -> Result<Box<dyn Backend>> {
        let is_gpu = self.processor == Processor::Main;
        Ok(Box::new(SimulatedBackend {
            machine: self.machine.clone(),
            is_gpu,
            monitor,
            random: Random::new(0),
            is_in_experts: false,
        }))
    }
}

#[derive(Default)]
struct Memory {
    /// For a staging buffer, when the readers have filled it.
    filled_at: Mutex<f64>,
    choices: Mutex<Vec<Choice>>,
}

fn no_room() -> Window {
    HostBlock::new(1).unwrap().window().skip(HOST_ALIGNMENT as usize)
}

struct SimulatedStaging(Buffer, Arc<Machine>);

impl Staging for SimulatedStaging {
    fn buffer(&self) -> &Buffer {
        &self.0
    }

    fn open(&self, bytes: u64) -> Result<Window> {
        let mut clock = self.1.clock();
        clock.copies_end =
            clock.copies_end.max(clock.totals.now) + bytes as f64 / self.1.costs.copied_bytes_per_second;
        *self.0.memory::<Memory>().filled_at.lock().unwrap() = clock.copies_end;
        Ok(no_room())
    }

    fn close(&self) {}
}

struct SimulatedBackend {
    machine: Arc<Machine>,
    is_gpu: bool,
    monitor: Monitor,
    random: Random,
    /// From a choice of experts until the next norm.
    is_in_experts: bool,
}

impl SimulatedBackend {
    fn record(&mut self, work: Recorded) -> Result<()> {
        let mut clock = self.machine.clock();
        clock.totals.now += RECORDING_SECONDS;
        clock.totals.host += RECORDING_SECONDS;
        *(if work.is_upload { &mut clock.totals.link } else { &mut clock.totals.gpu }) += work.seconds;
        clock.recorded.push(work);
        let is_full = clock.recorded.len() >= DISPATCHES_PER_SUBMISSION;
        drop(clock);
        if is_full { self.submit().map(drop) } else { Ok(()) }
    }

    fn cross_link(&mut self, bytes: u64, not_before: f64) -> Result<()> {
        let seconds = bytes as f64 / self.machine.costs.link_bytes_per_second;
        self.record(Recorded { seconds, not_before, is_upload: true })
    }

    /// The link and the readers take their part of RAM's bandwidth and of the cores.
    fn compute(&self, seconds: f64, bytes: u64) {
        let costs = &self.machine.costs;
        let mut clock = self.machine.clock();
        let beside = |end: f64| (end - clock.totals.now).clamp(0.0, seconds);
        let traffic = bytes as f64
            + beside(clock.uploads_end) * costs.link_bytes_per_second
            + 2.0 * beside(clock.copies_end) * costs.copied_bytes_per_second;
        let seconds = (seconds + beside(clock.copies_end)).max(traffic / costs.ram_bytes_per_second);
        clock.totals.now += seconds;
        clock.totals.cpu += seconds;
        self.monitor.trace.count(|counts| counts.cpu_bytes += bytes);
    }

    fn choose(&mut self, route: &Route) {
        let mut choices = route.choices.buffer.memory::<Memory>().choices.lock().unwrap();
        choices.truncate(route.choices.at as usize / 2);
        for _ in 0..route.rows {
            let mut experts = std::collections::BTreeSet::new();
            while experts.len() < route.chosen as usize {
                experts.insert(self.random.below(route.experts));
            }
            choices.extend(experts.into_iter().map(|expert| Choice { expert, weight: 1.0 }));
        }
    }

    fn block_until(&self, submission: Submission) {
        let mut clock = self.machine.clock();
        let end = clock.submissions[submission.0 as usize];
        clock.totals.now = clock.totals.now.max(end) + self.machine.costs.hand_over_seconds;
        clock.totals.hand_overs += self.machine.costs.hand_over_seconds;
        self.monitor.trace.count(|counts| counts.gpu_waits += 1);
    }
}

impl Backend for SimulatedBackend {
    fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    fn allocate(&self, _: &str, bytes: u64, _: Place) -> Result<Buffer> {
        Ok(Buffer::new(Memory::default(), Buffer::padded(bytes)))
    }

    fn window(&self, _: &Buffer) -> Option<Window> {
        (!self.is_gpu).then(no_room)
    }

    fn staging(&self, _: Upload, bytes: u64) -> Result<Option<Box<dyn Staging>>> {
        Ok(Some(Box::new(SimulatedStaging(
            self.allocate("staging", bytes, Place::Host)?,
            self.machine.clone(),
        ))))
    }

    fn pin(&self, block: &HostBlock, _: Claim) -> Option<Buffer> {
        let bytes = block.memory.len() as u64;
        let mut clock = self.machine.clock();
        if self.is_gpu {
            clock.pinned_bytes =
                Some(clock.pinned_bytes + bytes).filter(|&all| all <= self.machine.costs.pinnable_bytes)?;
        }
        Some(Buffer::new(Memory::default(), bytes))
    }

    fn resize_transfers(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, _: &Buffer, _: u64, bytes: &[u8]) -> Result<()> {
        if !self.is_gpu {
            return Ok(());
        }
        self.submit()?;
        self.cross_link(bytes.len() as u64, 0.0)
    }

    fn copy(&mut self, _: &Buffer, _: Range<u64>, _: &Buffer, _: u64) {}

    fn upload(&mut self, source: &Buffer, range: Range<u64>, _: &Buffer, _: u64) -> Result<()> {
        let filled_at = *source.memory::<Memory>().filled_at.lock().unwrap();
        self.cross_link(range.end - range.start, filled_at)
    }

    fn run(&mut self, kernel: Kernel) -> Result<()> {
        let processor = if self.is_gpu { Processor::Main } else { Processor::Helper };
        let seconds = (self.machine.costs.kernel_seconds)(processor, &kernel);
        let weight_bytes =
            if let Kernel::Product(product) = &kernel { product.tile.layout.stored_bytes() } else { 0 };
        let is_for_experts = self.is_in_experts;
        match &kernel {
            Kernel::Route(route) => {
                self.choose(route);
                self.is_in_experts = true;
            }
            Kernel::RmsNorm(_) => self.is_in_experts = false,
            _ => {}
        }
        if !self.is_gpu {
            self.compute(seconds, weight_bytes);
            return Ok(());
        }
        self.machine.clock().totals.gpu_experts += if is_for_experts { seconds } else { 0.0 };
        self.record(Recorded { seconds, not_before: 0.0, is_upload: false })
    }

    fn run_peak(&mut self, _: &Buffer, _: u64) -> Result<u64> {
        Ok(0)
    }

    fn read(&mut self, reads: &mut [Read]) -> Result<()> {
        for Read { source, target, .. } in reads.iter_mut() {
            let choices = source.memory::<Memory>().choices.lock().unwrap();
            if !choices.is_empty() {
                target.copy_from_slice(bytemuck::cast_slice(&choices));
            }
        }
        if self.is_gpu {
            self.cross_link(reads.iter().map(|read| read.target.len() as u64).sum(), 0.0)?;
            let last = self.submit()?;
            self.block_until(last);
        }
        Ok(())
    }

    fn submit(&mut self) -> Result<Submission> {
        let clock = &mut *self.machine.clock();
        if self.is_gpu && !clock.recorded.is_empty() {
            clock.totals.now += SUBMISSION_SECONDS;
            clock.totals.host += SUBMISSION_SECONDS;
            let mut end = clock.submissions[clock.submissions.len() - 1].max(clock.totals.now);
            for Recorded { seconds, not_before, is_upload } in clock.recorded.drain(..) {
                end = end.max(not_before) + seconds;
                clock.uploads_end = if is_upload { end } else { clock.uploads_end };
            }
            clock.submissions.push(end);
        }
        Ok(Submission(if self.is_gpu { clock.submissions.len() as u64 - 1 } else { 0 }))
    }

    fn is_done(&self, submission: Submission) -> Result<bool> {
        let clock = self.machine.clock();
        Ok(clock.submissions[submission.0 as usize] <= clock.totals.now)
    }

    fn wait(&mut self, submission: Submission) -> Result<()> {
        if !self.is_done(submission)? {
            self.block_until(submission);
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let last = self.submit()?;
        self.wait(last)
    }

    fn release_buffers(&mut self) -> Result<()> {
        self.finish()
    }
}
