//! All of a program's matrices, each in the tier that the plan gave it.
//!
//! The GPU's streamers own the tiers. A helping CPU's streamers see the same blocks of RAM, and read from the
//! disk for themselves.

use std::sync::Arc;

use super::{
    experts::ExpertCache,
    order::Order,
    readers::Readers,
    streamer::{StreamOptions, Streamer},
};
use crate::{
    backend::{
        Backend, Backends,
        Processor::{Helper, Main},
        Upload,
    },
    error::Result,
    plan::{Partition, Plan, Settings},
};

/// One processor's.
pub struct Streamers {
    pub dense: Streamer,
    pub experts: Streamer,
}

impl Streamers {
    fn new(readers: &Arc<Readers>, plan: &Plan) -> Self {
        Self {
            dense: Streamer::new(readers.clone(), plan.dense.clone(), Order::whole_cycle(&plan.dense)),
            experts: Streamer::new(readers.clone(), plan.experts.clone(), Order::default()),
        }
    }

    pub fn begin_pass(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.dense.let_go(backend)?;
        self.experts.pause(backend)
    }

    pub fn end_pass(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.experts.end_pass(backend)?;
        self.dense.end_pass(backend)
    }
}

pub struct Tiers {
    pub main: Streamers,
    /// While the plan is a helped one.
    pub helper: Option<Streamers>,
    pub expert_cache: ExpertCache,
    readers: Arc<Readers>,
}

impl Tiers {
    /// It holds no memory until [`Self::grow`].
    pub fn new(backend: &dyn Backend, plan: &Plan, settings: &Settings) -> Result<Self> {
        let readers =
            Arc::new(Readers::start(settings.read_limit, settings.link_limit, &backend.monitor().trace)?);
        Ok(Self {
            main: Streamers::new(&readers, plan),
            helper: None,
            expert_cache: ExpertCache::new(&plan.experts),
            readers,
        })
    }

    pub fn partition(&self) -> Partition {
        Partition {
            dense: self.main.dense.layout.buckets.clone(),
            experts: self.main.experts.layout.buckets.clone(),
        }
    }

    /// The path that streamed weights take.
    pub fn upload(&self) -> Option<Upload> {
        self.main.dense.upload().or(self.main.experts.upload())
    }

    /// Takes on a plan with the same partition, and frees what that has no use for.
    pub fn shrink_to(&mut self, backend: &mut dyn Backend, plan: &Plan) -> Result<()> {
        self.helper = None;
        let Streamers { dense, experts } = &mut self.main;
        dense.set_layout(backend, &plan.dense)?;
        dense.free_misplaced();
        if !plan.is_helped {
            dense.order = Order::whole_cycle(&plan.dense);
        }
        experts.set_layout(backend, &plan.experts)?;
        self.expert_cache.shrink(experts);
        Ok(())
    }

    pub fn free_transit(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.main.dense.free_transit(backend)?;
        self.main.experts.free_transit(backend)
    }

    pub fn unpin(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.main.dense.unpin(backend)
    }

    /// Makes the buffers that the plan needs.
    pub fn grow(
        &mut self,
        backends: &Backends,
        plan: &Plan,
        options: StreamOptions,
        max_binding_bytes: u64,
    ) -> Result<()> {
        let Streamers { dense, experts } = &mut self.main;
        dense.allocate_transit(backends.main, options)?;
        dense.allocate_residences(backends.main)?;
        experts.allocate_transit(backends.main, options)?;
        self.expert_cache.grow(experts, backends.main, max_binding_bytes)?;
        let Some(cpu) = backends.helper.as_deref().filter(|_| plan.is_helped) else { return Ok(()) };
        let options = StreamOptions { upload: Upload::Mapped, is_for_cpu: true, ..options };
        let [dense, experts] = [&plan.dense, &plan.experts].map(|layout| {
            let mut streamer = Streamer::new(self.readers.clone(), layout.for_helper(), Order::default());
            streamer.allocate_transit(cpu, options).map(|()| streamer)
        });
        self.helper = Some(Streamers { dense: dense?, experts: experts? });
        Ok(())
    }
}

/// Sets the GPU's streamer and the CPU's on their own buckets, unless they are on those already.
pub fn divide(backends: &mut Backends, [main, helper]: [&mut Streamer; 2], orders: [Order; 2]) -> Result<()> {
    let [on_main, on_helper] = orders;
    if on_main.repeats && main.order == on_main && helper.order == on_helper {
        return Ok(());
    }
    // Either may be filling a block that is now the other's.
    main.pause(backends.of(Main))?;
    helper.pause(backends.of(Helper))?;
    for &bucket in &on_helper.buckets {
        helper.residences[bucket] = main.residences[bucket].seen_by(backends.of(Helper));
    }
    main.expect(backends.of(Main), on_main)?;
    helper.expect(backends.of(Helper), on_helper)
}
