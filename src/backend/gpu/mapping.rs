//! The host's view of buffers.

use std::sync::{Arc, OnceLock};

use super::{buffer::GpuBuffer, device::Gpu};
use crate::{
    backend::{buffer::Buffer, window::Window},
    error::{Error, Result},
};

impl Gpu {
    /// Maps the first `bytes` of a buffer whose submitted work is done.
    fn map(&self, buffer: &GpuBuffer, bytes: u64, mode: wgpu::MapMode) -> Result<()> {
        let outcome = Arc::new(OnceLock::new());
        let report = outcome.clone();
        buffer.raw.map_async(mode, ..bytes, move |result| drop(report.set(result)));
        // The first poll completes the request without waiting for later, unrelated work.
        self.poll(wgpu::PollType::Poll)?;
        if outcome.get().is_none() {
            self.poll(wgpu::PollType::wait_indefinitely())?;
        }
        match outcome.get() {
            Some(Ok(())) => Ok(()),
            _ => Err(Error::Device("a buffer could not be mapped".into())),
        }
    }

    pub(super) fn poll(&self, how: wgpu::PollType) -> Result<()> {
        self.check()?;
        // wgpu panics when a poll finds the device lost.
        if let Some(Err(error)) = self.health.absorb_panic(|| self.device.poll(how))
            && !matches!(error, wgpu::PollError::Timeout)
        {
            self.health.fail(error.to_string());
        }
        self.check()
    }

    /// Maps an idle buffer for writing. Drop every clone of the window before [`Self::unmap`].
    pub fn window(&self, buffer: &GpuBuffer, bytes: u64) -> Result<Window> {
        let bytes = Buffer::padded(bytes);
        self.map(buffer, bytes, wgpu::MapMode::Write)?;
        let mut view = buffer.raw.get_mapped_range_mut(..bytes).map_err(|e| Error::Device(e.to_string()))?;
        let start = view.slice(..).as_raw_element_ptr();
        // SAFETY: wgpu initializes what it maps, and refuses to unmap it while the view lives.
        Ok(unsafe { Window::over_mapped(self.health.clone(), start, bytes as usize, Arc::new(view)) })
    }

    pub fn unmap(&self, buffer: &GpuBuffer) {
        buffer.raw.unmap();
    }

    /// Fills `targets`, one after another, from the start of a readback buffer whose submitted work is done.
    pub(super) fn read_mapped(&self, buffer: &GpuBuffer, targets: &mut [&mut [u8]]) -> Result<()> {
        let bytes = Buffer::padded(targets.iter().map(|target| target.len() as u64).sum());
        self.map(buffer, bytes, wgpu::MapMode::Read)?;
        let view = buffer.raw.get_mapped_range(..bytes).map_err(|e| Error::Device(e.to_string()))?;
        let mut start = 0;
        for target in targets {
            target.copy_from_slice(&view[start..][..target.len()]);
            start += target.len();
        }
        drop(view);
        buffer.raw.unmap();
        self.check()
    }
}
