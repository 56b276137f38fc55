//! Buffers in ordinary memory, and the views that kernels take of them.

use std::{
    ops::{Deref, DerefMut, Range},
    sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError, TryLockResult},
};

use bytemuck::Pod;

use crate::{
    backend::{buffer::Buffer, host_block::HostBlock, kernel::DeviceTile, ledger::Charge, window::Window},
    error::Result,
    quant::Tile,
};

struct Memory {
    block: HostBlock,
    /// Keeps a kernel from reading and writing one buffer through two views.
    views: RwLock<()>,
    _charge: Option<Charge>,
}

pub(in crate::backend) fn allocate(bytes: u64, charge: Option<Charge>) -> Result<Buffer> {
    Ok(Buffer::new(
        Memory { block: HostBlock::new(bytes)?, views: RwLock::default(), _charge: charge },
        bytes,
    ))
}

/// Over memory that another owns too.
pub fn share(block: &HostBlock) -> Buffer {
    let bytes = block.memory.len() as u64;
    Buffer::new(Memory { block: block.clone(), views: RwLock::default(), _charge: None }, bytes)
}

pub fn window(buffer: &Buffer) -> Window {
    buffer.memory::<Memory>().block.window()
}

fn granted<G>(attempt: TryLockResult<G>) -> G {
    match attempt {
        Ok(guard) => guard,
        Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        Err(TryLockError::WouldBlock) => unreachable!("no kernel's output is also its input"),
    }
}

pub struct View<'a, T> {
    items: &'a [T],
    _guard: RwLockReadGuard<'a, ()>,
}

pub struct ViewMut<'a, T> {
    items: &'a mut [T],
    _guard: RwLockWriteGuard<'a, ()>,
}

impl<T> Deref for View<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.items
    }
}

impl<T> Deref for ViewMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.items
    }
}

impl<T> DerefMut for ViewMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.items
    }
}

pub fn view<T: Pod>(buffer: &Buffer) -> View<'_, T> {
    view_range(buffer, 0..buffer.bytes())
}

pub fn view_range<T: Pod>(buffer: &Buffer, range: Range<u64>) -> View<'_, T> {
    let memory: &Memory = buffer.memory();
    let guard = granted(memory.views.try_read());
    assert!(range.start <= range.end && range.end <= buffer.bytes());
    // SAFETY: in bounds and initialized. The guard keeps other views from writing, and readers fill
    // only ranges that no kernel has been given.
    let bytes = unsafe {
        std::slice::from_raw_parts(
            memory.block.memory.as_ptr().add(range.start as usize),
            (range.end - range.start) as usize,
        )
    };
    View { items: bytemuck::cast_slice(bytes), _guard: guard }
}

pub fn view_mut<T: Pod>(buffer: &Buffer) -> ViewMut<'_, T> {
    let memory: &Memory = buffer.memory();
    let guard = granted(memory.views.try_write());
    // SAFETY: in bounds and initialized. The guard keeps other views out, and readers fill only
    // weights, which nothing else writes.
    let bytes =
        unsafe { std::slice::from_raw_parts_mut(memory.block.memory.as_mut_ptr(), buffer.bytes() as usize) };
    ViewMut { items: bytemuck::cast_slice_mut(bytes), _guard: guard }
}

pub fn with_tile<T>(tile: DeviceTile, work: impl FnOnce(Tile) -> T) -> T {
    let bytes = view_range(tile.buffer, tile.offset..tile.offset + tile.layout.bytes);
    work(Tile { format: tile.layout.format, header: &tile.layout.header, bytes: &bytes })
}
