//! Measures this machine once: the best methods of the matrix products, and the rates that plans follow.

mod contest;
mod first_run;
mod survey;
mod timing;

pub use contest::Contest;
pub use first_run::tune_if_new;
pub use survey::Survey;
pub use timing::{seconds_per_call, wake};
