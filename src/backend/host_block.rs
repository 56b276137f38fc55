//! Page-aligned host memory that reader threads fill.

use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use super::window::Window;
use crate::{
    error::{Error, Result},
    size::Size,
};

/// Drivers import memory in pages of up to this size.
pub const HOST_ALIGNMENT: u64 = 64 << 10;

#[derive(Clone)]
pub struct HostBlock {
    /// Anonymous memory: amdgpu imports nothing else, and it takes no RAM until it is written.
    pub(super) memory: Arc<MmapRaw>,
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
        Ok(Self { memory: Arc::new(memory.into()) })
    }

    pub fn window(&self) -> Window {
        Window::over_host(self.memory.clone())
    }
}
