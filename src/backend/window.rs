//! Lets several threads fill one piece of memory.

use std::{
    any::Any,
    ops::Range,
    ptr::NonNull,
    sync::{Arc, RwLockReadGuard},
};

use memmap2::MmapRaw;

use crate::error::Result;

/// For memory that goes away with its device.
pub trait Guard: Send + Sync {
    /// Fails if the device has, and otherwise keeps mapped memory valid while the result lives.
    fn keep_mapped(&self) -> Result<RwLockReadGuard<'_, ()>>;
}

/// Memory that reader threads fill in disjoint ranges: a mapped buffer or a host block.
#[derive(Clone)]
pub struct Window {
    start: NonNull<u8>,
    bytes: usize,
    guard: Option<Arc<dyn Guard>>,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: `_owner` keeps the memory alive, and the unsafe accessors leave exclusion to the caller.
unsafe impl Send for Window {}
// SAFETY: likewise.
unsafe impl Sync for Window {}

impl Window {
    pub(super) fn over_host(memory: Arc<MmapRaw>) -> Self {
        let start = NonNull::new(memory.as_mut_ptr()).expect("a mapping is never null");
        Self { start, bytes: memory.len(), guard: None, _owner: memory }
    }

    /// # Safety
    /// The memory must be initialized, and mapped while `owner` lives and the device is sound.
    pub(super) unsafe fn over_mapped(
        guard: Arc<dyn Guard>,
        start: NonNull<u8>,
        bytes: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { start, bytes, guard: Some(guard), _owner: owner }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// The memory from `offset` on.
    pub fn skip(&self, offset: usize) -> Self {
        assert!(offset <= self.bytes);
        // SAFETY: in bounds.
        Self { start: unsafe { self.start.add(offset) }, bytes: self.bytes - offset, ..self.clone() }
    }

    /// Gives `fill` a range of the memory. Mapped device memory is very slow to read back.
    ///
    /// # Safety
    /// Meanwhile no other thread, and no GPU work, may touch the range.
    pub unsafe fn write(
        &self,
        range: Range<usize>,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        let _mapped = self.guard.as_ref().map(|guard| guard.keep_mapped()).transpose()?;
        // SAFETY: in bounds, initialized by wgpu or the system, and exclusive by the contract.
        fill(unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start).as_ptr(), range.len()) })
    }

    /// # Safety
    /// The window must be a host block's, and nothing may write the range while the slice lives.
    pub unsafe fn read(&self, range: Range<usize>) -> &[u8] {
        assert!(self.guard.is_none() && range.start <= range.end && range.end <= self.bytes);
        // SAFETY: in bounds, initialized by the system, and unchanging by the contract.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start).as_ptr(), range.len()) }
    }
}
