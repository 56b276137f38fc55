//! A handle to memory that a back end allocated.

use std::{any::Any, sync::Arc};

/// Where a buffer lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Device,
    /// In RAM, where the device can copy it in and out. Kernels cannot use it.
    Host,
}

/// The memory is freed when the last clone is dropped.
#[derive(Clone)]
pub struct Buffer {
    memory: Arc<dyn Any + Send + Sync>,
    bytes: u64,
}

impl Buffer {
    /// What the ledger charges for a buffer of this size. Every tile's offset is aligned likewise.
    pub const fn padded(bytes: u64) -> u64 {
        if bytes == 0 { 256 } else { bytes.next_multiple_of(256) }
    }

    pub(super) fn new(memory: impl Any + Send + Sync, bytes: u64) -> Self {
        Self { memory: Arc::new(memory), bytes }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
    }

    pub(super) fn memory<T: Any>(&self) -> &T {
        self.memory.downcast_ref().expect("a buffer goes only to the back end that made it")
    }
}
