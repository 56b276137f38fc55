//! GGUF files, presented as the checkpoints that they were converted from.

mod companions;
mod config;
mod header;
mod model;
mod names;
#[cfg(test)]
mod tests;
mod tower;

pub use companions::Companions;
pub use config::Description;
pub use header::Vocabulary;
pub use model::{describe, tensors, vocabulary};
pub use names::ROPE_DIVISORS;
