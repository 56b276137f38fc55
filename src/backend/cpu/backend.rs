//! The CPU behind the seam. Its work is done when each call returns.

use std::{any::Any, ops::Range, sync::Arc, time::Instant};

use super::{
    fast::Kernels,
    memory::{self, view_mut, view_range},
    pool::Pool,
    scalar,
    simd::Level,
};
use crate::{
    backend::{
        buffer::{Buffer, Place},
        host_block::HostBlock,
        info::{Api, DeviceInfo, Precision, Upload},
        kernel::Kernel,
        ledger::{Claim, Ledger},
        memory::DeviceMemory,
        remembered::Remembered,
        seam::{Backend, Device, Read, Staging, Submission, Traits},
        window::Window,
    },
    error::{Error, Result},
    size::GIB,
    system,
    trace::{Activity, Monitor},
};

const MAX_THREADS: usize = 1024;

pub struct CpuDevice {
    info: DeviceInfo,
    ledger: Ledger,
    /// `None` for the scalar ones.
    kernels: Option<Kernels>,
}

impl CpuDevice {
    /// Runs each kernel in its plainest form, in double precision. It is slow, and is what every fast
    /// kernel is proved against.
    pub fn scalar() -> Arc<dyn Device> {
        let info = DeviceInfo { name: "scalar reference".into(), backend: Api::Cpu, software: false };
        Arc::new(Self { info, ledger: Ledger::new(None), kernels: None })
    }

    pub fn open(threads: Option<usize>, precision: Precision) -> Result<Arc<dyn Device>> {
        Self::at_level(Level::chosen()?, threads.unwrap_or_else(system::usable_cores), precision)
    }

    pub fn at_level(level: Level, threads: usize, precision: Precision) -> Result<Arc<dyn Device>> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::InvalidInput(format!(
                "the number of threads must be from 1 to {MAX_THREADS}"
            )));
        }
        let info = DeviceInfo { name: system::processor_name(), backend: Api::Cpu, software: false };
        let kernels = Some(Kernels::new(level, Pool::new(threads)?, precision));
        Ok(Arc::new(Self { info, ledger: Ledger::new(None), kernels }))
    }

    /// Those of a device that is the CPU.
    pub fn kernels_of(device: &dyn Device) -> Option<&Kernels> {
        (device as &dyn Any).downcast_ref::<Self>()?.kernels.as_ref()
    }
}

impl Device for CpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn driver(&self) -> String {
        self.kernels.as_ref().map_or("scalar".into(), |kernels| {
            format!("{}, {} threads", kernels.level.name(), kernels.pool.threads())
        })
    }

    fn traits(&self) -> Traits {
        Traits {
            shares_host_memory: true,
            is_cpu: true,
            routes_experts: self.kernels.is_none(),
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
        vec![Upload::Mapped]
    }

    fn remembered(&self, subject: &str) -> Option<Remembered> {
        let kernels = self.kernels.as_ref()?;
        Remembered::new((&self.info.name, self.driver(), kernels.precision == Precision::Fast), (), subject)
    }

    fn warm_up_count(&self) -> u64 {
        self.ledger.allocations()
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn backend(self: Arc<Self>, monitor: Monitor) -> Result<Box<dyn Backend>> {
        Ok(Box::new(CpuBackend { kernels: self.kernels.clone(), device: self, monitor }))
    }
}

/// Kernels read it where the readers put it.
struct CpuStaging(Buffer);

impl Staging for CpuStaging {
    fn buffer(&self) -> &Buffer {
        &self.0
    }

    fn open(&self, _: u64) -> Result<Window> {
        Ok(memory::window(&self.0))
    }

    fn close(&self) {}
}

struct CpuBackend {
    device: Arc<CpuDevice>,
    kernels: Option<Kernels>,
    monitor: Monitor,
}

impl Backend for CpuBackend {
    fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    fn allocate(&self, label: &str, bytes: u64, place: Place) -> Result<Buffer> {
        let ledger = &self.device.ledger;
        let bytes = Buffer::padded(bytes);
        let charge = (place == Place::Device).then(|| ledger.charge_device(label, bytes)).transpose()?;
        ledger.next_buffer_id();
        memory::allocate(bytes, charge)
    }

    fn window(&self, buffer: &Buffer) -> Option<Window> {
        Some(memory::window(buffer))
    }

    fn staging(&self, upload: Upload, bytes: u64) -> Result<Option<Box<dyn Staging>>> {
        if upload != Upload::Mapped {
            return Ok(None);
        }
        Ok(Some(Box::new(CpuStaging(self.allocate("staging", bytes, Place::Device)?))))
    }

    fn pin(&self, block: &HostBlock, _: Claim) -> Option<Buffer> {
        Some(memory::share(block))
    }

    fn resize_transfers(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, target: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        view_mut(target)[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn copy(&mut self, source: &Buffer, range: Range<u64>, target: &Buffer, offset: u64) {
        let bytes = view_range::<u8>(source, range);
        view_mut(target)[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
    }

    fn upload(&mut self, source: &Buffer, range: Range<u64>, target: &Buffer, offset: u64) -> Result<()> {
        self.copy(source, range, target, offset);
        Ok(())
    }

    fn run(&mut self, kernel: Kernel) -> Result<()> {
        self.monitor.check_interrupt()?;
        let start = Instant::now();
        match &mut self.kernels {
            Some(kernels) => kernels.run(&kernel),
            None => scalar::run(&kernel),
        }
        if let Kernel::Product(product) = &kernel {
            self.monitor.trace.count(|counts| counts.cpu_bytes += product.tile.layout.stored_bytes());
        }
        self.monitor.trace.record(Activity::CpuCompute, start, start.elapsed());
        Ok(())
    }

    fn run_peak(&mut self, _: &Buffer, _: u64) -> Result<u64> {
        Ok(self.kernels.as_ref().map_or(0, Kernels::run_peak))
    }

    fn read(&mut self, reads: &mut [Read]) -> Result<()> {
        for Read { source, offset, target } in reads {
            target.copy_from_slice(&view_range(source, *offset..*offset + target.len() as u64));
        }
        Ok(())
    }

    fn submit(&mut self) -> Result<Submission> {
        Ok(Submission::default())
    }

    fn is_done(&self, _: Submission) -> Result<bool> {
        Ok(true)
    }

    fn wait(&mut self, _: Submission) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn release_buffers(&mut self) -> Result<()> {
        Ok(())
    }
}
