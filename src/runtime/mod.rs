//! The forward loop: runs a program over a pass's rows, on any back end.

mod attention;
mod batch;
mod core;
mod directory;
mod executor;
mod executors;
mod forward;
mod inputs;
mod mixture;
mod ops;
mod outputs;
mod pressure;
mod recurrence;
mod reservation;
mod routing;
mod run;

pub use self::core::Runtime;
pub use forward::Forward;
pub use reservation::{PassSize, Retention};
pub use run::{Detail, FIRST_PICTURE_HASH, Logits, Multimodal, Output, Run, is_picture_hash};
