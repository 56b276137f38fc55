//! GLM-4.5 to 4.7: Llama's attention, of which half a head turns, with DeepSeek-V3's experts.

use super::{
    attention::{self, Attention},
    blocks::{self, HasTensor, Linear, Norm},
    deepseek_v3, rope,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{Combine, Pairing, Program, RESIDUAL},
};

pub fn program(config: &Config, has: HasTensor) -> Result<Program> {
    blocks::expect_silu(config)?;
    let shape = attention::shape(&config.with_defaults(serde_json::json!({"num_key_value_heads": 8})), None)?;
    let (rope, context) = rope::read(config, shape.head_width, Some(0.5), 131_072)?;
    let norm = Norm::read(config, "rms_norm_eps", 1e-5)?;

    let mut b = blocks::begin("model.embed_tokens", config.size("vocab_size")?, config.size("hidden_size")?);
    for (index, experts) in deepseek_v3::experts(config)?.into_iter().enumerate() {
        let layer = format!("model.layers.{index}");
        let module = format!("{layer}.self_attn");
        let attention = Attention {
            head_norm: config.flag("use_qk_norm", false)?.then(|| (norm, module.clone())),
            ..Attention::separate(shape, Pairing::Halves, &module, config.flag("attention_bias", false)?)
        };
        let normed = norm.residual(&mut b, &format!("{layer}.input_layernorm"));
        let mixed = attention.apply(&mut b, normed, &rope);
        Linear::new(format!("{module}.o_proj"), false).onto(&mut b, mixed, RESIDUAL, Combine::Add);
        b.end_stage(index);

        match experts {
            Some(experts) => experts.stage(&mut b, &layer, norm, has),
            None => blocks::mlp_stage(&mut b, &layer, norm, config.size("intermediate_size")?, false),
        }
        b.end_stage(index);
    }
    Ok(blocks::finish(b, norm, "model.norm", blocks::head_module(config, has)?, context))
}
