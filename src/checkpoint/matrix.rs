//! A weight matrix as it is stored: where its bytes lie and how they decode.

use std::ops::Range;

use super::reader::Span;
use crate::quant::{BlockType, Float, Format};

/// Values picked from `table` by codes, each block of which has a scale.
#[derive(Clone, Debug)]
pub struct Blocks {
    pub table: Span,
    pub scales: Span,
    pub block_size: u32,
}

#[derive(Clone, Debug)]
pub struct Fp8Scales {
    pub span: Span,
    /// `None` for a byte that holds a float's exponent.
    pub float: Option<Float>,
    /// A block's rows and columns, each a power of two.
    pub block: [u32; 2],
    /// Of each matrix in the tensor. Where experts are stacked, each one's blocks start afresh.
    pub matrix_rows: u32,
}

impl Fp8Scales {
    /// The scales of these stored rows, which lie in one matrix, and how far into a block they start.
    pub(super) fn of_rows(&self, rows: &Range<u64>, cols: u32) -> (Span, u32) {
        let matrix_rows = u64::from(self.matrix_rows);
        let high = u64::from(self.block[0]);
        let block_of = |row: u64| row / matrix_rows * matrix_rows.div_ceil(high) + row % matrix_rows / high;
        let bytes = u64::from(cols.div_ceil(self.block[1])) * self.float.map_or(1, Float::bytes);
        let span = self.span.slice(block_of(rows.start) * bytes..(block_of(rows.end - 1) + 1) * bytes);
        (span, (rows.start % matrix_rows % high) as u32)
    }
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
    Block(BlockType),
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
            Encoding::Block(kind) => Format::Block(*kind),
        }
    }
}
