//! All that running an operation on one processor takes.

use std::ops::Range;

use crate::{
    backend::{
        Backend, Buffer,
        kernel::{Segment, Words},
    },
    plan::{Plan, Planner, Scratch},
    program::{ActivationId, VectorId},
    weights::Streamers,
};

/// A stage, and its part of the cache on the device.
#[derive(Default)]
pub struct StageCache {
    pub stage: usize,
    pub pool: usize,
    pub segments: Vec<Segment>,
}

pub struct Executor<'a> {
    pub backend: &'a mut dyn Backend,
    pub streamers: &'a mut Streamers,
    pub planner: &'a Planner,
    pub plan: &'a Plan,
    pub scratch: &'a Scratch<Buffer>,
    /// Norms, biases and the like.
    pub vectors: &'a Buffer,
}

impl<'a> Executor<'a> {
    pub fn vector(&self, vector: VectorId) -> Words<'a> {
        Words { buffer: self.vectors, at: self.planner.weights.vector_at(vector) }
    }

    /// The head's are the last.
    pub fn stage_buckets(&self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let buckets = &self.plan.dense.buckets;
        self.planner.program.stages_and_head().map(|stage| buckets.spanning(stage.matrices()))
    }

    pub fn row_bytes(&self, activation: ActivationId, rows: u32) -> u64 {
        4 * u64::from(self.planner.program.width(activation)) * u64::from(rows)
    }
}
