//! An open device.

use std::sync::Arc;

use super::{
    adapter::{driver_of, remembered},
    capabilities::Capabilities,
    health::Health,
    heaps,
    opening::{self, Opened},
    pipeline_cache::Pipelines,
};
use crate::{
    backend::{
        info::{Api, DeviceChoice, DeviceInfo},
        ledger::Ledger,
        memory::DeviceMemory,
        remembered::Remembered,
    },
    error::{Error, Result},
};

pub struct Gpu {
    pub info: DeviceInfo,
    pub capabilities: Capabilities,
    pub ledger: Ledger,
    pub imports_host_memory: bool,
    /// The first device has warned of whatever this one would.
    pub(super) is_spare: bool,
    pub(super) adapter: wgpu::Adapter,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) health: Arc<Health>,
    pub(super) pipelines: Pipelines,
}

impl Gpu {
    /// Opens the chosen adapter with an unlimited budget. If that fails and no backend was named,
    /// the card's other backends are tried.
    pub fn open(choice: &DeviceChoice) -> Result<Arc<Self>> {
        let adapter = choice.adapter()?;
        let info = adapter.get_info();
        let cause = match Self::on(adapter, false) {
            Ok(gpu) => return Ok(gpu),
            Err(cause) => format!("cannot open {} on {}: {cause}", info.name, Api::of(&info)),
        };
        match choice.other_backends(&info).into_iter().find_map(|adapter| Self::on(adapter, false).ok()) {
            Some(gpu) => {
                tracing::warn!("{cause}; using {} instead", gpu.info.backend);
                Ok(gpu)
            }
            None => Err(Error::NoAdapter(format!("{cause}; update its driver"))),
        }
    }

    /// A second device on the same adapter, for work that may lose it.
    pub fn open_another(&self) -> Result<Arc<Self>> {
        Self::on(self.adapter.clone(), true).map_err(Error::Device)
    }

    fn on(adapter: wgpu::Adapter, is_spare: bool) -> Result<Arc<Self>, String> {
        let Opened { device, queue, imports_host_memory, shortfall } = opening::open(&adapter)?;
        let info = adapter.get_info();
        if let Some(shortfall) = shortfall.filter(|_| !is_spare) {
            tracing::warn!("{} {shortfall}", info.name);
        }
        let capabilities = Capabilities::of(&adapter, device.features());
        let software = capabilities.is_software();
        Ok(Arc::new(Self {
            info: DeviceInfo { backend: Api::of(&info), name: info.name, software },
            capabilities,
            ledger: Ledger::new(heaps::query(&adapter).filter(|_| !software)),
            health: Health::watch(&device),
            pipelines: Pipelines::new(&adapter, &device),
            imports_host_memory,

            is_spare,
            adapter,
            device,
            queue,
        }))
    }

    /// The driver's name and version.
    pub fn driver(&self) -> String {
        driver_of(&self.adapter)
    }

    /// `None` if the backend cannot tell. A software adapter's heap is a made-up figure.
    pub fn memory(&self) -> Option<DeviceMemory> {
        heaps::query(&self.adapter).filter(|_| !self.info.software)
    }

    /// The file in which something about this adapter is kept, if there is a cache folder.
    pub fn remembered(&self, subject: &str) -> Option<Remembered> {
        remembered(&self.adapter, subject)
    }

    /// Fails once the device is lost or has reported any fault.
    pub fn check(&self) -> Result<()> {
        self.health.check()
    }

    /// Does to the device what a driver reset does.
    #[cfg(test)]
    pub fn lose(&self) {
        self.health.fail("the device was lost (on purpose)".into());
        // Unlike a real loss, this panics while a reader has a buffer mapped.
        while std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.device.destroy())).is_err() {}
    }

    /// What the driver's allocator holds, where the backend can tell.
    #[cfg(test)]
    pub fn reserved_bytes(&self) -> Option<u64> {
        self.device.generate_allocator_report().map(|report| report.total_reserved_bytes)
    }
}
