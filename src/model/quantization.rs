//! Refuses a quantization that Sluice cannot read, by its config.

use serde_json::{Map, Value, json};

use crate::{
    checkpoint::{Config, MIN_FP8_BLOCK_COLS},
    error::{Error, Result},
};

pub fn check(config: &Config) -> Result<()> {
    let own = config.section("quantization_config")?;
    let Some(quantization) = own.or(config.text()?.section("quantization_config")?) else { return Ok(()) };
    // Early bitsandbytes configs name no method; MLX's give only `bits`.
    let unnamed = if quantization.fields.contains_key("bits") { "mlx" } else { "bitsandbytes" };
    match quantization.get::<String>("quant_method")?.as_deref().unwrap_or(unnamed) {
        "bitsandbytes" => Ok(()),
        "mxfp4" if config.require::<String>("model_type")? == "gpt_oss" => Ok(()),
        "fp8" => {
            quantization.only("fmt", &["e4m3".into()])?;
            check_fp8_blocks(&quantization, "weight_block_size")
        }
        "compressed-tensors" => compressed_tensors(&quantization),
        method => Err(Error::Unsupported(format!(
            "this model's quantization, `{method}`, is not implemented; use a GGUF or bitsandbytes copy of it (often \
             named ...-GGUF or ...-bnb-4bit), or the 16-bit original with --compression 4bit"
        ))),
    }
}

fn check_fp8_blocks(config: &Config, field: &str) -> Result<()> {
    match config.get::<[u32; 2]>(field)? {
        Some(block) if !block.iter().all(|side| side.is_power_of_two()) || block[1] < MIN_FP8_BLOCK_COLS => {
            Err(config.unsupported(format!(
                "FP8 blocks are {block:?}, but Sluice implements powers of two, at least {MIN_FP8_BLOCK_COLS} wide"
            )))
        }
        _ => Ok(()),
    }
}

/// Schemes for activations and the cache are passed over, since Sluice keeps both more exactly.
fn compressed_tensors(quantization: &Config) -> Result<()> {
    quantization.only("transform_config", &[json!({}), json!({"config_groups": {}})])?;
    if let Some(sparsity) = quantization.section("sparsity_config")? {
        sparsity.only("format", &["dense".into()])?;
    }
    let groups = quantization.section("config_groups")?.unwrap_or(quantization.with_fields(Map::new()));
    for name in groups.fields.keys() {
        let Some(group) = groups.section(name)? else { continue };
        let Some(weights) = group.section("weights")? else { continue };
        let format: String = group.get("format")?.map_or_else(|| quantization.require("format"), Ok)?;
        let kind = weights.get::<String>("type")?.unwrap_or("int".into());
        let bits: u32 = weights.get("num_bits")?.unwrap_or(8);
        match (&*kind, bits, &*format) {
            ("int", 4, "pack-quantized") => {
                weights.only("strategy", &["group", "channel"].map(Value::from))?;
                weights.only("actorder", &["weight".into(), "static".into(), false.into()])?;
            }
            ("float", 8, "float-quantized" | "naive-quantized") => {
                weights.only("strategy", &["tensor", "channel", "block", "group"].map(Value::from))?;
                weights.only("symmetric", &[true.into()])?;
                check_fp8_blocks(&weights, "block_structure")?;
            }
            _ => {
                return Err(quantization.unsupported(format!(
                    "its weights are {kind}{bits} as `{format}`, but of compressed-tensors Sluice implements only FP8 \
                     and packed int4"
                )));
            }
        }
    }
    Ok(())
}
