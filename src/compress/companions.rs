//! The tensors and the config with which bitsandbytes stores a quantized matrix.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{
    compression::Compression,
    quantize::{BLOCK, NESTED_BLOCK, NESTED_TABLE, NF4_TABLE, NestedScales},
    shard::{Entry, ShardWriter},
};
use crate::{error::Result, quant::Float};

const STATE: &str = "quant_state.bitsandbytes__nf4";
const MAX_STATE_BYTES: u64 = 256;

pub fn module(weight: &str) -> &str {
    weight.strip_suffix(".weight").unwrap_or(weight)
}

/// Fused experts are quantized whole, as one matrix.
pub fn rows_and_cols(shape: &[u64]) -> [u64; 2] {
    let (rows, cols) = shape.split_at(shape.len() - 1);
    [rows.iter().product(), cols[0]]
}

pub fn entries(compression: Compression, name: &str, shape: &[u64]) -> Vec<Entry> {
    let [rows, cols] = rows_and_cols(shape);
    let companion = |suffix, dtype, length| Entry::new(format!("{name}.{suffix}"), dtype, &[length]);
    let blocks = (rows * cols).div_ceil(BLOCK as u64);
    match compression {
        Compression::FourBit => vec![
            Entry::new(name, Dtype::U8, &[(rows * cols).div_ceil(2), 1]),
            companion("absmax", Dtype::U8, blocks),
            companion("quant_map", Dtype::F32, NF4_TABLE.len() as u64),
            companion("nested_absmax", Dtype::F32, blocks.div_ceil(NESTED_BLOCK as u64)),
            companion("nested_quant_map", Dtype::F32, NESTED_TABLE.len() as u64),
            Entry { is_text: true, ..companion(STATE, Dtype::U8, MAX_STATE_BYTES) },
        ],
        Compression::EightBit => vec![
            Entry::new(name, Dtype::I8, shape),
            Entry::new(format!("{}.SCB", module(name)), Dtype::F32, &[rows]),
            Entry::new(format!("{}.weight_format", module(name)), Dtype::U8, &[]),
        ],
    }
}

pub fn write_nf4(
    out: &mut ShardWriter,
    name: &str,
    shape: &[u64],
    float: Float,
    nested: &NestedScales,
) -> Result<()> {
    out.write(&format!("{name}.absmax"), 0, &nested.codes)?;
    out.write_floats(&format!("{name}.quant_map"), &NF4_TABLE)?;
    out.write_floats(&format!("{name}.nested_absmax"), &nested.scales)?;
    out.write_floats(&format!("{name}.nested_quant_map"), &NESTED_TABLE)?;
    // Spaced as Python spaces it, so that even these bytes equal bitsandbytes'.
    let state = format!(
        "{{\"quant_type\": \"nf4\", \"blocksize\": {BLOCK}, \"dtype\": \"{}\", \"shape\": {shape:?}, \
         \"nested_blocksize\": {NESTED_BLOCK}, \"nested_dtype\": \"float32\", \"nested_offset\": {:?}}}",
        torch_name(float),
        f64::from(nested.offset)
    );
    out.write_text(&format!("{name}.{STATE}"), &state)
}

pub fn write_int8(out: &ShardWriter, name: &str, row_scales: &[f32]) -> Result<()> {
    out.write_floats(&format!("{}.SCB", module(name)), row_scales)?;
    // Format 0 is row-major.
    out.write(&format!("{}.weight_format", module(name)), 0, &[0])
}

/// transformers expects every linear layer to be quantized but those in `skipped_modules`.
pub fn quantization_config(compression: Compression, float: Float, skipped_modules: &[&str]) -> Value {
    let is_four = compression == Compression::FourBit;
    json!({
        "_load_in_4bit": is_four,
        "_load_in_8bit": !is_four,
        "bnb_4bit_compute_dtype": if is_four { torch_name(float) } else { "float32" },
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_quant_type": if is_four { "nf4" } else { "fp4" },
        "bnb_4bit_use_double_quant": is_four,
        "llm_int8_enable_fp32_cpu_offload": false,
        "llm_int8_has_fp16_weight": false,
        "llm_int8_skip_modules": skipped_modules,
        "llm_int8_threshold": 6.0,
        "load_in_4bit": is_four,
        "load_in_8bit": !is_four,
        "quant_method": "bitsandbytes",
    })
}

fn torch_name(float: Float) -> &'static str {
    match float {
        Float::F32 => "float32",
        Float::F16 => "float16",
        Float::Bf16 => "bfloat16",
    }
}
