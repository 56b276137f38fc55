//! The host's own processor as a back end.

mod backend;
mod fast;
mod memory;
mod parts;
mod pool;
mod scalar;
mod simd;

pub use backend::CpuDevice;
pub use simd::Level;
