//! The CPU's kernels: threaded, and written once over the vector layer.

mod attention;
mod decode;
mod dispatch;
mod inputs;
mod panel;
mod product;
mod recurrent;
mod rowwise;
mod strip;
mod workers;

pub use dispatch::Kernels;
