//! Follows the memory that the driver has to give: down when another program takes some, and up again.
//!
//! Drivers page to system RAM rather than fail, so another program's demands show only in their
//! figures. A budget that the user set stays as it is.

use std::time::{Duration, Instant};

use crate::{
    backend::Device,
    plan::{Demand, Plan, Planner},
    size::{MIB, Size},
};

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
    /// The plan was made for another budget.
    pub wants_new_plan: bool,
    /// The next plan may cut the weights afresh.
    pub wants_new_partition: bool,
}

impl Default for Pressure {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            checked: now,
            wait_until: now,
            wait: CHECK_INTERVAL,
            grown: None,
            wants_new_plan: false,
            wants_new_partition: false,
        }
    }
}

impl Pressure {
    /// Goes below what the plan took, which may be far less than the budget allowed.
    pub fn shrink_budget(&mut self, planner: &mut Planner, planned_bytes: u64, demand: &Demand, cause: &str) {
        match self.grown.take() {
            Some(grown) if grown.elapsed() < PROVING_TIME => self.wait = (2 * self.wait).min(LONGEST_WAIT),
            Some(_) => self.wait = CHECK_INTERVAL,
            None => {}
        }
        self.wait_until = Instant::now() + self.wait;
        self.wants_new_plan = true;
        planner.machine.vram_bytes = (planned_bytes / 8 * 7).max(planner.minimum_bytes(demand));
        tracing::warn!("{cause}; planning again with {}", Size(planner.machine.vram_bytes));
    }

    pub fn heed_driver(&mut self, device: &dyn Device, planner: &mut Planner, plan: &Plan, demand: &Demand) {
        if planner.settings.vram_bytes.is_some() || self.checked.elapsed() < CHECK_INTERVAL {
            return;
        }
        self.checked = Instant::now();
        let Some(memory) = device.memory().filter(|memory| memory.is_live) else { return };
        if memory.free_bytes >= SCARCE_BYTES {
            self.grow_budget(device, planner, plan, memory.free_bytes);
        } else if planner.minimum_bytes(demand) <= plan.vram_bytes / 8 * 7 {
            self.shrink_budget(planner, plan.vram_bytes, demand, "the driver's memory budget shrank");
        }
    }

    fn grow_budget(&mut self, device: &dyn Device, planner: &mut Planner, plan: &Plan, free_bytes: u64) {
        let machine = planner.machine;
        let usable_bytes = machine.usable_bytes(free_bytes + device.ledger().used_bytes());
        let vram_bytes = usable_bytes.saturating_sub(machine.drafter_bytes);
        // A small gain is not worth a new plan, and may be gone again in a moment.
        if vram_bytes / 9 * 8 <= machine.vram_bytes || Instant::now() < self.wait_until {
            return;
        }
        device.ledger().set_budget(usable_bytes);
        planner.machine.vram_bytes = vram_bytes;
        self.grown = Some(Instant::now());
        if plan.streams() || plan.host_cache_bytes > 0 {
            tracing::info!("the driver has memory to spare; planning again with {}", Size(vram_bytes));
            self.wants_new_plan = true;
            // Buckets that were cut for a far smaller budget cost too many submissions.
            self.wants_new_partition = vram_bytes / 4 > machine.vram_bytes;
        }
    }
}
