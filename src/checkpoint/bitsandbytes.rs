//! Recognizes bitsandbytes weights by their companion tensors, and checks that those agree.

use safetensors::Dtype;
use serde::Deserialize;

use super::{
    matrix::{Blocks, Encoding},
    reader::{FileReader, Span},
    tensor::{Tensor, expect_shape},
    tensors::Tensors,
};
use crate::error::Result;

const REMEDY: &str = "download the whole model again, or save it again with transformers and bitsandbytes";
const MAX_STATE_BYTES: u64 = 64 << 10;

/// The JSON in `W.quant_state.bitsandbytes__nf4`, the only record of the true shape.
#[derive(Deserialize)]
struct State {
    blocksize: u64,
    shape: Vec<u64>,
    nested_blocksize: Option<u64>,
    nested_offset: Option<f32>,
}

/// `None` for a weight that is not quantized.
pub fn encoding(
    tensors: &Tensors,
    weight: &Tensor,
    shape: &[u32],
    rows: u32,
    reader: &mut FileReader,
) -> Result<Option<Encoding>> {
    let companion = |suffix: &str| tensors.find(&format!("{}.{suffix}", weight.name));
    if let Some(state) =
        companion("quant_state.bitsandbytes__nf4").or(companion("quant_state.bitsandbytes__fp4"))
    {
        return four_bit(tensors, weight, state, shape, reader).map(Some);
    }
    let module = weight.name.strip_suffix(".weight").unwrap_or(&weight.name);
    if let (Dtype::I8, Some(scales)) = (weight.dtype, tensors.find(&format!("{module}.SCB"))) {
        expect_shape(weight, &weight.shape, shape)?;
        if let Some(layout) =
            tensors.find(&format!("{module}.weight_format")).filter(|_| !tensors.headers_only)
            && (layout.span.bytes > 8 || reader.read_all(&layout.span)?.iter().any(|&byte| byte != 0))
        {
            return Err(
                layout.fault(format_args!("is a layout for old NVIDIA cards, not row-major; {REMEDY}"))
            );
        }
        return Ok(Some(Encoding::Int8 { row_scales: sized(scales, Dtype::F32, rows.into())? }));
    }
    let is_one_column = weight.shape.get(1) == Some(&1) && shape[1] > 1;
    if matches!(weight.dtype, Dtype::U8 | Dtype::I8) || is_one_column || companion("absmax").is_some() {
        return Err(weight.fault(format_args!("is packed but has no quantization state beside it; {REMEDY}")));
    }
    Ok(None)
}

fn four_bit(
    tensors: &Tensors,
    weight: &Tensor,
    state_tensor: &Tensor,
    shape: &[u32],
    reader: &mut FileReader,
) -> Result<Encoding> {
    let companion = |suffix: &str| tensors.get(&format!("{}.{suffix}", weight.name));
    let weights = shape.iter().map(|&size| u64::from(size)).product::<u64>();
    let scales = companion("absmax")?;
    let state = if tensors.headers_only {
        // Sizes are all that a plan needs, and they follow from the number of scales.
        let blocks = scales.shape.first().copied().unwrap_or(1).max(1);
        State {
            blocksize: weights.div_ceil(blocks).next_power_of_two().max(32),
            shape: shape.iter().map(|&size| size.into()).collect(),
            nested_blocksize: (scales.dtype == Dtype::U8).then_some(256),
            nested_offset: Some(0.0),
        }
    } else {
        let json =
            reader.read_all(&state_tensor.span.slice(0..state_tensor.span.bytes.min(MAX_STATE_BYTES)))?;
        serde_json::from_slice(&json)
            .map_err(|cause| state_tensor.fault(format_args!("is damaged ({cause}); {REMEDY}")))?
    };
    expect_shape(weight, &state.shape, shape)?;
    // Another storage type relabels the same bytes.
    if weight.span.bytes < weights.div_ceil(2) || weight.span.bytes >= weights.div_ceil(2) + 8 {
        return Err(weight
            .fault(format_args!("has {} bytes for {weights} 4-bit weights; {REMEDY}", weight.span.bytes)));
    }
    let block_size = |size: u64| match size {
        32..=4096 if size.is_power_of_two() => Ok(size),
        _ => Err(state_tensor
            .fault(format_args!("has block size {size}, no power of two from 32 to 4096; {REMEDY}"))),
    };
    let block_count = weights.div_ceil(block_size(state.blocksize)?);
    let nested = match (state.nested_blocksize, state.nested_offset) {
        (None, _) => None,
        (Some(_), None) => return Err(state_tensor.fault(format_args!("lacks nested_offset; {REMEDY}"))),
        (Some(size), Some(offset)) => {
            let blocks = Blocks {
                table: sized(companion("nested_quant_map")?, Dtype::F32, 256)?,
                scales: sized(
                    companion("nested_absmax")?,
                    Dtype::F32,
                    block_count.div_ceil(block_size(size)?),
                )?,
                block_size: size as u32,
            };
            Some((blocks, offset))
        }
    };
    let blocks = Blocks {
        table: sized(companion("quant_map")?, Dtype::F32, 16)?,
        scales: sized(scales, if nested.is_some() { Dtype::U8 } else { Dtype::F32 }, block_count)?,
        block_size: state.blocksize as u32,
    };
    Ok(Encoding::FourBit { blocks, nested })
}

fn sized(tensor: &Tensor, dtype: Dtype, length: u64) -> Result<Span> {
    if tensor.dtype == dtype && tensor.shape == [length] {
        return Ok(tensor.span.clone());
    }
    Err(tensor.fault(format_args!(
        "is {} {:?} where {dtype} [{length}] belongs; {REMEDY}",
        tensor.dtype, tensor.shape
    )))
}
