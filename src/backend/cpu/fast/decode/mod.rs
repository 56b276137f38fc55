//! One decoder for each format. Each serves both the product with one token and the panels.

mod bitsandbytes;
mod blocks;
mod floats;
mod formats;
mod grids;
mod rows;

pub use formats::rows_of;
pub use rows::{FEW_TOKENS, Rows, STREAMS};
