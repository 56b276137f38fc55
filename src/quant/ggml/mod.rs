//! ggml's block types, which GGUF files hold.

mod grids;
mod types;
mod unpack;

pub use types::BlockType;
pub use unpack::{FP4_VALUES, GROUP, IQ4_VALUES, fp4_block_scale};
