//! Shares the budget out: a pure function from a program, the budgets and a demand to a plan.
//!
//! In order of their claim: the least that works at all; scratch for the fewest sweeps; a second
//! landing, so that reading overlaps computing; the cache; deeper reading ahead; resident weights,
//! the dense ones before experts.

use std::{ops::Range, sync::Arc};

use super::{
    budget::{Budget, Mode, Settings},
    cut::Cut,
    store::Extent,
    weights::Weights,
    workspace::{Capacity, Parts},
};
use crate::{
    error::{Error, Result},
    gpu::{Buffer, Commands},
    kernels::attention::PAGE_TOKENS,
    program::{Program, Stage},
    size::{KIB, MIB},
    stream::{Home, Layout, Parcels, place},
};

/// Largest first. Rows in one chunk get the same bits under every budget, so even the smallest
/// holds a short prompt.
const CHUNK_ROWS: [u32; 4] = [256, 128, 64, 32];
pub const MIN_ROWS: u32 = 32;
const MAX_SWEEP_ROWS: u32 = 1 << 16;
const LOOKAHEAD: u64 = 4;

/// What the coming passes need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// Wanted in one sweep; a plan may carry fewer.
    pub rows: u32,
    /// Likewise.
    pub logit_rows: u32,
    /// Likewise; 0 if nothing is drafted.
    pub branch_rows: u32,
    pub pages: u32,
    pub sequences: u32,
}

impl Demand {
    /// One sequence of so many tokens, a token a pass.
    pub fn decoding(tokens: u32) -> Self {
        Self {
            rows: MIN_ROWS,
            logit_rows: 1,
            branch_rows: 0,
            pages: tokens.div_ceil(PAGE_TOKENS),
            sequences: 1,
        }
    }
}

#[derive(Clone)]
pub struct Plan {
    pub demand: Demand,
    pub capacity: Capacity,
    /// The weights that every pass reads.
    pub layout: Layout,
    pub experts: Option<Layout>,
    /// For each stage, the parcels on the device together while it runs. Without these, each
    /// parcel is let go as soon as it has been used.
    pub holds: Option<Vec<Range<usize>>>,
    /// For each stage with a memory, its size and whether it stays on the device.
    pub stores: Vec<Option<(Extent, bool)>>,
    pub courier_bytes: u64,
    /// Activations, norms and the like.
    pub scratch_bytes: u64,
    /// On the device, with the buffers that the host's part travels into.
    pub cache_bytes: u64,
    pub host_cache_bytes: u64,
    /// All the device memory.
    pub vram_bytes: u64,
    /// The host memory that the plan leaves unused.
    pub spare_host_bytes: u64,
}

impl Plan {
    /// One for each kind of memory that has stages on the host.
    pub fn travelling(&self) -> Vec<Extent> {
        travelling(&self.stores)
    }

    pub fn layouts(&self) -> impl Iterator<Item = &Layout> {
        [&self.layout].into_iter().chain(&self.experts)
    }

    pub fn streamed_layout(&self) -> Option<&Layout> {
        self.layouts().find(|layout| layout.slots > 0)
    }

    pub fn streams(&self) -> bool {
        self.streamed_layout().is_some()
    }

    pub fn transit_bytes(&self) -> u64 {
        self.layouts().map(Layout::transit_bytes).sum()
    }

    /// The stored bytes of the weights that live there. Of the experts, only a share counts.
    pub fn bytes_in(&self, home: Home, expert_share: f64) -> u64 {
        let experts = self.experts.as_ref().map_or(0, |layout| layout.bytes_in(home));
        self.layout.bytes_in(home) + (experts as f64 * expert_share) as u64
    }
}

fn travelling(stores: &[Option<(Extent, bool)>]) -> Vec<Extent> {
    let mut kinds = Vec::new();
    for &(extent, on_device) in stores.iter().flatten() {
        if !on_device && !kinds.contains(&extent) {
            kinds.push(extent);
        }
    }
    kinds
}

/// The bytes of cache on the device and on the host.
fn cache_bytes(stores: &[Option<(Extent, bool)>]) -> (u64, u64) {
    let sum = |place| {
        stores.iter().flatten().filter(|store| store.1 == place).map(|store| store.0.bytes()).sum::<u64>()
    };
    (sum(true) + travelling(stores).iter().map(Extent::bytes).sum::<u64>(), sum(false))
}

#[derive(Clone)]
pub struct Planner {
    pub program: Arc<Program>,
    pub weights: Arc<Weights>,
    pub settings: Settings,
    pub budget: Budget,
}

impl Planner {
    /// Cutting afresh empties the tiers, so the `current` parcels are kept if they work at all.
    pub fn plan(&self, demand: Demand, current: Option<&Cut>) -> Result<Plan> {
        if let Some(plan) = current.and_then(|cut| self.with_cut(demand, cut)) {
            return Ok(plan);
        }
        let sweeps = |plan: &Plan| demand.rows.min(MAX_SWEEP_ROWS).div_ceil(plan.capacity.rows);
        let starved = |plan: &Plan| {
            !self.settings.no_prefetch
                && plan.layouts().any(|layout| layout.slots > 0 && layout.lookahead < 2)
        };
        let mut best: Option<Plan> = None;
        for limit in self.parcel_limits() {
            let Some(plan) = self.with_cut(demand, &Cut::new(&self.weights, limit)) else {
                continue;
            };
            if (sweeps(&plan), starved(&plan)) == (1, false) {
                return Ok(plan);
            }
            if best
                .as_ref()
                .is_none_or(|best| (sweeps(&plan), starved(&plan)) < (sweeps(best), starved(best)))
            {
                best = Some(plan);
            }
        }
        best.ok_or_else(|| self.refusal(demand))
    }

    fn refusal(&self, demand: Demand) -> Error {
        let mut purpose = match (self.settings.mode, self.settings.layers_per_batch) {
            (Mode::Resident, _) => "--mode resident".into(),
            (_, Some(layers)) => format!("--layers-per-batch {layers}"),
            _ => "this model".to_owned(),
        };
        purpose += &format!(" with {} tokens of context", u64::from(demand.pages) * u64::from(PAGE_TOKENS));
        let minimum_bytes = self.minimum_bytes(demand);
        if minimum_bytes <= self.budget.vram_bytes {
            return Error::OutOfMemory(format!(
                "VRAM and RAM together cannot hold the cache for {purpose}; lower --context"
            ));
        }
        let drafter_bytes = self.budget.drafter_bytes;
        purpose += if drafter_bytes > 0 { " and its drafter" } else { "" };
        Error::BudgetTooSmall {
            purpose,
            budget_bytes: self.budget.vram_bytes + drafter_bytes,
            minimum_bytes: minimum_bytes + drafter_bytes,
        }
    }

    /// The smallest budget that has a plan, given enough RAM.
    pub fn minimum_bytes(&self, demand: Demand) -> u64 {
        // The smallest parcels do not always win: each tile has its own padding and tables.
        let cuts = self.parcel_limits().map(|limit| Cut::new(&self.weights, limit));
        cuts.map(|cut| self.minimum_with(demand, &cut)).min().expect("there is a smallest limit")
    }

    /// A budget in which all of the weights stay on the device.
    pub fn resident_bytes(&self, demand: Demand) -> u64 {
        let budget = Budget { vram_bytes: u64::MAX / 2, host_bytes: u64::MAX, ..self.budget };
        let settings = Settings { mode: Mode::Resident, no_prefetch: true, ..self.settings.clone() };
        Self { budget, settings, ..self.clone() }
            .plan(demand, None)
            .map_or(u64::MAX / 2, |plan| plan.vram_bytes)
    }

    fn minimum_with(&self, demand: Demand, cut: &Cut) -> u64 {
        let parcels = &*cut.dense;
        let (expert_parcel, all_experts) = cut.expert_bytes();
        let fixed = self.scratch_bytes(parcels, self.capacity(demand, MIN_ROWS, MIN_ROWS));
        let resident =
            cache_bytes(&self.stores(demand, true)).0 + parcels.total_bytes() + parcels.largest_bytes();
        let slots = self.holds(parcels, false).1;
        let streamed = cache_bytes(&self.stores(demand, false)).0 + (slots + 1) * parcels.largest_bytes();
        let all_resident = resident + all_experts + expert_parcel;
        let expert_transit = 2 * expert_parcel;
        fixed
            + match self.settings.mode {
                Mode::Auto => all_resident.min(resident.min(streamed) + expert_transit),
                Mode::Resident => all_resident,
                Mode::Stream => streamed + expert_transit,
            }
    }

    fn stored_bytes(&self) -> u64 {
        let matrices = self.weights.matrices.iter().chain(&self.weights.experts);
        matrices.map(|matrix| matrix.tile(0..matrix.rows).bytes).sum()
    }

    /// From the best size down, then the larger ones. Large parcels cost fewer submissions, but the
    /// few in transit are memory that resident weights cannot have: under a tenth of it, unless the
    /// budget is tiny. The budget decides only the order, so that all budgets have the same minimum.
    fn parcel_limits(&self) -> impl Iterator<Item = u64> {
        let budget = self.budget.vram_bytes;
        let stored_bytes = self.stored_bytes();
        let rows =
            [&self.weights.matrices, &self.weights.experts].map(|matrices| Parcels::smallest_limit(matrices));
        let smallest = rows.into_iter().fold((stored_bytes / 8192).max(4 * KIB), u64::max);
        let largest =
            (stored_bytes / 32).clamp(64 * KIB, 128 * MIB).min(self.budget.max_binding_bytes).max(smallest);
        let best = (budget / 64).max((budget / 32).min(8 * MIB));
        let (larger, smaller): (Vec<_>, Vec<_>) = std::iter::successors(Some(largest), |&limit| {
            (limit > smallest).then(|| (limit / 2).max(smallest))
        })
        .partition(|&limit| limit > best);
        smaller.into_iter().chain(larger.into_iter().rev())
    }

    fn capacity(&self, demand: Demand, rows: u32, chunk_rows: u32) -> Capacity {
        let chunk_rows = chunk_rows.min(rows);
        let bindable = self.budget.max_binding_bytes / (4 * u64::from(self.program.vocabulary()));
        let logit_rows = demand.logit_rows.min(chunk_rows).min(bindable as u32).max(1);
        Capacity {
            rows,
            chunk_rows,
            logit_rows,
            branch_rows: demand.branch_rows.min(chunk_rows),
            page_entries: u64::from(demand.pages) * u64::from(demand.sequences),
        }
    }

    fn courier_bytes(parcels: &Parcels) -> u64 {
        parcels.largest_bytes().min(2 * MIB)
    }

    fn scratch_bytes(&self, parcels: &Parcels, capacity: Capacity) -> u64 {
        let own =
            Commands::BYTES + Buffer::padded(self.weights.vector_bytes()) + 2 * Self::courier_bytes(parcels);
        own + Parts::sizes(&self.program, capacity).total_bytes()
    }

    fn stores(&self, demand: Demand, on_device: bool) -> Vec<Option<(Extent, bool)>> {
        let extent =
            |memory| Extent::new(memory, demand.pages, demand.sequences, self.budget.max_binding_bytes);
        let own = |(index, stage): (usize, &Stage)| {
            stage.memory().filter(|_| self.program.memory_owner(index) == index)
        };
        self.program.stages.iter().enumerate().map(|stage| Some((extent(own(stage)?), on_device))).collect()
    }

    /// The parcels that each stage holds, and the most that any does.
    fn holds(&self, parcels: &Parcels, chunked: bool) -> (Option<Vec<Range<usize>>>, u64) {
        let together = |a: &Stage, b: &Stage| {
            self.settings
                .layers_per_batch
                .is_some_and(|layers| a.layer / layers as usize == b.layer / layers as usize)
        };
        if !chunked && self.settings.layers_per_batch.is_none() {
            return (None, 1);
        }
        let holds: Vec<_> = (self.program.stages.chunk_by(together))
            .flat_map(|batch| vec![parcels.spanning(batch.iter().flat_map(Stage::matrices)); batch.len()])
            .collect();
        let most = holds.iter().map(Range::len).max().unwrap_or(1);
        (Some(holds), most as u64)
    }

    /// The plan with the fewest sweeps and, among those, the largest chunks.
    fn with_cut(&self, demand: Demand, cut: &Cut) -> Option<Plan> {
        let wanted = demand.rows.clamp(MIN_ROWS, MAX_SWEEP_ROWS);
        let mut best: Option<Plan> = None;
        for chunk_rows in CHUNK_ROWS {
            let with_sweeps = |sweeps: u32| {
                let rows = wanted.div_ceil(sweeps).next_multiple_of(chunk_rows).min(wanted);
                self.fit(demand, cut, self.capacity(demand, rows, chunk_rows))
            };
            let to_beat = best.as_ref().map_or(u32::MAX, |best| wanted.div_ceil(best.capacity.rows));
            let most = wanted.div_ceil(chunk_rows).min(to_beat - 1);
            // Trying the most sweeps first saves a search that cannot succeed.
            if most > 0 && with_sweeps(most).is_some() {
                best = (1..=most).find_map(with_sweeps);
            }
        }
        best
    }

    fn fit(&self, demand: Demand, cut: &Cut, capacity: Capacity) -> Option<Plan> {
        let parcels = &cut.dense;
        let (expert_parcel, all_experts) = cut.expert_bytes();
        let Settings { mode, layers_per_batch, no_prefetch, .. } = self.settings;
        if Parts::sizes(&self.program, capacity).largest_bytes() > self.budget.max_binding_bytes {
            return None;
        }
        let scratch_bytes = self.scratch_bytes(parcels, capacity);
        let parcel_bytes = parcels.largest_bytes();
        let mut left = self.budget.vram_bytes.checked_sub(scratch_bytes + parcel_bytes + expert_parcel)?;
        let is_chunked = capacity.rows > capacity.chunk_rows;
        let (holds, mut slots) = self.holds(parcels, is_chunked);
        let mut stores = self.stores(demand, true);
        let dense_bytes = cache_bytes(&stores).0 + parcels.total_bytes();
        let experts_resident = mode != Mode::Stream && left >= dense_bytes + all_experts;
        let expert_slots = match (experts_resident, is_chunked) {
            (true, _) => 0,
            (false, _) if mode == Mode::Resident => return None,
            (false, true) => cut.expert_parts(),
            (false, false) => 1,
        };
        left = left.checked_sub(if experts_resident { all_experts } else { expert_slots * expert_parcel })?;
        let all_resident = mode != Mode::Stream && left >= dense_bytes;
        let mut lookahead = 1;
        if all_resident {
            slots = 0;
            left = left - parcels.total_bytes();
        } else {
            let least_cache = cache_bytes(&self.stores(demand, false)).0;
            left = left.checked_sub(slots * parcel_bytes).filter(|&left| left >= least_cache)?;
            if !no_prefetch && left >= least_cache + parcel_bytes {
                lookahead = 2;
                left = left - parcel_bytes;
            }
            spill(&mut stores, left);
        }
        let (cache_bytes, host_cache_bytes) = cache_bytes(&stores);
        left -= cache_bytes;
        let mut expert_lookahead = 1;
        if !no_prefetch {
            // All of a token's experts are read at once, unless they are large beside the budget.
            let chosen =
                self.program.routed().map_or(0, |routed| u64::from(routed.chosen)) * cut.expert_parts();
            let affordable = (self.budget.vram_bytes / 16).checked_div(expert_parcel).unwrap_or(0);
            let wanted = chosen.min(affordable).max(LOOKAHEAD);
            let more = (wanted - 1).min(left.checked_div(expert_parcel).unwrap_or(0));
            expert_lookahead = 1 + more;
            left = left - more * expert_parcel;
            let wanted = match layers_per_batch {
                // These landings serve only the first pass, and experts can use the room.
                _ if all_resident && !experts_resident => 2,
                // A batch of layers is read while the one before it computes.
                Some(_) => slots.max(LOOKAHEAD),
                None => LOOKAHEAD,
            };
            let more = (wanted - lookahead).min(left / parcel_bytes);
            lookahead = lookahead + more;
            left = left - more * parcel_bytes;
        }

        let mut spare = if mode == Mode::Stream { 0 } else { left };
        let kinds = [(parcels, slots, lookahead)].into_iter();
        let kinds = kinds.chain(cut.experts.iter().map(|parcels| (parcels, expert_slots, expert_lookahead)));
        let in_vram = kinds.map(|(parcels, slots, lookahead)| {
            let room = if slots == 0 { u64::MAX } else { spare };
            let homes = place(parcels, room, 0);
            let layout = Layout {
                parcels: parcels.clone(),
                homes,
                slots: slots as usize,
                lookahead: lookahead as usize,
            };
            spare -= if slots == 0 { 0 } else { layout.memory_in(Home::Vram) };
            (layout, room)
        });
        let mut layouts = Vec::from_iter(in_vram);
        let weight_bytes =
            layouts.iter().map(|(layout, _)| layout.transit_bytes() + layout.memory_in(Home::Vram));
        let vram_bytes = scratch_bytes + cache_bytes + weight_bytes.sum::<u64>();
        let mut spare_host_bytes = self.budget.host_bytes_beside(vram_bytes).checked_sub(host_cache_bytes)?;
        let mut ram_bytes = spare_host_bytes.min(self.settings.ram_bytes.unwrap_or(u64::MAX));
        for (layout, room) in &mut layouts {
            layout.homes = place(&layout.parcels, *room, ram_bytes);
            let taken = layout.memory_in(Home::Ram);
            ram_bytes = ram_bytes - taken;
            spare_host_bytes = spare_host_bytes - taken;
        }
        let mut layouts = layouts.into_iter().map(|(layout, _)| layout);
        Some(Plan {
            demand,
            capacity,
            spare_host_bytes,
            layout: layouts.next()?,
            experts: layouts.next(),
            holds,
            stores,
            courier_bytes: Self::courier_bytes(parcels),
            scratch_bytes,
            cache_bytes,
            host_cache_bytes,
            vram_bytes,
        })
    }
}

/// Moves stages' memories to the host, the last first, until the rest fit. A byte of cache costs
/// the link what a byte of weights does, but it never touches the disk.
fn spill(stores: &mut [Option<(Extent, bool)>], room: u64) {
    for index in (0..stores.len()).rev() {
        if cache_bytes(stores).0 <= room {
            return;
        }
        if let Some((_, on_device)) = &mut stores[index] {
            *on_device = false;
        }
    }
}
