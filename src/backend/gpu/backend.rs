//! A wgpu adapter behind the seam.

use std::{
    any::Any,
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use super::{
    buffer::{Bind, Usage},
    commands::Commands,
    device::Gpu,
    kernels::{attention, experts, index, method::Method, peak, product, recurrent, rowwise, tuning::Tuning},
    staging,
    transfers::Transfers,
};
use crate::{
    backend::{
        buffer::{Buffer, Place},
        host_block::HostBlock,
        info::{DeviceChoice, DeviceInfo, Upload},
        kernel::Kernel,
        ledger::{Claim, Ledger},
        memory::{DeviceMemory, StagingHeap},
        remembered::Remembered,
        seam::{Backend, Device, Read, Staging, Submission, Traits},
        window::Window,
    },
    error::Result,
    quant::Format,
    trace::Monitor,
};

pub struct GpuDevice {
    pub gpu: Arc<Gpu>,
    /// For the back ends that are made from now on.
    tuning: Mutex<Arc<Tuning>>,
}

impl GpuDevice {
    pub fn open(choice: &DeviceChoice) -> Result<Arc<Self>> {
        Gpu::open(choice).map(Self::on)
    }

    pub fn on(gpu: Arc<Gpu>) -> Arc<Self> {
        Arc::new(Self { tuning: Mutex::new(Arc::new(Tuning::for_adapter(&gpu))), gpu })
    }

    /// `None` for another kind of device.
    pub fn of(device: &dyn Device) -> Option<&Self> {
        (device as &dyn Any).downcast_ref()
    }

    pub fn tuning(&self) -> Arc<Tuning> {
        self.tuning.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_tuning(&self, tuning: Tuning) {
        *self.tuning.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(tuning);
    }
}

impl Device for GpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.gpu.info
    }

    fn driver(&self) -> String {
        self.gpu.driver()
    }

    fn traits(&self) -> Traits {
        Traits {
            shares_host_memory: self.gpu.capabilities.shares_host_memory(),
            is_cpu: false,
            routes_experts: true,
            max_binding_bytes: self.gpu.capabilities.max_binding_bytes,
            backend_bytes: Commands::BYTES,
        }
    }

    fn ledger(&self) -> &Ledger {
        &self.gpu.ledger
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.gpu.memory()
    }

    /// Without resizable BAR, mapped slots would lie in host memory, and kernels would fetch them
    /// across the link again and again.
    fn uploads(&self) -> Vec<Upload> {
        let gpu = &self.gpu;
        let maps_all = gpu.capabilities.shares_host_memory()
            || gpu.memory().is_some_and(|memory| memory.staging == StagingHeap::Device);
        let mapped = (gpu.capabilities.mappable_storage && maps_all).then_some(Upload::Mapped);
        let imported = gpu.imports_host_memory.then_some(Upload::Imported);
        [Upload::Ring].into_iter().chain(mapped).chain(imported).collect()
    }

    fn remembered(&self, subject: &str) -> Option<Remembered> {
        self.gpu.remembered(subject)
    }

    fn warm_up_count(&self) -> u64 {
        self.gpu.ledger.allocations() + self.gpu.pipeline_count() as u64
    }

    fn check(&self) -> Result<()> {
        self.gpu.check()
    }

    fn backend(self: Arc<Self>, monitor: Monitor) -> Result<Box<dyn Backend>> {
        Ok(Box::new(GpuBackend {
            commands: Commands::new(&self.gpu, monitor)?,
            transfers: Transfers::default(),
            tuning: self.tuning(),
            forced_method: None,
        }))
    }
}

pub struct GpuBackend {
    commands: Commands,
    transfers: Transfers,
    tuning: Arc<Tuning>,
    /// Takes the tuning's place, so that each method can be proved and timed.
    pub forced_method: Option<Method>,
}

impl GpuBackend {
    /// `None` for another kind of back end.
    pub fn of(backend: &mut dyn Backend) -> Option<&mut Self> {
        (backend as &mut dyn Any).downcast_mut()
    }

    fn method(&self, format: Format, tokens: u32) -> Method {
        self.forced_method.unwrap_or_else(|| self.tuning.method(format, tokens))
    }
}

impl Backend for GpuBackend {
    fn monitor(&self) -> &Monitor {
        &self.commands.monitor
    }

    fn allocate(&self, label: &str, bytes: u64, place: Place) -> Result<Buffer> {
        let usage = if place == Place::Device { Usage::Storage } else { Usage::Spill };
        Ok(self.commands.gpu.allocate(label, bytes, usage)?.into())
    }

    fn window(&self, _: &Buffer) -> Option<Window> {
        None
    }

    fn staging(&self, upload: Upload, bytes: u64) -> Result<Option<Box<dyn Staging>>> {
        staging::new(&self.commands.gpu, upload, bytes)
    }

    fn pin(&self, block: &HostBlock, claim: Claim) -> Option<Buffer> {
        staging::pin(&self.commands.gpu, block, claim)
    }

    fn resize_transfers(&mut self, bytes: u64) -> Result<()> {
        self.transfers.resize(&self.commands.gpu, bytes)
    }

    fn write(&mut self, target: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        self.transfers.write(&mut self.commands, target.on_gpu(), offset, bytes)
    }

    fn copy(&mut self, source: &Buffer, range: Range<u64>, target: &Buffer, offset: u64) {
        self.commands.copy(source.on_gpu(), range, target.on_gpu(), offset);
    }

    fn upload(&mut self, source: &Buffer, range: Range<u64>, target: &Buffer, offset: u64) -> Result<()> {
        self.commands.upload(source.on_gpu(), range, target.on_gpu(), offset)
    }

    fn run(&mut self, kernel: Kernel) -> Result<()> {
        match &kernel {
            Kernel::Product(kernel) => {
                let tokens = if kernel.is_token_by_token { 1 } else { kernel.tokens };
                let method = self.method(kernel.tile.layout.format, tokens);
                product::multiply(&mut self.commands, method, kernel)
            }
            Kernel::RoutedProduct(kernel) => {
                let method = self.method(kernel.matrices.format, 1);
                experts::multiply(&mut self.commands, method, kernel)
            }
            Kernel::Dequantize(kernel) => product::dequantize(&mut self.commands, kernel),
            Kernel::RmsNorm(kernel) => rowwise::rms_norm(&mut self.commands, kernel),
            Kernel::LayerNorm(kernel) => rowwise::layer_norm(&mut self.commands, kernel),
            Kernel::Gelu(kernel) => rowwise::gelu(&mut self.commands, kernel),
            Kernel::Map(kernel) => rowwise::map(&mut self.commands, kernel),
            Kernel::Select(kernel) => index::select(&mut self.commands, kernel),
            Kernel::Convolution(kernel) => recurrent::convolution(&mut self.commands, kernel),
            Kernel::Rotary(kernel) => rowwise::rotate(&mut self.commands, kernel),
            Kernel::Summarize(kernel) => rowwise::summarize(&mut self.commands, kernel),
            Kernel::CacheStore(kernel) => attention::store(&mut self.commands, kernel),
            Kernel::Attention(kernel) => attention::attend(&mut self.commands, kernel),
            Kernel::DeltaNet(kernel) => recurrent::delta_net(&mut self.commands, kernel),
            Kernel::MixRows(kernel) => experts::mix_rows(&mut self.commands, kernel),
            Kernel::Route(kernel) => experts::route(&mut self.commands, kernel),
        }
    }

    fn run_peak(&mut self, scratch: &Buffer, most: u64) -> Result<u64> {
        peak::multiply_adds(&mut self.commands, scratch, most)
    }

    fn read(&mut self, reads: &mut [Read]) -> Result<()> {
        self.transfers.read(&mut self.commands, reads)?;
        self.commands.gpu.save_pipelines();
        Ok(())
    }

    fn submit(&mut self) -> Result<Submission> {
        self.commands.submit()
    }

    fn is_done(&self, submission: Submission) -> Result<bool> {
        self.commands.is_done(submission)
    }

    fn wait(&mut self, submission: Submission) -> Result<()> {
        self.commands.wait(submission)
    }

    fn finish(&mut self) -> Result<()> {
        self.commands.finish()
    }

    fn release_buffers(&mut self) -> Result<()> {
        self.commands.release_buffers()
    }
}
