//! Shares memory out: a pure function from a program, a machine and a demand to a plan.

mod allotment;
mod buckets;
mod cache;
mod demand;
mod machine;
mod outcome;
mod placement;
mod planner;
mod scratch;
mod settings;
#[cfg(test)]
mod tests;

pub use buckets::{Buckets, Partition, Tile};
pub use cache::{CacheShape, Pool};
pub use demand::{Capacity, Demand, MIN_ROWS, UnitDemand};
pub use machine::Machine;
pub use outcome::Plan;
pub use placement::{Layout, Tier, place};
pub use planner::Planner;
pub use scratch::Scratch;
pub use settings::{Mode, PageCache, Settings};
