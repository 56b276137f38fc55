//! What pictures are refused.

use crate::error::Error;

/// Of one image or frame, before it is scaled down. A 108-megapixel photograph passes.
pub const MAX_PIXELS: u64 = 1 << 27;

pub fn refusal(name: &str, problem: impl std::fmt::Display) -> Error {
    Error::InvalidInput(format!("{name} {problem}"))
}
