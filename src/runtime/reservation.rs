//! Makes room for the next pass: keeps the plan, changes it, or gives cached prefixes up.

use super::{
    core::{Memory, Runtime},
    forward::Forward,
};
use crate::{
    backend::tables::MAX_DRAFT_ROWS,
    error::{Error, Result},
    kv::Growth,
    plan::{Demand, MIN_ROWS, Plan},
};

/// A pool of pages grows by at least so many.
const PAGE_STEP: u32 = 16;

/// The rows that are wanted in one pass.
#[derive(Clone, Copy, Debug, Default)]
pub struct PassSize {
    pub rows: u32,
    pub logit_rows: u32,
    pub draft_rows: u32,
}

impl PassSize {
    pub fn new(rows: usize, logit_rows: usize) -> Self {
        Self { rows: rows as u32, logit_rows: logit_rows as u32, draft_rows: 0 }
    }
}

/// How much the cache keeps beyond what its sequences need.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    /// It always has room for one sequence of so many tokens.
    pub least_tokens: u32,
    /// Cached prefixes may fill spare memory. Otherwise only the latest few stay.
    pub fills_spare_memory: bool,
}

impl Runtime {
    /// Makes room for these sequences to grow. One pass may carry less than `size`.
    pub fn reserve(
        &mut self,
        growth: &[Growth],
        size: PassSize,
        retention: Retention,
    ) -> Result<Forward<'_>> {
        self.kv.drop_drafts();
        let least = self.demand(growth, size, retention);
        if let Memory::Loaded(loaded) = &self.memory {
            self.pressure.heed_driver(&*self.device, &mut self.planner, &loaded.plan, &least);
        }
        while let Some(plan) = self.next_plan(growth, size, retention)? {
            let planned_bytes = plan.vram_bytes;
            self.pressure.wants_new_plan = false;
            self.pressure.wants_new_partition = false;
            match self.adopt(plan) {
                Err(Error::OutOfMemory(cause))
                    if self.planner.settings.vram_bytes.is_none()
                        && self.planner.minimum_bytes(&least) < planned_bytes =>
                {
                    self.pressure.shrink_budget(&mut self.planner, planned_bytes, &least, &cause);
                }
                Err(error) => return Err(error),
                Ok(()) => break,
            }
        }
        Ok(self.forward()?.expect("it has kept its plan or taken on another"))
    }

    /// Whether the open sequences could all decode with no cache crossing the link and, if all the weights
    /// are there now, with those staying there.
    pub fn has_room_for(&self, sequences: usize, retention: Retention) -> bool {
        let demand = self.demand(&[], PassSize::new(sequences, sequences), retention);
        let is_ample = |plan: &Plan| {
            (plan.is_helped || plan.host_cache_bytes == 0) && plan.capacity.logit_rows as usize >= sequences
        };
        if self.plan().is_some_and(|plan| is_ample(plan) && self.holds_cache(plan, &demand)) {
            return true;
        }
        let partition = self.partition();
        self.planner.plan(&demand, partition.as_ref()).is_ok_and(|plan| {
            is_ample(&plan)
                && partition.is_none_or(|partition| partition.is(&plan.partition()))
                && self.plan().is_none_or(|had| !plan.streams_more_than(had))
        })
    }

    /// Rounded up, so that few changes of demand change the plan.
    fn demand(&self, growth: &[Growth], size: PassSize, retention: Retention) -> Demand {
        let rounded = |rows: u32| if rows <= 1 { rows } else { rows.next_multiple_of(16) };
        let rows = size.rows.max(MIN_ROWS);
        let mut demand = Demand {
            rows: if rows <= 256 { rows.next_power_of_two() } else { rows.next_multiple_of(256) },
            logit_rows: rounded(size.logit_rows.max(1)),
            draft_rows: rounded(size.draft_rows),
            ..self.kv.demand(growth)
        };
        let floor = Demand::decoding(&self.planner.cache, retention.least_tokens);
        demand.tokens = demand.tokens.max(floor.tokens);
        demand.table_entries = demand.table_entries.max(floor.table_entries);
        for (units, floor) in demand.units.iter_mut().zip(floor.units) {
            units.at_most = units.at_most.max(floor.at_most);
            units.between_passes = units.between_passes.max(floor.between_passes);
        }
        demand
    }

    /// `None` if the present plan serves. Cached prefixes are given up until one does.
    fn next_plan(&mut self, growth: &[Growth], size: PassSize, retention: Retention) -> Result<Option<Plan>> {
        let partition = self.partition().filter(|_| !self.pressure.wants_new_partition);
        loop {
            let least = self.demand(growth, size, retention);
            let mut wanted = self.demand(growth, size, Retention::default());
            for ((units, idle), least) in wanted.units.iter_mut().zip(self.kv.idle_units()).zip(&least.units)
            {
                *units = units.plus(idle);
                units.at_most = units.at_most.max(least.at_most);
                units.between_passes = units.between_passes.max(least.between_passes);
            }
            let wanted = Demand { units: wanted.units, ..least.clone() };
            if !self.pressure.wants_new_plan && self.plan().is_some_and(|plan| self.serves(plan, &wanted)) {
                return Ok(None);
            }
            let bare = self.planner.plan(&least, partition.as_ref())?;
            if let Some(plan) =
                self.roomy_plan(&wanted, &bare).filter(|plan| self.may_keep_prefixes(plan, retention))
            {
                return Ok(Some(plan));
            }
            if !self.kv.evict() {
                return Ok(Some(bare));
            }
        }
    }

    /// The plan with the most room to grow, of those that cost nothing that `bare` has.
    fn roomy_plan(&self, wanted: &Demand, bare: &Plan) -> Option<Plan> {
        let spilled_layers = |plan: &Plan| plan.spilled.iter().filter(|&&is_spilled| is_spilled).count();
        let is_harmless = |plan: &Plan| {
            let may_spill_more = bare.host_cache_bytes > 0 && (bare.is_helped || self.kv.idle_bytes() == 0);
            let is_spill_fine = may_spill_more || spilled_layers(plan) <= spilled_layers(bare);
            is_spill_fine && !plan.streams_more_than(bare) && plan.partition().is(&bare.partition())
        };
        let mut demands =
            Vec::from_iter([2, 8, 32].into_iter().filter_map(|divisor| self.roomier(wanted, divisor)));
        demands.push(wanted.clone());
        demands.dedup();
        demands.iter().find_map(|demand| match *demand == bare.demand {
            true => Some(bare.clone()),
            false => self.planner.plan(demand, Some(&bare.partition())).ok().filter(is_harmless),
        })
    }

    /// A demand that keeps what the present plan has, and grows a pool by a share of its size.
    fn roomier(&self, wanted: &Demand, divisor: u32) -> Option<Demand> {
        let had = self.plan().filter(|had| !self.is_wasteful(had, wanted))?;
        let mut demand = wanted.clone();
        demand.table_entries = demand.table_entries.max(had.demand.table_entries);
        for ((units, &had), pool) in demand.units.iter_mut().zip(&had.units).zip(&self.planner.cache.pools) {
            let least_step = if pool.is_recurrent() || divisor > 2 { 0 } else { PAGE_STEP };
            units.at_most = if units.at_most <= had {
                had
            } else {
                units.at_most.max(had + (had / divisor).max(least_step))
            };
        }
        if wanted.rows <= MAX_DRAFT_ROWS && had.demand.draft_rows > 0 {
            // Trees come in all sizes, so the room for the largest stays.
            demand.logit_rows = demand.logit_rows.max(had.demand.logit_rows);
            demand.draft_rows = demand.draft_rows.max(had.demand.draft_rows);
            demand.rows = demand.rows.max(demand.draft_rows.next_power_of_two());
        }
        Some(demand)
    }

    /// Where weights stream, prefixes displace some of them, so they get a quarter of the budget beyond
    /// the latest conversation.
    fn may_keep_prefixes(&self, plan: &Plan, retention: Retention) -> bool {
        let latest = self.kv.latest_prefix_bytes;
        let allowance = match retention.fills_spare_memory {
            true if plan.streams() => 2 * latest + self.planner.machine.vram_bytes / 4,
            true => u64::MAX,
            false => 4 * latest,
        };
        self.kv.idle_bytes() <= allowance
    }

    fn holds_cache(&self, plan: &Plan, wanted: &Demand) -> bool {
        let units = wanted.units_for(&self.planner.cache, plan.capacity.rows);
        plan.demand.table_entries >= wanted.table_entries
            && plan.units.iter().zip(units).all(|(&had, wanted)| had >= wanted)
    }

    /// Whether a plan can stay. One that streams gives unused memory back to the weights.
    fn serves(&self, plan: &Plan, wanted: &Demand) -> bool {
        let had = &plan.demand;
        let has_spare_rows =
            had.rows > MAX_DRAFT_ROWS && (wanted.rows <= MAX_DRAFT_ROWS || had.rows > 4 * wanted.rows);
        had.rows >= wanted.rows
            && had.logit_rows >= wanted.logit_rows
            && had.draft_rows >= wanted.draft_rows
            && self.holds_cache(plan, wanted)
            && !(plan.streams()
                && (has_spare_rows || self.is_wasteful(plan, wanted) || self.would_be_resident(plan, wanted)))
    }

    /// Whether most of a cache would lie empty.
    fn is_wasteful(&self, plan: &Plan, wanted: &Demand) -> bool {
        let cache = &self.planner.cache;
        let mut pools = plan.units.iter().zip(wanted.units_for(cache, plan.capacity.rows)).zip(&cache.pools);
        pools.any(|((&had, wanted), pool)| {
            had > 4 * wanted.max(if pool.is_recurrent() { 1 } else { PAGE_STEP })
        })
    }

    /// Whether the weights stream only for the sake of a cache that has since become smaller.
    fn would_be_resident(&self, plan: &Plan, wanted: &Demand) -> bool {
        wanted.tokens < plan.demand.tokens && self.planner.is_resident_with(wanted, &plan.partition())
    }
}
