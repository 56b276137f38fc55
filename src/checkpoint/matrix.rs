//! A weight matrix as it is stored: where its bytes lie and how they decode.

use half::{bf16, f16};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::{
    bitsandbytes,
    fp8::Fp8Scales,
    reader::{FileReader, Span},
    tensors::{Tensor, Tensors},
};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        match tensor.dtype {
            Dtype::F32 => Ok(Self::F32),
            Dtype::F16 => Ok(Self::F16),
            Dtype::BF16 => Ok(Self::Bf16),
            other => Err(tensor.fault(format_args!(
                "has type {other}, which Sluice cannot read here; use an F32, F16, BF16, FP8 (e4m3) or bitsandbytes copy of the model"
            ))),
        }
    }

    pub fn bytes(self) -> u64 {
        if self == Self::F32 { 4 } else { 2 }
    }

    pub fn decode(self, bytes: &[u8], values: &mut Vec<f32>) {
        let singles = bytes.as_chunks::<4>().0.iter();
        let halves = bytes.as_chunks::<2>().0.iter();
        match self {
            Self::F32 => values.extend(singles.map(|&bytes| f32::from_le_bytes(bytes))),
            Self::F16 => values.extend(halves.map(|&bytes| f16::from_le_bytes(bytes).to_f32())),
            Self::Bf16 => values.extend(halves.map(|&bytes| bf16::from_le_bytes(bytes).to_f32())),
        }
    }
}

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

/// Values picked from `table` by codes, each block of which has a scale.
#[derive(Clone, Debug)]
pub struct Blocks {
    pub table: Span,
    pub scales: Span,
    pub block_size: u32,
}

#[derive(Clone, Debug)]
pub enum Encoding {
    Float(Float),
    /// With double quantization the scales are byte codes into `nested`, plus an offset.
    FourBit {
        blocks: Blocks,
        nested: Option<(Blocks, f32)>,
    },
    Int8 {
        row_scales: Span,
    },
    Fp8(Fp8Scales),
}

#[derive(Clone, Debug)]
pub struct Matrix {
    pub rows: u32,
    pub cols: u32,
    /// Where these rows start in the stored tensor, which may fuse several projections.
    pub first_row: u32,
    pub data: Span,
    pub encoding: Encoding,
}

impl Matrix {
    /// Gives a float matrix the sizes of NF4 or int8, for a plan. Its bytes then mean nothing.
    pub fn pretend_quantized(&mut self, is_int8: bool) {
        let span = |bytes| Span { bytes, ..self.data.clone() };
        let blocks = |entries: u64, block_size| Blocks {
            table: span(4 * entries),
            scales: span(self.data.bytes),
            block_size,
        };
        self.encoding = match self.encoding {
            Encoding::Float(_) if is_int8 => Encoding::Int8 { row_scales: span(4 * self.data.bytes) },
            Encoding::Float(_) => {
                Encoding::FourBit { blocks: blocks(16, 64), nested: Some((blocks(256, 256), 0.0)) }
            }
            _ => return,
        };
    }

    pub fn format(&self) -> Format {
        match &self.encoding {
            Encoding::Float(Float::F32) => Format::F32,
            Encoding::Float(Float::F16) => Format::F16,
            Encoding::Float(Float::Bf16) => Format::Bf16,
            Encoding::FourBit { nested: None, .. } => Format::Nf4,
            Encoding::FourBit { .. } => Format::Nf4Nested,
            Encoding::Int8 { .. } => Format::Int8,
            Encoding::Fp8(_) => Format::Fp8,
        }
    }
}

impl Tensors {
    /// The format follows from the tensor's companions, never from the config's list of skipped
    /// modules, whose entries are patterns.
    pub fn matrix(
        &self,
        name: &str,
        shape: &[u32],
        row_axes: usize,
        reader: &mut FileReader,
    ) -> Result<Matrix> {
        let tensor = self.get(name)?;
        let [rows, cols] = [&shape[..row_axes], &shape[row_axes..]].map(|axes| axes.iter().product());
        let encoding = if let Some(scales) = Fp8Scales::find(self, tensor, shape)? {
            Encoding::Fp8(scales)
        } else if let Some(encoding) = bitsandbytes::encoding(self, tensor, shape, rows, reader)? {
            encoding
        } else {
            Encoding::Float(self.floats(name, shape)?.1)
        };
        Ok(Matrix { rows, cols, first_row: 0, data: tensor.span.clone(), encoding })
    }

    /// A tensor that is not quantized.
    pub fn floats(&self, name: &str, shape: &[u32]) -> Result<(Span, Float)> {
        let tensor = self.get(name)?;
        let float = Float::of(tensor)?;
        expect_shape(tensor, &tensor.shape, shape)?;
        Ok((tensor.span.clone(), float))
    }
}

pub fn expect_shape(tensor: &Tensor, found: &[u64], expected: &[u32]) -> Result<()> {
    if found.iter().copied().eq(expected.iter().map(|&size| u64::from(size))) {
        return Ok(());
    }
    Err(tensor.fault(format_args!(
        "has shape {found:?} but config.json implies {expected:?}; use the config that came with these weights"
    )))
}
