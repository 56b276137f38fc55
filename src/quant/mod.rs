//! Weight formats: what each stores, and its plain decoder, against which the fast ones are proved.

mod float;
mod format;
mod tile;

pub use float::Float;
pub use format::Format;
pub use tile::{Tile, TileHeader};
