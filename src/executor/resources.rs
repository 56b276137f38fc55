//! The executor's memory: made to a plan, reused by every pass, and remade when the demand changes.

use std::sync::Arc;

use super::{
    cut::Cut,
    plan::{Demand, MIN_ROWS, Plan, Planner},
    pressure::Pressure,
    sequences::{MAX_BRANCH, SequenceId, Sequences},
    store::{Buffers, Store},
    workspace::{Capacity, Parts, Workspace},
};
use crate::{
    checkpoint::FileReader,
    error::{Error, Result},
    gpu::{Buffer, Commands, Courier, Usage},
    kernels::{attention::PAGE_TOKENS, tuning::Tuning},
    stream::{StreamOptions, Streamer, Upload, choose_upload, pinning_pays},
};

/// The cache grows by at least this many pages, or by a quarter.
const PAGE_STEP: u32 = 16;

pub struct Executor {
    pub commands: Commands,
    pub planner: Planner,
    pub sequences: Sequences,
    pub(super) tuning: Arc<Tuning>,
    pub(super) files: FileReader,
    /// Set only while all that follows matches it.
    pub(super) plan: Option<Plan>,
    pub(super) streamer: Option<Streamer>,
    pub(super) experts: Option<Streamer>,
    pub(super) courier: Option<Courier>,
    pub(super) vectors: Option<Buffer>,
    pub(super) workspace: Option<(Capacity, Workspace)>,
    /// By stage.
    pub(super) stores: Vec<Store>,
    pub(super) travelling: Vec<Buffers>,
    /// Pages to have from the start.
    least_pages: u32,
    pub(super) upload: Option<Upload>,
    /// The plan leaves room for another program, which is gone by the next reservation.
    pub(super) has_lent: bool,
    pub(super) pressure: Pressure,
}

impl Executor {
    /// Takes no memory beyond that of `commands` until [`Self::reserve`].
    pub fn new(commands: Commands, planner: Planner, tuning: Arc<Tuning>) -> Self {
        Self {
            stores: planner.program.stages.iter().map(|_| Store::Host(Vec::new())).collect(),
            upload: planner.settings.upload,
            commands,
            planner,
            sequences: Sequences::default(),
            tuning,
            files: FileReader::default(),
            plan: None,
            streamer: None,
            experts: None,
            courier: None,
            vectors: None,
            workspace: None,
            travelling: Vec::new(),
            least_pages: 1,
            has_lent: false,
            pressure: Pressure::default(),
        }
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.plan.as_ref()
    }

    pub fn upload(&self) -> Upload {
        let streamers = self.streamer.iter().chain(&self.experts);
        let mut streaming = streamers.filter(|streamer| streamer.layout().slots > 0);
        streaming.find_map(Streamer::upload).or(self.upload).unwrap_or(Upload::Ring)
    }

    /// Has the next plan hold so many tokens, so that a budget too small for them is refused at once.
    pub fn expect_tokens(&mut self, tokens: u32) {
        self.least_pages = tokens.div_ceil(PAGE_TOKENS).max(1);
    }

    /// Makes room for these sequences to grow by so many tokens. One pass may carry less.
    pub fn reserve(&mut self, growth: &[(SequenceId, u32)], logit_rows: u32) -> Result<Capacity> {
        self.reserve_for(growth, growth.iter().map(|(_, tokens)| tokens).sum(), logit_rows, 0)
    }

    /// Makes room for so many tokens, then a branch of so many nodes, which may be given less. A reservation can discard
    /// what a branch has kept, so none may come between this and the branch's last use.
    pub fn reserve_branch(
        &mut self,
        sequence: SequenceId,
        tokens: u32,
        nodes: u32,
        logit_rows: u32,
    ) -> Result<Capacity> {
        self.reserve_for(&[(sequence, tokens + nodes)], tokens.min(256).max(nodes), logit_rows, nodes)
    }

    fn reserve_for(
        &mut self,
        growth: &[(SequenceId, u32)],
        rows: u32,
        logit_rows: u32,
        branch_rows: u32,
    ) -> Result<Capacity> {
        self.heed_driver_budget();
        let (pages, sequences) = self.sequences.units_after(growth);
        let rows = rows.max(MIN_ROWS);
        let least = Demand {
            rows: if rows <= 256 { rows.next_power_of_two() } else { rows.next_multiple_of(256) },
            logit_rows: round_up(logit_rows.max(1)),
            branch_rows: round_up(branch_rows),
            pages: pages.max(self.least_pages),
            sequences: sequences.max(1),
        };
        if std::mem::take(&mut self.has_lent) || !self.plan.as_ref().is_some_and(|plan| serves(plan, least)) {
            self.replan(least)?;
        }
        Ok(self.plan.as_ref().expect("just planned").capacity)
    }

    /// Whether a plan could meet this demand with its cache on the device, and, if all the weights
    /// are there now, keep them there.
    pub fn could_meet(&self, demand: Demand) -> bool {
        let cut = self.cut();
        self.planner.plan(demand, cut.as_ref()).is_ok_and(|plan| {
            plan.host_cache_bytes == 0
                && plan.capacity.logit_rows >= demand.logit_rows
                && cut.is_none_or(|cut| Arc::ptr_eq(&cut.dense, &plan.layout.parcels))
                && self.plan.as_ref().is_none_or(|had| {
                    had.layouts().zip(plan.layouts()).all(|(had, new)| had.slots > 0 || new.slots == 0)
                })
        })
    }

    pub(super) fn cut(&self) -> Option<Cut> {
        let parcels = |streamer: &Option<Streamer>| Some(streamer.as_ref()?.layout().parcels.clone());
        Some(Cut { dense: parcels(&self.streamer)?, experts: parcels(&self.experts) })
    }

    fn replan(&mut self, least: Demand) -> Result<()> {
        let had = self.plan.as_ref().map(|plan| plan.demand).filter(|had| !is_wasteful(had, &least));
        let pages = match had {
            Some(had) if had.pages >= least.pages => had.pages,
            Some(had) => least.pages.max(had.pages + (had.pages / 4).max(PAGE_STEP)),
            None => least.pages,
        };
        let most = |field: fn(&Demand) -> u32| field(&least).max(had.as_ref().map_or(0, field));
        let mut roomy = Demand { pages, sequences: most(|demand| demand.sequences), ..least };
        if had.is_some_and(|had| had.branch_rows > 0) && least.rows <= MAX_BRANCH {
            // Trees come in all sizes, so the room for the largest stays.
            (roomy.logit_rows, roomy.branch_rows) =
                (most(|demand| demand.logit_rows), most(|demand| demand.branch_rows));
            roomy.rows = least.rows.max(roomy.branch_rows.next_power_of_two());
        }
        loop {
            let cut = self.cut().filter(|_| !std::mem::take(&mut self.pressure.wants_new_cut));
            let plan =
                self.planner.plan(roomy, cut.as_ref()).or_else(|_| self.planner.plan(least, cut.as_ref()))?;
            let planned_bytes = plan.vram_bytes;
            match self.adopt(plan) {
                Err(Error::OutOfMemory(cause)) if self.planner.settings.vram_bytes.is_none() => {
                    if self.planner.minimum_bytes(least) >= planned_bytes {
                        return Err(Error::OutOfMemory(cause));
                    }
                    self.shrink_budget(planned_bytes, least, &cause);
                }
                outcome => return outcome,
            }
        }
    }

    /// Frees before it allocates, so that the change stays within the budget too.
    pub(super) fn adopt(&mut self, plan: Plan) -> Result<()> {
        self.plan = None;
        self.free_for(&plan)?;
        let gpu = self.commands.gpu.clone();
        let weights = &self.planner.weights;
        let commands = &mut self.commands;
        let courier = match &mut self.courier {
            Some(courier) => courier,
            none => none.insert(Courier::new(&gpu, plan.courier_bytes)?),
        };
        if let (None, Some(layout)) = (self.upload, plan.streamed_layout()) {
            // The probe borrows the memory of the workspace and the transit buffers.
            self.workspace = None;
            (self.streamer.iter_mut().chain(&mut self.experts))
                .try_for_each(|streamer| streamer.free_transit(commands))?;
            self.upload = Some(choose_upload(commands, courier, layout)?);
        }
        if self.vectors.is_none() {
            let vectors = gpu.allocate("norms and biases", weights.vector_bytes(), Usage::Storage)?;
            courier.write(
                commands,
                &vectors,
                0,
                bytemuck::cast_slice(&weights.read_vectors(&mut self.files)?),
            )?;
            self.vectors = Some(vectors);
        }
        if self.workspace.is_none() {
            self.workspace =
                Some((plan.capacity, Parts::sizes(&self.planner.program, plan.capacity).allocate(&gpu)?));
        }
        for (store, planned) in self.stores.iter_mut().zip(&plan.stores) {
            if let Some((extent, true)) = *planned {
                store.move_to_device(commands, courier, extent)?;
            }
        }
        self.travelling = plan
            .travelling()
            .into_iter()
            .map(|extent| Buffers::allocate(&gpu, extent))
            .collect::<Result<_>>()?;

        let settings = &self.planner.settings;
        let (fill_caching, disk_caching) = settings.page_cache.caching(plan.layouts(), plan.spare_host_bytes);
        let upload = self.upload.unwrap_or(Upload::Ring);
        let options = StreamOptions {
            upload,
            may_fall_back: settings.upload.is_none(),
            pins_tier: upload == Upload::Imported && pinning_pays(commands, &plan.layout)?,
            least_transit_bytes: 0,
            prefetch: !settings.no_prefetch,
            fill_caching,
            disk_caching,
        };
        let streamer = match &mut self.streamer {
            Some(streamer) => streamer,
            none => none.insert(Streamer::new(commands, plan.layout.clone(), settings.read_limit)?),
        };
        let experts = plan.experts.as_ref();
        let experts =
            experts.map(|layout| self.experts.get_or_insert_with(|| streamer.on_demand(layout.clone())));
        [streamer]
            .into_iter()
            .chain(experts)
            .try_for_each(|streamer| streamer.allocate(commands, options))?;
        self.plan = Some(plan);
        Ok(())
    }

    fn free_for(&mut self, plan: &Plan) -> Result<()> {
        let commands = &mut self.commands;
        commands.release_buffers()?;
        for (streamer, layout) in [&mut self.streamer, &mut self.experts].into_iter().zip(plan.layouts()) {
            streamer.take_if(|streamer| !Arc::ptr_eq(&streamer.layout().parcels, &layout.parcels));
            streamer.iter_mut().try_for_each(|streamer| streamer.rearrange(commands, layout.clone()))?;
        }
        self.workspace.take_if(|(capacity, _)| *capacity != plan.capacity);
        self.travelling.clear();
        for (store, planned) in self.stores.iter_mut().zip(&plan.stores) {
            if let (Store::Device(buffers), Some((extent, on_device)), Some(courier)) =
                (&*store, *planned, &self.courier)
                && (buffers.extent != extent || !on_device)
            {
                store.move_to_host(commands, courier, self.sequences.used(extent.memory))?;
            }
        }
        self.courier.take_if(|courier| courier.piece_bytes() != plan.courier_bytes);
        commands.release_buffers()
    }
}

/// In steps, so that few changes of demand change the plan.
fn round_up(rows: u32) -> u32 {
    if rows <= 1 { rows } else { rows.next_multiple_of(16) }
}

/// Whether a plan can stay. One that streams gives a long prompt's scratch back to the weights.
fn serves(plan: &Plan, wanted: Demand) -> bool {
    let had = plan.demand;
    had.rows >= wanted.rows
        && had.logit_rows >= wanted.logit_rows
        && had.branch_rows >= wanted.branch_rows
        && had.pages >= wanted.pages
        && had.sequences >= wanted.sequences
        && !(plan.streams() && (had.rows > wanted.rows.max(MAX_BRANCH) || is_wasteful(&had, &wanted)))
}

/// Whether most of a cache would lie empty.
fn is_wasteful(had: &Demand, wanted: &Demand) -> bool {
    had.pages > 4 * wanted.pages.max(PAGE_STEP) || had.sequences > 4 * wanted.sequences
}
