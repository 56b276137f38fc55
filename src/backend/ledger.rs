//! Counts what is taken from each of the driver's heaps, and refuses to pass their budgets.
//!
//! Drivers grant more than a heap holds, and then page or lose the device.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::memory::{DeviceMemory, StagingHeap};
use crate::{
    error::{Error, Result},
    size::{MIB, Size},
};

/// However full a heap seems, the few small buffers that no run can do without are tried.
const LEAST_BUDGET: u64 = 16 * MIB;

/// How badly memory in the host heap or the BAR is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    Needed,
    /// It only saves time, so it leaves a third of the budget to what is needed later.
    Spare,
}

struct Account {
    budget: AtomicU64,
    used: AtomicU64,
    peak: AtomicU64,
}

impl Account {
    fn new(budget: u64) -> Arc<Self> {
        Arc::new(Self { budget: budget.into(), used: 0.into(), peak: 0.into() })
    }

    /// The rest is for the driver's own buffers, and for what it evicts from VRAM.
    fn within(free_bytes: Option<u64>) -> Arc<Self> {
        Self::new(free_bytes.map_or(u64::MAX, |free| (free / 4 * 3).max(LEAST_BUDGET)))
    }

    fn limit(&self, claim: Claim) -> u64 {
        let budget = self.budget.load(Relaxed);
        if claim == Claim::Needed { budget } else { budget / 3 * 2 }
    }

    fn charge(self: &Arc<Self>, bytes: u64, limit: u64) -> Option<Charge> {
        let add = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= limit);
        let before = self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        self.peak.fetch_max(before + bytes, Relaxed);
        Some(Charge { account: self.clone(), bytes })
    }

    fn refusal(&self, label: &str, bytes: u64, remedy: &str) -> Error {
        let used = Size(self.used.load(Relaxed));
        let budget = Size(self.budget.load(Relaxed));
        Error::OutOfMemory(format!("{label} needs {}, with {used} of {budget} in use{remedy}", Size(bytes)))
    }
}

/// Gives its bytes back when it is dropped.
pub(super) struct Charge {
    account: Arc<Account>,
    bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.used.fetch_sub(self.bytes, Relaxed);
    }
}

pub struct Ledger {
    device: Arc<Account>,
    /// What is staged in a small BAR counts here and as device memory.
    bar: Arc<Account>,
    /// Host memory that is pinned for the GPU.
    host: Arc<Account>,
    /// The driver has one heap, which pinned memory shares with device memory.
    has_one_heap: bool,
    pub(super) staging: StagingHeap,
    allocations: AtomicU64,
}

impl Ledger {
    /// Device memory is unlimited until [`Self::set_budget`].
    pub(super) fn new(memory: Option<DeviceMemory>) -> Self {
        let staging = memory.map_or(StagingHeap::Device, |memory| memory.staging);
        let free_bar_bytes = match staging {
            StagingHeap::Bar { free_bytes } => Some(free_bytes),
            _ => None,
        };
        Self {
            device: Account::new(u64::MAX),
            bar: Account::within(free_bar_bytes),
            host: Account::within(memory.map(|memory| memory.free_host_bytes.unwrap_or(memory.free_bytes))),
            has_one_heap: memory.is_some_and(|memory| memory.free_host_bytes.is_none()),
            staging,
            allocations: 0.into(),
        }
    }

    pub fn set_budget(&self, bytes: u64) {
        self.device.budget.store(bytes, Relaxed);
    }

    pub fn used_bytes(&self) -> u64 {
        self.device.used.load(Relaxed)
    }

    pub fn peak_bytes(&self) -> u64 {
        self.device.peak.load(Relaxed)
    }

    /// How many buffers were ever made.
    pub fn allocations(&self) -> u64 {
        self.allocations.load(Relaxed)
    }

    /// The most that may be pinned for the sake of speed alone.
    pub fn pinnable_bytes(&self) -> u64 {
        self.host.limit(Claim::Spare).saturating_sub(if self.has_one_heap { self.used_bytes() } else { 0 })
    }

    /// The most host memory that the device can be given.
    pub fn reachable_host_bytes(&self) -> u64 {
        self.host.limit(Claim::Needed)
    }

    pub(super) fn next_buffer_id(&self) -> u64 {
        self.allocations.fetch_add(1, Relaxed)
    }

    pub(super) fn charge_device(&self, label: &str, bytes: u64) -> Result<Charge> {
        let charge = self.device.charge(bytes, self.device.limit(Claim::Needed));
        charge.ok_or_else(|| self.device.refusal(label, bytes, "; raise --vram"))
    }

    pub(super) fn charge_bar(&self, label: &str, bytes: u64, claim: Claim) -> Result<Charge> {
        let charge = self.bar.charge(bytes, self.bar.limit(claim));
        charge.ok_or_else(|| self.bar.refusal(label, bytes, " in the card's BAR; turn on resizable BAR"))
    }

    pub(super) fn charge_host(&self, label: &str, bytes: u64, claim: Claim) -> Result<Charge> {
        let limit = if claim == Claim::Needed { self.host.limit(claim) } else { self.pinnable_bytes() };
        let remedy = " in the driver's host heap; close other programs that use the GPU, or lower --vram";
        self.host.charge(bytes, limit).ok_or_else(|| self.host.refusal(label, bytes, remedy))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::GIB;

    fn card(free_host_bytes: Option<u64>) -> Ledger {
        Ledger::new(Some(DeviceMemory {
            total_bytes: 4 * GIB,
            free_bytes: 4 * GIB,
            is_live: true,
            carve_out_bytes: 0,
            staging: StagingHeap::Bar { free_bytes: 256 * MIB },
            free_host_bytes,
        }))
    }

    #[test]
    fn refuses_to_pass_the_budget_and_remembers_the_peak() {
        let ledger = Ledger::new(None);
        ledger.set_budget(1000);
        let first = ledger.charge_device("first", 600).unwrap();
        assert!(matches!(ledger.charge_device("second", 401), Err(Error::OutOfMemory(_))));
        let second = ledger.charge_device("second", 400).unwrap();
        drop((first, second));
        assert_eq!((ledger.used_bytes(), ledger.peak_bytes()), (0, 1000));
    }

    #[test]
    fn what_only_saves_time_takes_half_a_heap_and_leaves_room_for_what_is_needed() {
        let ledger = card(Some(16 * GIB));
        let _tier = ledger.charge_host("tier", 8 * GIB, Claim::Spare).unwrap();
        assert!(ledger.charge_host("tier", 1, Claim::Spare).is_err());
        let _staging = ledger.charge_host("staging", 4 * GIB, Claim::Needed).unwrap();
        assert!(ledger.charge_host("staging", 1, Claim::Needed).is_err());

        let _ring = ledger.charge_bar("staging", 128 * MIB, Claim::Spare).unwrap();
        assert!(ledger.charge_bar("staging", 1, Claim::Spare).is_err());
        assert!(ledger.charge_bar("transfers", 2 * MIB, Claim::Needed).is_ok());
    }

    #[test]
    fn on_one_heap_device_memory_leaves_less_to_pin() {
        let ledger = card(None);
        let _weights = ledger.charge_device("weights", GIB).unwrap();
        assert_eq!(ledger.pinnable_bytes(), GIB);
    }
}
