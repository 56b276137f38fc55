//! The host's view of buffers: mapping them, and letting several threads fill one.

use std::{
    any::Any,
    ops::Range,
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use memmap2::MmapRaw;

use super::{buffer::Buffer, device::Gpu, health::Health};
use crate::error::{Error, Result};

/// Memory that reader threads fill in disjoint ranges: a mapped buffer or a host block.
#[derive(Clone)]
pub struct Window {
    start: NonNull<u8>,
    bytes: usize,
    health: Option<Arc<Health>>,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: `_owner` keeps the memory alive, and the unsafe accessors leave exclusion to the caller.
unsafe impl Send for Window {}
// SAFETY: likewise.
unsafe impl Sync for Window {}

impl Window {
    pub(super) fn over_host(memory: Arc<MmapRaw>) -> Self {
        let start = NonNull::new(memory.as_mut_ptr()).expect("a mapping is never null");
        Self { start, bytes: memory.len(), health: None, _owner: memory }
    }

    /// # Safety
    /// The memory must be initialized, and mapped while `owner` lives and the device is sound.
    pub(super) unsafe fn over_mapped(
        gpu: &Gpu,
        start: NonNull<u8>,
        bytes: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { start, bytes, health: Some(gpu.health.clone()), _owner: owner }
    }

    /// Lends a range of the memory. Mapped device memory is very slow to read back.
    ///
    /// # Safety
    /// Meanwhile no other thread, and no GPU work, may touch the range.
    pub unsafe fn write(
        &self,
        range: Range<usize>,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        let fill = || {
            // SAFETY: in bounds, initialized by wgpu or the system, and exclusive by the contract.
            fill(unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start).as_ptr(), range.len()) })
        };
        match &self.health {
            Some(health) => health.while_mapped(fill),
            None => fill(),
        }
    }

    /// # Safety
    /// The window must be a host block's, and nothing may write the range while the slice lives.
    pub unsafe fn read(&self, range: Range<usize>) -> &[u8] {
        assert!(self.health.is_none() && range.start <= range.end && range.end <= self.bytes);
        // SAFETY: in bounds, initialized by the system, and unchanging by the contract.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start).as_ptr(), range.len()) }
    }
}

impl Gpu {
    /// Maps the first `bytes` of a buffer whose submitted work is done.
    fn map(&self, buffer: &Buffer, bytes: u64, mode: wgpu::MapMode) -> Result<()> {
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
    pub fn window(&self, buffer: &Buffer, bytes: u64) -> Result<Window> {
        let bytes = Buffer::padded(bytes);
        self.map(buffer, bytes, wgpu::MapMode::Write)?;
        let mut view = buffer.raw.get_mapped_range_mut(..bytes).map_err(|e| Error::Device(e.to_string()))?;
        let start = view.slice(..).as_raw_element_ptr();
        // SAFETY: wgpu initializes what it maps, and refuses to unmap it while the view lives.
        Ok(unsafe { Window::over_mapped(self, start, bytes as usize, Arc::new(view)) })
    }

    pub fn unmap(&self, buffer: &Buffer) {
        buffer.raw.unmap();
    }

    /// Fills `target` from the start of a readback buffer whose submitted work is done.
    pub(super) fn read_mapped(&self, buffer: &Buffer, target: &mut [u8]) -> Result<()> {
        let bytes = Buffer::padded(target.len() as u64);
        self.map(buffer, bytes, wgpu::MapMode::Read)?;
        let view = buffer.raw.get_mapped_range(..bytes).map_err(|e| Error::Device(e.to_string()))?;
        target.copy_from_slice(&view[..target.len()]);
        drop(view);
        buffer.raw.unmap();
        self.check()
    }
}
