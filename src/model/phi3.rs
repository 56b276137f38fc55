//! Phi-3 and Phi-4: Llama with fused projections, and LongRoPE.

use serde_json::json;

use super::{
    attention::{self, Attention},
    blocks::{self, HasTensor, Linear, Norm},
    rope,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{Combine, Pairing, Program, RESIDUAL},
};

pub fn program(config: &Config, has: HasTensor) -> Result<Program> {
    let mut config = config.with_defaults(json!({"original_max_position_embeddings": 4096}));
    // Early configs call LongRoPE by other names, and the length beside the section is the one that counts.
    let original = config.fields["original_max_position_embeddings"].clone();
    for section in ["rope_scaling", "rope_parameters"] {
        let Some(section) = config.fields.get_mut(section).filter(|section| section.is_object()) else {
            continue;
        };
        if ["rope_type", "type"].iter().any(|&field| section[field] == "su" || section[field] == "yarn") {
            section["rope_type"] = "longrope".into();
        }
        section["original_max_position_embeddings"] = original.clone();
    }
    let config = &config;
    blocks::expect_silu(config)?;
    let mut shape = attention::shape(config, None)?;
    let (rope, context) = rope::read(config, shape.head_width, Some(1.0), 4096)?;
    shape.window = config.optional_size("sliding_window")?.filter(|&window| window < context);
    let norm = Norm::read(config, "rms_norm_eps", 1e-5)?;
    let inner_width = config.size("intermediate_size")?;

    let mut b = blocks::begin("model.embed_tokens", config.size("vocab_size")?, config.size("hidden_size")?);
    for index in 0..blocks::layer_count(config, "num_hidden_layers")? {
        let layer = format!("model.layers.{index}");
        let linear = |name| Linear::new(format!("{layer}.{name}_proj"), false);
        let normed = norm.residual(&mut b, &format!("{layer}.input_layernorm"));
        let mixed =
            Attention::fused(shape, Pairing::Halves, linear("self_attn.qkv")).apply(&mut b, normed, &rope);
        linear("self_attn.o").onto(&mut b, mixed, RESIDUAL, Combine::Add);
        b.end_stage(index);

        let normed = norm.residual(&mut b, &format!("{layer}.post_attention_layernorm"));
        let inner =
            blocks::gated_mlp(&mut b, normed, &linear("mlp.gate_up").split([inner_width; 2]), inner_width);
        linear("mlp.down").onto(&mut b, inner, RESIDUAL, Combine::Add);
        b.end_stage(index);
    }
    Ok(blocks::finish(b, norm, "model.norm", blocks::head_module(config, has)?, context))
}
