//! Follows the memory that the driver has to give: down when another program takes some, and up again.
//!
//! Drivers page to system RAM rather than fail, so another program's demands show only in their
//! figures. A budget that the user set stays as it is.

use std::time::{Duration, Instant};

use super::{plan::Demand, resources::Executor};
use crate::size::{MIB, Size};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// A growth that lasts so long was no mistake.
const PROVING_TIME: Duration = Duration::from_secs(60);
/// With less than this free, the driver is about to page.
const SCARCE_BYTES: u64 = 32 * MIB;

pub struct Pressure {
    checked: Instant,
    /// The budget does not grow before this.
    wait_until: Instant,
    /// Doubles whenever growing proves wrong, since each change of plan reads weights again.
    wait: Duration,
    grown: Option<Instant>,
    /// The next plan may cut the weights afresh.
    pub wants_new_cut: bool,
}

impl Default for Pressure {
    fn default() -> Self {
        let now = Instant::now();
        Self { checked: now, wait_until: now, wait: CHECK_INTERVAL, grown: None, wants_new_cut: false }
    }
}

impl Executor {
    /// Goes below what the plan took, which may be far less than the budget allowed.
    pub(super) fn shrink_budget(&mut self, planned_bytes: u64, demand: Demand, cause: &str) {
        let pressure = &mut self.pressure;
        match pressure.grown.take() {
            Some(grown) if grown.elapsed() < PROVING_TIME => {
                pressure.wait = (2 * pressure.wait).min(LONGEST_WAIT)
            }
            Some(_) => pressure.wait = CHECK_INTERVAL,
            None => {}
        }
        pressure.wait_until = Instant::now() + pressure.wait;
        self.plan = None;
        self.planner.budget.vram_bytes = (planned_bytes / 8 * 7).max(self.planner.minimum_bytes(demand));
        tracing::warn!("{cause}; planning again with {}", Size(self.planner.budget.vram_bytes));
    }

    pub(super) fn heed_driver_budget(&mut self) {
        if self.planner.settings.vram_bytes.is_some() || self.pressure.checked.elapsed() < CHECK_INTERVAL {
            return;
        }
        self.pressure.checked = Instant::now();
        let Some(memory) = self.commands.gpu.memory().filter(|memory| memory.is_live) else { return };
        if memory.free_bytes >= SCARCE_BYTES {
            self.grow_budget(memory.free_bytes);
        } else if let Some(plan) = &self.plan
            && self.planner.minimum_bytes(plan.demand) <= plan.vram_bytes / 8 * 7
        {
            self.shrink_budget(plan.vram_bytes, plan.demand, "the driver's memory budget shrank");
        }
    }

    fn grow_budget(&mut self, free_bytes: u64) {
        let ledger = &self.commands.gpu.ledger;
        let budget = self.planner.budget;
        let usable_bytes = budget.usable_bytes(free_bytes + ledger.used_bytes());
        let vram_bytes = usable_bytes.saturating_sub(budget.drafter_bytes);
        // A small gain is not worth a new plan, and may be gone again in a moment.
        if vram_bytes / 9 * 8 <= budget.vram_bytes || Instant::now() < self.pressure.wait_until {
            return;
        }
        ledger.set_budget(usable_bytes);
        self.planner.budget.vram_bytes = vram_bytes;
        self.pressure.grown = Some(Instant::now());
        // Parcels that were cut for a far smaller budget cost too many submissions.
        self.pressure.wants_new_cut = vram_bytes / 4 > budget.vram_bytes;
        if self.plan.take_if(|plan| plan.streams() || plan.host_cache_bytes > 0).is_some() {
            tracing::info!("the driver has memory to spare; planning again with {}", Size(vram_bytes));
        } else {
            self.pressure.wants_new_cut &= self.plan.is_none();
        }
    }
}
