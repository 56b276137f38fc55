//! Runs a program over a pass's rows. Owns the activations, the KV cache and the recurrent state.

mod budget;
mod cut;
mod lending;
mod ops;
mod pass;
mod plan;
#[cfg(test)]
mod plan_tests;
mod pressure;
mod resources;
mod routing;
mod rows;
mod sequences;
mod store;
mod weights;
mod workspace;

pub use budget::{Budget, Mode, PageCache, Settings};
pub use plan::{Demand, Plan, Planner};
pub use resources::Executor;
pub use rows::{Logits, Overlay, Run};
pub use sequences::{MAX_BRANCH, SequenceId, Sequences};
pub use weights::{Weights, unknown_token};
pub use workspace::Capacity;
