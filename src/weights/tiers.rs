//! All of a program's matrices, each in the tier that the plan gave it.

use std::sync::Arc;

use super::{
    experts::ExpertCache,
    readers::Readers,
    streamer::{Order, StreamOptions, Streamer},
};
use crate::{
    backend::{Backend, Upload},
    error::Result,
    plan::{Partition, Plan},
};

pub struct Tiers {
    pub dense: Streamer,
    pub experts: ExpertCache,
}

impl Tiers {
    /// It holds no memory until [`Self::grow`].
    pub fn new(backend: &dyn Backend, plan: &Plan, read_limit: Option<u64>) -> Result<Self> {
        let readers = Arc::new(Readers::start(read_limit, &backend.monitor().trace)?);
        Ok(Self {
            dense: Streamer::new(readers.clone(), plan.dense.clone(), Order::Cycle),
            experts: ExpertCache::new(readers, plan.experts.clone()),
        })
    }

    pub fn partition(&self) -> Partition {
        Partition {
            dense: self.dense.layout.buckets.clone(),
            experts: self.experts.streamer.layout.buckets.clone(),
        }
    }

    /// The path that streamed weights take.
    pub fn upload(&self) -> Option<Upload> {
        self.dense.upload().or(self.experts.streamer.upload())
    }

    /// Takes on a plan with the same partition, and frees what that has no use for.
    pub fn shrink_to(&mut self, backend: &mut dyn Backend, plan: &Plan) -> Result<()> {
        self.dense.set_layout(backend, &plan.dense)?;
        self.dense.free_misplaced();
        self.experts.streamer.set_layout(backend, &plan.experts)?;
        self.experts.shrink();
        Ok(())
    }

    pub fn free_transit(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.dense.free_transit(backend)?;
        self.experts.streamer.free_transit(backend)
    }

    pub fn unpin(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.dense.unpin(backend)
    }

    /// Makes the buffers that the plan needs.
    pub fn grow(
        &mut self,
        backend: &dyn Backend,
        options: StreamOptions,
        max_binding_bytes: u64,
    ) -> Result<()> {
        self.dense.allocate_transit(backend, options)?;
        self.dense.allocate_residences(backend)?;
        self.experts.streamer.allocate_transit(backend, options)?;
        self.experts.grow(backend, max_binding_bytes)
    }

    pub fn begin_pass(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.dense.hold(backend, 0..0)?;
        self.experts.streamer.pause(backend)?;
        self.experts.begin_pass();
        Ok(())
    }

    pub fn end_pass(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.experts.streamer.end_pass(backend)?;
        self.dense.end_pass(backend)
    }
}
