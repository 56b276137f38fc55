//! Weight formats: what each stores, and its plain decoder, against which the fast ones are proved.

mod float;
mod format;
pub mod ggml;
#[cfg(test)]
mod tests;
mod tile;

pub use float::Float;
pub use format::Format;
pub use ggml::BlockType;
pub use tile::{Tile, TileHeader};
