//! The plain floating-point types that checkpoints store.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    pub fn bytes(self) -> u64 {
        if self == Self::F32 { 4 } else { 2 }
    }

    pub fn decode(self, bytes: &[u8], values: &mut Vec<f32>) {
        values.extend((0..bytes.len() / self.bytes() as usize).map(|index| self.at(bytes, index)));
    }

    /// The `index`th value in these bytes.
    #[inline]
    pub fn at(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        }
    }
}
