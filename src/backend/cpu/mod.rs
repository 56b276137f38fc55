//! The host's own processor as a back end.

mod backend;
mod memory;
mod scalar;

pub use backend::CpuDevice;
