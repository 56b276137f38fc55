//! Measures the candidate methods of the matrix products on this adapter, and keeps the best.

mod contest;
mod first_run;
mod timing;

pub use contest::Contest;
pub use first_run::tune_if_new;
pub use timing::seconds_per_call;
