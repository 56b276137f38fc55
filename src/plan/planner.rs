//! Searches the sizes of buckets and of passes for the best plan.

use std::sync::Arc;

use super::{
    allotment::Allotment,
    buckets::{Buckets, Partition},
    cache::CacheShape,
    demand::{Capacity, Demand, MIN_ROWS},
    division::{Division, Help},
    machine::Machine,
    outcome::Plan,
    settings::{Mode, Settings},
    work::Work,
};
use crate::{
    backend::tables::PAGE_TOKENS,
    error::{Error, Result},
    model::Weights,
    program::Program,
    size::{KIB, MIB, Size},
};

const CHUNK_ROWS: [u32; 4] = [256, 128, 64, MIN_ROWS];
const MAX_PASS_ROWS: u32 = 1 << 16;

#[derive(Clone)]
pub struct Planner {
    pub program: Arc<Program>,
    pub weights: Arc<Weights>,
    pub cache: Arc<CacheShape>,
    pub settings: Settings,
    pub machine: Machine,
    pub help: Option<Help>,
}

impl Planner {
    pub fn new(program: Program, weights: Weights, settings: Settings, machine: Machine) -> Self {
        let cache = Arc::new(CacheShape::of(&program, settings.cache_type));
        Self { program: Arc::new(program), weights: Arc::new(weights), cache, settings, machine, help: None }
    }

    pub fn division(&self, plan: &Plan) -> Division {
        Division {
            work: Work::of(&self.program, &self.cache, plan, !self.settings.no_prefetch),
            help: self.help.clone().filter(|_| plan.is_helped),
            settings: self.settings.clone(),
        }
    }

    pub fn with_vram(&self, vram_bytes: u64) -> Self {
        Self { machine: Machine { vram_bytes, ..self.machine }, ..self.clone() }
    }

    /// Weights that can all be resident are, even if a prompt then takes more passes. A new partition
    /// empties the tiers, so the `current` one is otherwise kept if it works at all.
    pub fn plan(&self, demand: &Demand, current: Option<&Partition>) -> Result<Plan> {
        if let Some(plan) = self.resident_plan(demand, current) {
            return Ok(plan);
        }
        if let Some(plan) = current.and_then(|partition| self.fewest_passes(demand, partition, |_| true)) {
            return Ok(plan);
        }
        let drawbacks = |plan: &Plan| {
            let passes = demand.rows.min(MAX_PASS_ROWS).div_ceil(plan.capacity.rows);
            let cannot_overlap = plan.layouts().any(|layout| layout.streams() && layout.lookahead < 2);
            (passes, cannot_overlap && !self.settings.no_prefetch)
        };
        let mut best: Option<Plan> = None;
        for plan in self.partitions().filter_map(|partition| self.fewest_passes(demand, &partition, |_| true))
        {
            if drawbacks(&plan) == (1, false) {
                return Ok(plan);
            }
            if best.as_ref().is_none_or(|best| drawbacks(&plan) < drawbacks(best)) {
                best = Some(plan);
            }
        }
        best.ok_or_else(|| self.refusal(demand))
    }

    pub fn is_resident_with(&self, demand: &Demand, partition: &Partition) -> bool {
        self.allotment(demand, partition, self.capacity(demand, MIN_ROWS, MIN_ROWS)).can_be_resident()
    }

    /// A plan in which nothing streams.
    fn resident_plan(&self, demand: &Demand, current: Option<&Partition>) -> Option<Plan> {
        let stored_bytes = self.weights.stored_bytes;
        let is_capped = self.machine.is_cpu
            && self.settings.mode == Mode::Auto
            && self.settings.ram_bytes.is_some_and(|cap| cap < stored_bytes);
        if self.settings.mode == Mode::Stream || is_capped || stored_bytes > self.machine.vram_bytes {
            return None;
        }
        let partitions = current.cloned().into_iter().chain(self.partitions());
        let mut fitting = partitions.filter(|partition| self.is_resident_with(demand, partition));
        fitting.find_map(|partition| self.fewest_passes(demand, &partition, |plan| !plan.streams()))
    }

    fn refusal(&self, demand: &Demand) -> Error {
        let mut purpose = match (self.settings.mode, self.settings.layers_per_batch) {
            (Mode::Resident, _) => "--mode resident".into(),
            (_, Some(layers)) => format!("--layers-per-batch {layers}"),
            _ => "this model".to_owned(),
        };
        purpose += &format!(" with {} tokens of context", demand.tokens.next_multiple_of(PAGE_TOKENS));
        let minimum_bytes = self.minimum_bytes(demand);
        if minimum_bytes <= self.machine.vram_bytes {
            return Error::OutOfMemory(format!(
                "VRAM and RAM together cannot hold the cache for {purpose}; lower --context"
            ));
        }
        if self.machine.is_cpu {
            let [needed, free] = [minimum_bytes, self.machine.vram_bytes].map(Size);
            return Error::OutOfMemory(format!(
                "{purpose} needs {needed} of RAM, and only {free} is to be had"
            ));
        }
        let drafter_bytes = self.machine.drafter_bytes;
        purpose += if drafter_bytes > 0 { " and its drafter" } else { "" };
        Error::BudgetTooSmall {
            purpose,
            budget_bytes: self.machine.vram_bytes + drafter_bytes,
            minimum_bytes: minimum_bytes + drafter_bytes,
        }
    }

    /// The smallest budget that has a plan, given enough RAM.
    pub fn minimum_bytes(&self, demand: &Demand) -> u64 {
        let capacity = self.capacity(demand, MIN_ROWS, MIN_ROWS);
        // The smallest buckets do not always win: each tile has its own padding and tables.
        let minimums =
            self.partitions().map(|partition| self.allotment(demand, &partition, capacity).minimum_bytes());
        minimums.min().unwrap_or(u64::MAX / 2)
    }

    /// A budget in which all of the weights stay on the device.
    pub fn resident_bytes(&self, demand: &Demand) -> u64 {
        let machine = Machine { vram_bytes: u64::MAX / 2, host_bytes: u64::MAX, ..self.machine };
        let settings = Settings { mode: Mode::Resident, no_prefetch: true, ..self.settings.clone() };
        let plan = Self { machine, settings, ..self.clone() }.plan(demand, None);
        plan.map_or(u64::MAX / 2, |plan| plan.vram_bytes)
    }

    /// From the best size of bucket down, then the larger ones. Large buckets cost fewer submissions,
    /// but the few in transit are memory that resident weights cannot have: under a tenth of it, unless
    /// the budget is tiny. The budget decides only the order, so that all budgets have the same minimum.
    fn partitions(&self) -> impl Iterator<Item = Partition> {
        let budget = self.machine.vram_bytes;
        let stored_bytes = self.weights.stored_bytes;
        let rows =
            [&self.weights.matrices, &self.weights.experts].map(|matrices| Buckets::smallest_limit(matrices));
        let smallest = rows.into_iter().fold((stored_bytes / 8192).max(4 * KIB), u64::max);
        let largest =
            (stored_bytes / 32).clamp(64 * KIB, 128 * MIB).min(self.machine.max_binding_bytes).max(smallest);
        let best = (budget / 64).max((budget / 32).min(8 * MIB));
        let limits = std::iter::successors(Some(largest), |&limit| {
            (limit > smallest).then(|| (limit / 2).max(smallest))
        });
        let (larger, smaller): (Vec<_>, Vec<_>) = limits.partition(|&limit| limit > best);
        smaller.into_iter().chain(larger.into_iter().rev()).map(|limit| match self.help {
            Some(_) => Partition::by_stage(&self.program, &self.weights, limit),
            None => Partition::new(&self.program, &self.weights, limit),
        })
    }

    fn capacity(&self, demand: &Demand, rows: u32, chunk_rows: u32) -> Capacity {
        let chunk_rows = chunk_rows.min(rows);
        let bindable = self.machine.max_binding_bytes / (4 * u64::from(self.program.vocabulary()));
        Capacity {
            rows,
            chunk_rows,
            logit_rows: u64::from(demand.logit_rows.min(chunk_rows)).min(bindable).max(1) as u32,
            draft_rows: demand.draft_rows.min(chunk_rows),
            table_entries: demand.table_entries,
        }
    }

    fn allotment<'a>(
        &'a self,
        demand: &'a Demand,
        partition: &'a Partition,
        capacity: Capacity,
    ) -> Allotment<'a> {
        let Self { program, weights, cache, settings, machine, help } = self;
        Allotment {
            program,
            weights,
            cache,
            settings,
            machine,
            help: help.as_ref(),
            demand,
            partition,
            capacity,
        }
    }

    /// Of the plans that are wanted, that with the fewest passes and, among those, the largest chunks.
    fn fewest_passes(
        &self,
        demand: &Demand,
        partition: &Partition,
        is_wanted: fn(&Plan) -> bool,
    ) -> Option<Plan> {
        let wanted_rows = demand.rows.clamp(MIN_ROWS, MAX_PASS_ROWS);
        let mut best: Option<Plan> = None;
        for chunk_rows in CHUNK_ROWS {
            let with_passes = |passes: u32| {
                let rows = wanted_rows.div_ceil(passes).next_multiple_of(chunk_rows).min(wanted_rows);
                self.allotment(demand, partition, self.capacity(demand, rows, chunk_rows))
                    .plan()
                    .filter(is_wanted)
            };
            let to_beat = best.as_ref().map_or(u32::MAX, |best| wanted_rows.div_ceil(best.capacity.rows));
            let most = wanted_rows.div_ceil(chunk_rows).min(to_beat - 1);
            // Trying the most passes first saves a search that cannot succeed.
            if most > 0 && with_passes(most).is_some() {
                best = (1..=most).find_map(with_passes);
            }
        }
        best
    }
}
