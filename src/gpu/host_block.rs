//! Page-aligned host memory that reader threads fill and that the GPU may copy from directly.

use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use super::{buffer::Buffer, device::Gpu, ledger::Claim, mapping::Window};
use crate::{
    error::{Error, Result},
    size::Size,
};

/// Drivers import memory in pages of up to this size.
pub const HOST_ALIGNMENT: u64 = 64 << 10;

pub struct HostBlock {
    /// Anonymous memory: amdgpu imports nothing else, and it takes no RAM until it is written.
    pub(super) memory: Arc<MmapRaw>,
    imported: Option<Buffer>,
}

impl HostBlock {
    pub fn new(bytes: u64) -> Result<Self> {
        let length = bytes.max(1).next_multiple_of(HOST_ALIGNMENT) as usize;
        let memory = MmapOptions::new().len(length).map_anon().map_err(|error| {
            Error::OutOfMemory(format!("cannot reserve {} of RAM ({error}); lower --ram", Size(bytes)))
        })?;
        // Huge pages make pinning and copying faster, and are only a wish.
        #[cfg(target_os = "linux")]
        memory.advise(memmap2::Advice::HugePage).ok();
        Ok(Self { memory: Arc::new(memory.into()), imported: None })
    }

    /// Pins the block and shows it to the GPU, if the budget and the driver will have it.
    #[cfg_attr(target_vendor = "apple", expect(unused_variables))]
    pub fn import(&mut self, gpu: &Gpu, claim: Claim) -> bool {
        #[cfg(not(target_vendor = "apple"))]
        if self.imported.is_none() {
            self.imported = super::vulkan::import(gpu, &self.memory, claim);
        }
        self.imported.is_some()
    }

    /// The block as a source for GPU copies.
    pub fn imported(&self) -> Option<&Buffer> {
        self.imported.as_ref()
    }

    pub fn window(&self) -> Window {
        Window::over_host(self.memory.clone())
    }
}
