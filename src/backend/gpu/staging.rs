//! The buffers through which weights reach a GPU, for each upload path.

use std::sync::Arc;

use super::{
    buffer::{Bind, Usage},
    device::Gpu,
};
use crate::{
    backend::{
        buffer::Buffer, host_block::HostBlock, info::Upload, ledger::Claim, seam::Staging, window::Window,
    },
    error::Result,
};

struct GpuStaging {
    gpu: Arc<Gpu>,
    buffer: Buffer,
    /// For memory that stays mapped. wgpu maps and unmaps the rest.
    lasting_window: Option<Window>,
}

impl Staging for GpuStaging {
    fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    fn open(&self, bytes: u64) -> Result<Window> {
        self.lasting_window.clone().map_or_else(|| self.gpu.window(self.buffer.on_gpu(), bytes), Ok)
    }

    fn close(&self) {
        if self.lasting_window.is_none() {
            self.gpu.unmap(self.buffer.on_gpu());
        }
    }
}

/// `None` if the driver will not have this path.
pub fn new(gpu: &Arc<Gpu>, upload: Upload, bytes: u64) -> Result<Option<Box<dyn Staging>>> {
    let (buffer, lasting_window) = match upload {
        Upload::Ring => mappable(gpu, "staging", bytes, Usage::Staging)?,
        Upload::Mapped if gpu.capabilities.mappable_storage => {
            mappable(gpu, "mapped slot", bytes, Usage::MappedStorage)?
        }
        Upload::Mapped => return Ok(None),
        Upload::Imported => {
            let block = HostBlock::new(bytes)?;
            let Some(buffer) = pin(gpu, &block, Claim::Needed) else { return Ok(None) };
            (buffer, Some(block.window()))
        }
    };
    Ok(Some(Box::new(GpuStaging { gpu: gpu.clone(), buffer, lasting_window })))
}

/// wgpu would put every one of them in a small BAR, so those that it has no room for are
/// allocated in the host heap, past wgpu.
fn mappable(gpu: &Gpu, label: &str, bytes: u64, usage: Usage) -> Result<(Buffer, Option<Window>)> {
    match gpu.allocate_with(label, bytes, usage, Claim::Spare) {
        Ok(buffer) => Ok((buffer.into(), None)),
        #[cfg(not(target_vendor = "apple"))]
        Err(crate::error::Error::OutOfMemory(_))
            if matches!(gpu.ledger.staging, crate::backend::memory::StagingHeap::Bar { .. }) =>
        {
            let (buffer, window) =
                super::vulkan::host_memory::allocate_on_host(gpu, label, Buffer::padded(bytes))?;
            Ok((buffer.into(), Some(window)))
        }
        Err(error) => Err(error),
    }
}

#[cfg(not(target_vendor = "apple"))]
pub fn pin(gpu: &Gpu, block: &HostBlock, claim: Claim) -> Option<Buffer> {
    super::vulkan::host_memory::import(gpu, &block.memory, claim).map(Buffer::from)
}

#[cfg(target_vendor = "apple")]
pub fn pin(_: &Gpu, _: &HostBlock, _: Claim) -> Option<Buffer> {
    None
}
