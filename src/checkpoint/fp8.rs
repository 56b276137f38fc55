//! Block-scaled FP8: e4m3 weights, with a factor for each rectangle of them.

use safetensors::Dtype;

use super::{
    matrix::Fp8Scales,
    tensor::{Tensor, expect_shape},
    tensors::Tensors,
};
use crate::error::Result;

/// The weights in one load, which must share a scale.
pub const MIN_FP8_BLOCK_COLS: u32 = 16;
const REMEDY: &str = "download the whole model again";

/// `None` for a weight of another type.
pub(super) fn find_scales(tensors: &Tensors, weight: &Tensor, shape: &[u32]) -> Result<Option<Fp8Scales>> {
    let (Dtype::F8_E4M3, [stack @ .., rows, cols]) = (weight.dtype, shape) else { return Ok(None) };
    expect_shape(weight, &weight.shape, shape)?;
    // Despite their names, both are factors.
    let [usual, other] = ["scale_inv", "scale"].map(|suffix| format!("{}_{suffix}", weight.name));
    let scales = tensors.get(&usual).or_else(|missing| tensors.find(&other).ok_or(missing))?;
    let float = (!matches!(scales.dtype, Dtype::U8 | Dtype::F8_E8M0)).then(|| scales.float());
    let matrices = stack.iter().map(|&size| u64::from(size)).product::<u64>();
    let counts = match scales.shape[..] {
        _ if scales.shape.iter().product::<u64>() == matrices => Some([1, 1]),
        [ref before @ .., down, across] if before == &weight.shape[..stack.len()] => Some([down, across]),
        _ => None,
    };
    // At most one power of two cuts a side into two or more blocks; any large one leaves it whole.
    let side = |size: u32, count: u64| {
        (0..=30).rev().map(|shift| 1 << shift).find(|&side| u64::from(size.div_ceil(side)) == count)
    };
    match counts.map(|[down, across]| [side(*rows, down), side(*cols, across)]) {
        Some([Some(high), Some(wide @ MIN_FP8_BLOCK_COLS..)]) => Ok(Some(Fp8Scales {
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
