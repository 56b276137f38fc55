//! The seam between the runtime and a processor, and the processors behind it.
//!
//! A back end allocates, copies, and runs one kernel over some rows. It knows nothing of requests,
//! of plans, or of another back end.

mod buffer;
mod choice;
pub mod cpu;
pub mod gpu;
mod host_block;
mod info;
pub mod kernel;
mod ledger;
mod memory;
mod pair;
mod remembered;
mod seam;
#[cfg(test)]
pub mod simulated;
pub mod tables;
mod window;

pub use buffer::{Buffer, Place};
pub use choice::open;
pub use host_block::{HOST_ALIGNMENT, HostBlock};
pub use info::{Api, DeviceChoice, DeviceInfo, Precision, Upload};
pub use kernel::Kernel;
pub use ledger::Claim;
pub use pair::{Backends, BufferCopy, Processor};
pub use remembered::Remembered;
pub use seam::{Backend, Device, Read, Staging, Submission};
pub use window::Window;
