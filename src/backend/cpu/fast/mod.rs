//! The CPU's kernels: threaded, and written once over the vector layer.

mod attention;
mod cached;
mod decode;
mod dispatch;
mod index;
mod inputs;
mod map;
mod panel;
mod product;
mod recurrent;
mod rowwise;
mod strip;
mod workers;

pub use dispatch::Kernels;
