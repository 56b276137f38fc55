//! The prompt cache on disk. docs/prompt-cache.md has its format.

mod files;
mod names;

pub use files::{Folder, Kind};
pub use names::{BLOCK_TOKENS, Digest, Name, digest_of, names};
