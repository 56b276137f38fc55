//! The fields of a config that only one family has.

use serde_json::{Map, Value, json};

use super::keys::Keys;
use crate::{checkpoint::tensor::Tensor, error::Result};

/// More than any model has.
const MAX_LAYERS: u64 = 4096;

/// They take the place of the `common` ones of the same names.
pub(super) fn own_fields(keys: &Keys, tensors: &[Tensor], common: &Value) -> Result<Value> {
    let find = |ending: &str| tensors.iter().find(|tensor| tensor.name.ends_with(ending));
    let layers = common["num_hidden_layers"].as_u64().unwrap_or(0).min(MAX_LAYERS) as usize;
    let mut rope = common["rope_parameters"].clone();
    Ok(match keys.architecture.as_str() {
        "phi3" => {
            if find("rope_factors_long.weight").is_some() {
                rope["rope_type"] = "longrope".into();
                rope["attention_factor"] = keys.get::<f64>("rope.scaling.attn_factor")?.into();
            }
            json!({"original_max_position_embeddings": rope["original_max_position_embeddings"], "rope_parameters": rope})
        }
        "gpt-oss" => {
            rope["truncate"] = rope["truncate"].as_bool().unwrap_or(false).into();
            json!({"rope_parameters": rope, "intermediate_size": common["moe_intermediate_size"]})
        }
        "gemma3" => {
            // No key holds it, so llama.cpp too knows the 27B by its depth.
            let [hidden, heads] =
                ["hidden_size", "num_attention_heads"].map(|field| common[field].as_u64().unwrap_or(1));
            let scalar = if layers == 62 { (hidden / heads).into() } else { common["head_dim"].clone() };
            let mut fields = gemma(keys, layers, rope)?;
            fields["query_pre_attn_scalar"] = scalar;
            fields
        }
        "gemma4" => {
            let mut fields = gemma(keys, layers, rope)?;
            let own_sizes = |layer: usize| {
                let is_local = fields["layer_types"][layer] == "sliding_attention";
                let sizes = json!({
                    "head_dim": keys.of_layer(if is_local { "attention.key_length_swa" } else { "attention.key_length" }, layer),
                    "num_key_value_heads": keys.of_layer("attention.head_count_kv", layer),
                    "intermediate_size": keys.of_layer("feed_forward_length", layer),
                });
                (layer.to_string(), sizes)
            };
            fields["per_layer_config"] = Map::from_iter((0..layers).map(own_sizes)).into();
            let count = |ending| tensors.iter().filter(|tensor| tensor.name.ends_with(ending)).count();
            fields["attention_k_eq_v"] = (count("attn_v.weight") < count("attn_k.weight")).into();
            fields["num_kv_shared_layers"] = keys.size("attention.shared_kv_layers")?.into();
            fields["hidden_size_per_layer_input"] = keys.size("embedding_length_per_layer_input")?.into();
            fields["vocab_size_per_layer_input"] =
                find("per_layer_token_embd.weight").map(|table| table.shape[0]).into();
            fields["enable_moe_block"] = common["num_experts"].is_number().into();
            fields
        }
        "glm4moe" => {
            let mut fields = sigmoid_experts(keys, tensors)?;
            fields["use_qk_norm"] = find("attn_q_norm.weight").is_some().into();
            fields
        }
        "deepseek2" => {
            let turned = keys.size("rope.dimension_count")?.unwrap_or(64);
            // Files that hold `kv_b_proj` whole give the heads' own widths under the usual keys.
            let width = |side: &str| -> Result<_> {
                Ok(keys
                    .size(&format!("attention.{side}_length_mla"))?
                    .or(keys.size(&format!("attention.{side}_length"))?))
            };
            let growth = keys.get::<f64>("rope.scaling.yarn_log_multiplier")?.map(|tenth| 10.0 * tenth);
            rope["mscale"] = growth.into();
            rope["mscale_all_dim"] = growth.into();
            rope["partial_rotary_factor"] = Value::Null;
            let mut fields = sigmoid_experts(keys, tensors)?;
            fields["rope_parameters"] = rope;
            fields["q_lora_rank"] = keys.size("attention.q_lora_rank")?.into();
            fields["kv_lora_rank"] = keys.size("attention.kv_lora_rank")?.into();
            fields["qk_rope_head_dim"] = turned.into();
            fields["qk_nope_head_dim"] = width("key")?.map(|width| width.saturating_sub(turned)).into();
            fields["v_head_dim"] = width("value")?.into();
            fields["attention_bias"] = find("attn_kv_a_mqa.bias").is_some().into();
            fields
        }
        "qwen4exp" => qwen4_exp(keys, find("per_layer_token_embd.weight"), layers)?,
        _ => json!({}),
    })
}

fn gemma(keys: &Keys, layers: usize, mut global: Value) -> Result<Value> {
    let has_window = keys.size("attention.sliding_window")?.is_some();
    let kind = |layer: usize| {
        let slides = match keys.of_layer("attention.sliding_window_pattern", layer) {
            Value::Bool(slides) => slides,
            period => !(layer as u64 + 1).is_multiple_of(period.as_u64().unwrap_or(6)),
        };
        if slides && has_window { "sliding_attention" } else { "full_attention" }
    };
    global["partial_rotary_factor"] = Value::Null;
    Ok(json!({
        "layer_types": Vec::from_iter((0..layers).map(kind)),
        "rope_parameters": {"full_attention": global},
        "rope_local_base_freq": keys.get::<f64>("rope.freq_base_swa")?,
        "final_logit_softcapping": keys.get::<f64>("final_logit_softcapping")?.filter(|&cap| cap != 0.0),
    }))
}

fn sigmoid_experts(keys: &Keys, tensors: &[Tensor]) -> Result<Value> {
    if !tensors.iter().any(|tensor| tensor.name.ends_with("exp_probs_b.bias")) {
        return Err(keys
            .metadata
            .unsupported("its experts are chosen as DeepSeek-V2's are, which is not implemented".into()));
    }
    // Early files of DeepSeek-V3 do not name its groups.
    let [groups, chosen_groups] = if keys.size("expert_count")? == Some(256) { [8, 4] } else { [1, 1] };
    Ok(json!({
        "first_k_dense_replace": keys.size("leading_dense_block_count")?.unwrap_or(0),
        "n_shared_experts": keys.size("expert_shared_count")?.unwrap_or(0),
        "n_group": keys.size("expert_group_count")?.unwrap_or(groups),
        "topk_group": keys.size("expert_group_used_count")?.unwrap_or(chosen_groups),
        "routed_scaling_factor": keys.get::<f64>("expert_weights_scale")?.unwrap_or(1.0),
        "norm_topk_prob": keys.get("expert_weights_norm")?.unwrap_or(false),
    }))
}

fn qwen4_exp(keys: &Keys, table: Option<&Tensor>, layers: usize) -> Result<Value> {
    let value = |key| keys.get::<Value>(key);
    let mut ratios: Vec<u32> = keys.get("attention.compress_ratios")?.unwrap_or_default();
    ratios.truncate(layers);
    let kinds = Vec::from_iter(
        ratios.iter().map(|&ratio| if ratio > 0 { "full_attention" } else { "linear_attention" }),
    );
    let table_layers: Vec<u32> = keys.get("ple.layers")?.unwrap_or_default();
    let heads = keys.get::<Vec<u64>>("ple.head_vocab_sizes")?.map_or(0, |sizes| sizes.len() as u64);
    Ok(json!({
        "output_gate_type": "sigmoid",
        "layer_types": kinds,
        "hc_count": value("hyper_connection.count")?,
        "hc_lowrank": value("hyper_connection.low_rank")?,
        "indexer_n_heads": value("attention.indexer.head_count")?,
        "indexer_head_dim": value("attention.indexer.key_length")?,
        "indexer_budget": value("attention.indexer.top_k")?,
        "indexer_compress_ratio": ratios.iter().max(),
        "ple_layer_ids": Vec::from_iter(table_layers.iter().map(|&layer| u64::from(layer) + 1)),
        "ple_embed_dim": table.and_then(|table| table.shape.get(1)?.checked_mul(heads)),
        "ple_conv_kernel_size": value("ple.conv_kernel")?,
        "ngram_size": value("ple.ngram_size")?,
        "ngram_rows": table.map(|table| table.shape[0]),
        "heads_per_ngram": value("ple.heads_per_ngram")?,
        "layer_multipliers": value("ple.layer_multipliers")?,
        "ngram_heads_offsets": value("ple.head_offsets")?,
        "ngram_heads_vocab_sizes": value("ple.head_vocab_sizes")?,
        "eos_token_id": value("ple.eos_token_id")?,
    }))
}
