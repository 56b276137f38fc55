//! The formats in which a matrix can be stored.

use serde::{Deserialize, Serialize};

/// Which decoder reads a matrix. FP4 is NF4 with another table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    F32,
    F16,
    Bf16,
    Nf4,
    /// With double quantization.
    Nf4Nested,
    Int8,
    Fp8,
}

impl Format {
    pub const ALL: [Self; 7] =
        [Self::F32, Self::F16, Self::Bf16, Self::Nf4, Self::Nf4Nested, Self::Int8, Self::Fp8];

    pub fn name(self) -> &'static str {
        ["f32", "f16", "bf16", "nf4", "nf4-nested", "int8", "fp8"][self as usize]
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::Int8 | Self::Fp8 => 8,
            Self::Nf4 | Self::Nf4Nested => 4,
        }
    }
}
