//! Shares memory out: a pure function from a program, a machine and a demand to a plan.

mod allotment;
mod buckets;
mod cache;
mod cost;
mod demand;
mod division;
#[cfg(test)]
pub mod imagined;
mod machine;
mod outcome;
mod placement;
mod planner;
mod rates;
mod recruitment;
mod residents;
mod scratch;
mod settings;
mod sheet;
#[cfg(test)]
mod tests;
mod work;

pub use buckets::{Buckets, Partition, Tile};
pub use cache::{CacheShape, Pool};
pub use cost::PassCost;
pub use demand::{Capacity, Demand, MIN_ROWS, UnitDemand};
pub use division::{Division, Help};
pub use machine::Machine;
pub use outcome::Plan;
pub use placement::{Layout, Tier, place};
pub use planner::Planner;
pub use rates::{AttentionRates, DiskRates, GpuRates, KernelRates, LinkRates, RATED_ROWS, Rates};
pub use scratch::Scratch;
pub use settings::{Mode, PageCache, Settings};
pub use sheet::{SHEET_FORMAT, Sheet};
pub use work::Load;
