//! What every kernel is given.

use crate::backend::info::Precision;
use std::cell::RefCell;

use bytemuck::Zeroable;

use crate::backend::cpu::{pool::Pool, simd::Vector};

pub struct Workers<'a, V> {
    pub v: V,
    pub pool: &'a Pool,
    pub precision: Precision,
    /// For what one step of a kernel leaves to the next.
    pub shared: &'a mut Vec<Vector>,
}

/// So many vectors of it, which hold whatever they held.
pub fn room(memory: &mut Vec<Vector>, vectors: usize) -> &mut [Vector] {
    if memory.len() < vectors {
        *memory = vec![Vector::zeroed(); vectors];
    }
    &mut memory[..vectors]
}

/// Gives a task room of its thread's own.
pub fn with_scratch<R>(vectors: usize, work: impl FnOnce(&mut [Vector]) -> R) -> R {
    thread_local!(static SCRATCH: RefCell<Vec<Vector>> = const { RefCell::new(Vec::new()) });
    SCRATCH.with_borrow_mut(|memory| work(room(memory, vectors)))
}
