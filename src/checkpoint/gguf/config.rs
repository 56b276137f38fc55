//! Turns a GGUF file's keys back into the configs that they were taken from.

use serde_json::{Map, Value, json};

use super::{
    families,
    header::{Header, Vocabulary},
    keys::Keys,
    names,
};
use crate::{checkpoint::config::Config, error::Result};

/// Each with the model type of its dense models, and of its mixtures.
const ARCHITECTURES: &[(&str, &str, &str)] = &[
    ("llama", "llama", "mixtral"),
    ("qwen", "qwen2", ""),
    ("qwen2", "qwen2", ""),
    ("qwen3", "qwen3", ""),
    ("qwen3moe", "", "qwen3_moe"),
    ("qwen35", "qwen3_5", ""),
    ("qwen35moe", "", "qwen3_5_moe"),
    ("qwen3next", "", "qwen3_next"),
    ("qwen4exp", "", "qwen4_exp_text"),
    ("chatglm", "glm", ""),
    ("glm4", "glm4", ""),
    ("glm4moe", "", "glm4_moe"),
    ("deepseek2", "", "deepseek_v3"),
    ("gemma3", "gemma3_text", ""),
    ("gemma4", "gemma4_text", "gemma4_text"),
    ("gpt-oss", "", "gpt_oss"),
    ("phi3", "phi3", ""),
];

/// A size's key after the architecture's name, and its field.
const SIZES: &[(&str, &str)] = &[
    ("context_length", "max_position_embeddings"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("full_attention_interval", "full_attention_interval"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];

const SAMPLING: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

/// A file names only one or two of its end tokens, so the others are known by their spelling.
const END_TOKENS: [&str; 11] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<|end|>",
    "<eos>",
    "<turn|>",
    "<|return|>",
    "<|call|>",
];

/// All that a model's small files would say.
pub struct Description {
    pub config: Config,
    pub generation: Config,
    pub vocabulary: Vocabulary,
    pub has_mtp_head: bool,
    pub has_layers: bool,
}

impl Description {
    pub(super) fn of(header: Header) -> Result<Self> {
        let config = transformers_config(&header)?;
        let tensors = names::translate(&config, &header.tensors)?;
        Ok(Self {
            has_mtp_head: tensors.iter().any(|tensor| tensor.name.starts_with("mtp.")),
            has_layers: tensors.iter().any(|tensor| tensor.name.starts_with("model.layers.")),
            generation: generation_config(&header.vocabulary)?,
            vocabulary: header.vocabulary,
            config,
        })
    }
}

fn generation_config(vocabulary: &Vocabulary) -> Result<Config> {
    let metadata = &vocabulary.metadata;
    let mut fields = Map::new();
    for (key, field) in SAMPLING {
        fields.extend(
            metadata.get::<Value>(&format!("general.sampling.{key}"))?.map(|value| (field.into(), value)),
        );
    }
    let samples = ["temperature", "top_k", "top_p"].iter().any(|&field| fields.contains_key(field));
    fields.insert("do_sample".into(), samples.into());
    let mut ends = Vec::from_iter(END_TOKENS.iter().filter_map(|token| vocabulary.id_of(token)));
    for name in ["eos", "eot", "eom"] {
        ends.extend(metadata.get::<u32>(&format!("tokenizer.ggml.{name}_token_id"))?);
    }
    // In Harmony it ends only a part of the answer.
    if vocabulary.id_of("<|return|>").is_some() {
        ends.retain(|&token| Some(token) != vocabulary.id_of("<|end|>"));
    }
    fields.insert("eos_token_id".into(), ends.into());
    let pooling = format!("{}.pooling_type", metadata.require::<String>("general.architecture")?);
    fields.insert("pooling_type".into(), metadata.get::<u32>(&pooling)?.into());
    fields.insert("add_eos_token".into(), metadata.flag("tokenizer.ggml.add_eos_token", false)?.into());
    Ok(metadata.with_fields(fields))
}

impl Keys<'_> {
    fn model_type(&self) -> Result<&'static str> {
        let name = &self.architecture;
        if name == "clip" {
            return Err(self
                .metadata
                .unsupported("this is a vision tower (mmproj), which goes beside a model".into()));
        }
        let Some(&(_, dense, mixture)) = ARCHITECTURES.iter().find(|known| known.0 == name) else {
            let known = Vec::from_iter(ARCHITECTURES.iter().map(|known| known.0)).join(", ");
            return Err(self
                .metadata
                .unsupported(format!("the architecture `{name}` is not one of {known}")));
        };
        match if self.size("expert_count")?.is_some() { mixture } else { dense } {
            "" => Err(self.metadata.wrong(format!("`{}` does not suit it", self.name("expert_count")))),
            "llama" if self.size("attention.sliding_window")?.is_some() => Ok("mistral"),
            model_type => Ok(model_type),
        }
    }

    /// Refuses what would change the maths unseen.
    fn check(&self) -> Result<()> {
        let metadata = self.metadata;
        metadata.only(&self.name("attention.causal"), &[true.into()])?;
        metadata.only(&self.name("pooling_type"), &[0, 1, 3].map(Into::into))?;
        let has_sigmoids = ["deepseek2", "glm4moe"].contains(&self.architecture.as_str());
        metadata.only(&self.name("expert_gating_func"), &[if has_sigmoids { 2 } else { 1 }.into()])?;
        metadata.only(&self.name("rope.scaling.type"), &["none", "linear", "yarn"].map(Into::into))?;
        metadata.only(&self.name("rope.scaling.yarn_ext_factor"), &[1.0.into()])?;
        // `yarn_attn_factor` is passed over, as in llama.cpp: the converter fills it from two unlike fields.
        if self.architecture != "phi3" {
            metadata.only(&self.name("rope.scaling.attn_factor"), &[1.0.into()])?;
        }
        metadata.only(&self.name("attention.temperature_scale"), &[])?;
        metadata.only(&self.name("attn_logit_softcapping"), &[])?;
        metadata.only(&self.name("attention.rope_pattern"), &[])?;
        metadata.only("prism.hadamard.version", &[])
    }

    fn rope(&self, head_width: u32) -> Result<Value> {
        let factor: Option<f64> = self.get("rope.scaling.factor")?.or(self.get("rope.scale_linear")?);
        let kind = self.get::<String>("rope.scaling.type")?.unwrap_or("linear".into());
        let is_scaled = kind != "none" && factor.is_some_and(|factor| factor != 0.0);
        let turned_width = self.size("rope.dimension_count")?;
        let sections: Option<Vec<u32>> = self.get("rope.dimension_sections")?;
        match &sections {
            Some(sections) if sections.len() == 3 => return Err(names::ollama_dialect(self.metadata)),
            Some(_) if !["qwen35", "qwen35moe", "qwen4exp"].contains(&self.architecture.as_str()) => {
                return Err(self.metadata.unsupported("its rotation has sections for pictures".into()));
            }
            _ => {}
        }
        Ok(json!({
            "rope_type": if is_scaled { &kind } else { "default" },
            "factor": factor,
            "rope_theta": self.get::<f64>("rope.freq_base")?,
            // The half keeps the product from rounding down.
            "partial_rotary_factor": turned_width.map(|width| ((f64::from(width) + 0.5) / f64::from(head_width)).min(1.0)),
            "original_max_position_embeddings": self.size("rope.scaling.original_context_length")?,

            "beta_fast": self.get::<f64>("rope.scaling.yarn_beta_fast")?,
            "beta_slow": self.get::<f64>("rope.scaling.yarn_beta_slow")?,
            "truncate": self.get::<bool>("rope.scaling.yarn_truncate")?,
            "mrope_section": sections.as_ref().map(|sections| &sections[..sections.len().min(3)]),
        }))
    }
}

pub(super) fn transformers_config(header: &Header) -> Result<Config> {
    let metadata = header.metadata();
    if metadata.get::<String>("general.type")?.is_some_and(|kind| kind == "adapter" || kind == "imatrix") {
        return Err(
            metadata.unsupported("this is an adapter or an importance matrix, not a whole model".into())
        );
    }
    let keys = Keys { metadata, architecture: metadata.require("general.architecture")? };
    let model_type = keys.model_type()?;
    keys.check()?;
    if header.tensors.is_empty() {
        return Err(
            metadata.unsupported("this file has no weights, so it serves only `sluice tokenize`".into())
        );
    }
    let has = |ending: &str| header.tensors.iter().any(|tensor| tensor.name.ends_with(ending));
    let hidden = metadata.size(&keys.name("embedding_length"))?;
    let heads = keys
        .size("attention.head_count")?
        .map_or_else(|| metadata.size(&keys.name("attention.head_count")), Ok)?;
    let head_width = keys.size("attention.key_length")?.unwrap_or(hidden / heads);
    let blocks = metadata.size(&keys.name("block_count"))?;
    let layers = blocks.saturating_sub(keys.size("nextn_predict_layers")?.unwrap_or(0));
    let embedding = header.tensors.iter().find(|tensor| tensor.name == "token_embd.weight");
    let recurrent: Option<Vec<bool>> = keys.get("attention.recurrent_layers")?;
    let layer_type = |&is_recurrent: &bool| if is_recurrent { "linear_attention" } else { "full_attention" };
    let value_heads = keys.size("ssm.time_step_rank")?;
    let rms_epsilon = keys.name("attention.layer_norm_rms_epsilon");
    // Some versions of the converter write the first Qwen's under the other key.
    let other_epsilon = keys.get("attention.layer_norm_epsilon")?.filter(|_| keys.architecture == "qwen");
    let epsilon: f64 = other_epsilon.map_or_else(|| metadata.require(&rms_epsilon), Ok)?;
    let mut fields = json!({
        "model_type": model_type,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "head_dim": head_width,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": blocks - layers,
        "vocab_size": embedding.map_or(header.vocabulary.tokens.len() as u64, |embedding| embedding.shape[0]),
        "rms_norm_eps": epsilon,
        "rope_parameters": keys.rope(head_width)?,
        "sliding_window": keys.size("attention.sliding_window")?,
        "tie_word_embeddings": true,
        "attention_bias": has("attn_q.bias") || has("attn_qkv.bias"),
        "mlp_bias": has("ffn_up.bias"),
        "norm_topk_prob": keys.get("expert_weights_norm")?.unwrap_or(true),
        "layer_types": recurrent.map(|list| Vec::from_iter(list.iter().take(layers as usize).map(layer_type))),
        "linear_value_head_dim": keys.size("ssm.inner_size")?.zip(value_heads).map(|(width, heads)| width / heads),
    });
    for (key, field) in SIZES {
        // The first Qwen counts the gate and the up projection together.
        let is_doubled = keys.architecture == "qwen" && *key == "feed_forward_length";
        fields[field] = keys.size(key)?.map(|size| if is_doubled { size / 2 } else { size }).into();
    }
    let mut config = metadata.with_json(fields.clone());
    config.fields.extend(metadata.with_json(families::own_fields(&keys, &header.tensors, &fields)?).fields);
    Ok(config)
}
