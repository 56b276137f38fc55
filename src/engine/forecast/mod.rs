//! Where a model's weights will live and how fast it will be, without loading them.

mod advice;
mod comparison;
mod forecaster;
pub mod prediction;
mod report;
mod target;

pub use comparison::{Comparison, compare_quantizations};
pub use forecaster::plan;
pub use report::{Advice, Forecast, Workload};
