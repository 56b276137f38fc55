//! The KV cache and the recurrent states: whose each unit is, and the memory that holds it.

mod allocator;
mod cache;
pub mod disk;
mod layer;
mod prefixes;
mod sequence;
mod store;
#[cfg(test)]
mod tests;

pub use cache::{Growth, KvCache};
pub use layer::UnitCopy;
pub use prefixes::{common_length, needed_pages};
pub use sequence::{Sequence, SequenceId};
pub use store::KvStore;
