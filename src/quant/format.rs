//! The formats in which a matrix can be stored.

use std::sync::LazyLock;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use super::ggml::BlockType;

/// Which decoder reads a matrix. FP4 is NF4 with another table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Format {
    F32,
    F16,
    Bf16,
    Nf4,
    /// With double quantization.
    Nf4Nested,
    Int8,
    Fp8,
    Block(BlockType),
}

impl Format {
    /// Those that safetensors checkpoints hold. Their rows may have any width.
    pub const SAFETENSORS: [Self; 7] =
        [Self::F32, Self::F16, Self::Bf16, Self::Nf4, Self::Nf4Nested, Self::Int8, Self::Fp8];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::SAFETENSORS.into_iter().chain(BlockType::ALL.map(Self::Block))
    }

    /// Its place among them all.
    pub fn index(self) -> usize {
        Self::all().take_while(|&other| other != self).count()
    }

    pub fn name(self) -> &'static str {
        static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
            let plain = ["f32", "f16", "bf16", "nf4", "nf4-nested", "int8", "fp8"];
            plain.into_iter().chain(BlockType::ALL.map(BlockType::name)).map(str::to_lowercase).collect()
        });
        &NAMES[self.index()]
    }

    /// For a weight, rounded down.
    pub fn bits(self) -> u32 {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::Int8 | Self::Fp8 => 8,
            Self::Nf4 | Self::Nf4Nested => 4,
            Self::Block(kind) => (8 * kind.bytes() / kind.weights()) as u32,
        }
    }

    /// Without the scales that lie apart from the codes.
    pub fn row_bytes(self, cols: u32) -> u64 {
        match self {
            Self::Block(kind) => u64::from(cols) / kind.weights() as u64 * kind.bytes() as u64,
            _ => u64::from(cols) * u64::from(self.bits()) / 8,
        }
    }

    /// A row's width is a multiple of this.
    pub fn col_step(self) -> u32 {
        if let Self::Block(kind) = self { kind.weights() as u32 } else { 1 }
    }

    /// Whether its codes pick from a table of 16 values.
    pub fn has_table(self) -> bool {
        if let Self::Block(kind) = self { kind.has_table() } else { self.bits() == 4 }
    }
}

impl Serialize for Format {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Format {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Self::all()
            .find(|format| format.name() == name)
            .ok_or_else(|| D::Error::custom(format!("no weight format is named {name}")))
    }
}
