//! A large buffer that the host fills again and again, wherever there is room for it.

use super::{
    buffer::{Buffer, Usage},
    device::Gpu,
    ledger::Claim,
    mapping::Window,
};
use crate::error::Result;

pub struct Staging {
    pub buffer: Buffer,
    /// For memory that stays mapped. wgpu maps and unmaps the rest.
    lasting_window: Option<Window>,
}

impl Staging {
    /// wgpu would put every one of them in a small BAR, so those that it has no room for are
    /// allocated in the host heap, past wgpu.
    pub fn new(gpu: &Gpu, label: &str, bytes: u64, usage: Usage) -> Result<Self> {
        match gpu.allocate_with(label, bytes, usage, Claim::Spare) {
            Ok(buffer) => Ok(Self { buffer, lasting_window: None }),
            #[cfg(not(target_vendor = "apple"))]
            Err(crate::Error::OutOfMemory(_))
                if matches!(gpu.ledger.staging, super::StagingHeap::Bar { .. }) =>
            {
                let (buffer, window) = super::vulkan::allocate_on_host(gpu, label, Buffer::padded(bytes))?;
                Ok(Self { buffer, lasting_window: Some(window) })
            }
            Err(error) => Err(error),
        }
    }

    /// Gives the host the first `bytes` of a buffer that is idle.
    pub fn open(&self, gpu: &Gpu, bytes: u64) -> Result<Window> {
        self.lasting_window.clone().map_or_else(|| gpu.window(&self.buffer, bytes), Ok)
    }

    /// Hands it back to the GPU, once every window is dropped.
    pub fn close(&self, gpu: &Gpu) {
        if self.lasting_window.is_none() {
            gpu.unmap(&self.buffer);
        }
    }
}
