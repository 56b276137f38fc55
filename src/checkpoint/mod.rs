//! Finds a model's files and describes its weights where they lie. Nothing in them is executed.

mod bitsandbytes;
mod config;
mod derived;
mod fp8;
pub mod gguf;
mod headers;
pub mod hub;
mod lock;
mod lookup;
mod matrix;
mod names;
mod reader;
mod tensor;
mod tensors;
mod tile;
pub mod usage;

pub use config::Config;
pub use derived::LatentSizes;
pub use fp8::MIN_FP8_BLOCK_COLS;
pub use lock::wait_for_lock;
pub use matrix::{Blocks, Encoding, Fp8Scales, Matrix};
pub use reader::{Caching, FileReader, Source, Span, read_blocks_directly};
pub use tensor::Tensor;
pub use tensors::Tensors;
pub use tile::TileLayout;
