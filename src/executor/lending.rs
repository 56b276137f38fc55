//! Lends device memory to another program for a while.

use super::{
    plan::{Plan, Planner},
    resources::Executor,
    store::Store,
};
use crate::{error::Result, gpu::Commands};

impl Executor {
    /// An executor with this plan, inside the same budget. It must be dropped before the next
    /// reservation here, which takes the memory back.
    pub fn lend(&mut self, planner: Planner, plan: Plan) -> Result<Self> {
        let mut smaller = self.planner.clone();
        smaller.budget.vram_bytes = smaller.budget.vram_bytes.saturating_sub(plan.vram_bytes);
        match &self.plan {
            Some(own) if own.vram_bytes <= smaller.budget.vram_bytes => {}
            own => match own.as_ref().and_then(|own| smaller.plan(own.demand, self.cut().as_ref()).ok()) {
                Some(shrunk) => {
                    self.adopt(shrunk)?;
                    self.has_lent = true;
                }
                None => self.free_all()?,
            },
        }
        let mut borrower = Self::new(Commands::beside(&self.commands)?, planner, self.tuning.clone());
        borrower.upload = self.upload;
        borrower.adopt(plan)?;
        Ok(borrower)
    }

    /// The cache waits on the host, and the weights are read again.
    fn free_all(&mut self) -> Result<()> {
        self.plan = None;
        for store in &mut self.stores {
            if let (Store::Device(buffers), Some(courier)) = (&*store, &self.courier) {
                store.move_to_host(
                    &mut self.commands,
                    courier,
                    self.sequences.used(buffers.extent.memory),
                )?;
            }
        }
        self.commands.release_buffers()?;
        self.travelling.clear();
        (self.streamer, self.experts, self.workspace, self.vectors, self.courier) = Default::default();
        Ok(())
    }
}
