//! Writes checkpoints: quantized copies of a model, and random weights at a model's shapes.

mod companions;
mod compression;
mod convert;
mod copy;
mod folder;
mod kept;
mod origin;
mod placeholders;
mod presets;
pub mod quantize;
mod recipe;
mod shard;
mod synthetic;
mod work;

pub use compression::Compression;
pub use copy::Compressor;
pub use kept::{KeptCopy, kept_copies};
pub use synthetic::{Synthetic, SyntheticFormat};
pub use work::Watcher;
