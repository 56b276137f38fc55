//! Block-scaled FP8: e4m3 weights, with a factor for each rectangle of them.

use std::ops::Range;

use safetensors::Dtype;

use super::{
    matrix::{Float, expect_shape},
    reader::Span,
    tensors::{Tensor, Tensors},
};
use crate::error::Result;

/// The weights in one load, which must share a scale.
pub const MIN_FP8_BLOCK_COLS: u32 = 16;
const REMEDY: &str = "download the whole model again";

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
    /// `None` for a weight of another type.
    pub(super) fn find(tensors: &Tensors, weight: &Tensor, shape: &[u32]) -> Result<Option<Self>> {
        let (Dtype::F8_E4M3, [stack @ .., rows, cols]) = (weight.dtype, shape) else { return Ok(None) };
        expect_shape(weight, &weight.shape, shape)?;
        // Despite their names, both are factors.
        let [usual, other] = ["scale_inv", "scale"].map(|suffix| format!("{}_{suffix}", weight.name));
        let scales = tensors.get(&usual).or_else(|missing| tensors.find(&other).ok_or(missing))?;
        let float = (!matches!(scales.dtype, Dtype::U8 | Dtype::F8_E8M0)).then(|| Float::of(scales));
        let matrices = stack.iter().map(|&size| u64::from(size)).product::<u64>();
        let counts = match scales.shape[..] {
            _ if scales.shape.iter().product::<u64>() == matrices => Some([1, 1]),
            [ref before @ .., down, across] if before == &weight.shape[..stack.len()] => Some([down, across]),
            _ => None,
        };
        // At most one power of two cuts a side into two or more blocks; any large one leaves it whole.
        let side = |size: u32, count: u64| {
            (0..=24).rev().map(|shift| 1 << shift).find(|&side| u64::from(size.div_ceil(side)) == count)
        };
        match counts.map(|[down, across]| [side(*rows, down), side(*cols, across)]) {
            Some([Some(high), Some(wide @ MIN_FP8_BLOCK_COLS..)]) => Ok(Some(Self {
                span: scales.span.clone(),
                float: float.transpose()?,
                block: [high, wide],
                matrix_rows: *rows,
            })),
            _ => Err(scales.fault(format_args!(
                "has shape {:?}, which fits no blocks of a {shape:?} weight; {REMEDY}",
                scales.shape
            ))),
        }
    }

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
