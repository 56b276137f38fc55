//! GGUF files, presented as the checkpoints that they were converted from.

mod companions;
mod config;
mod families;
mod header;
mod keys;
mod model;
mod name_tables;
mod names;
#[cfg(test)]
mod tests;
mod tower;

pub use companions::Companions;
pub use config::Description;
pub use header::Vocabulary;
pub use model::{describe, tensors, vocabulary};
pub use name_tables::{LONG_ROPE_DIVISORS, ROPE_DIVISORS};
