//! ggml's block types, which GGUF files hold.

mod grids;
mod types;
mod unpack;

pub use types::BlockType;
pub use unpack::GROUP;
