//! The first Qwen, in its original layout.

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

pub fn program(config: &Config, _: HasTensor) -> Result<Program> {
    config.only("use_cache_quantization", &[false.into()])?;
    let heads = config.size("num_attention_heads")?;
    let shape = attention::checked_shape(config, heads, heads, config.size("kv_channels")?)?;
    let turned_width = f64::from(shape.head_width) * config.get("rotary_pct")?.unwrap_or(1.0);
    let theta = config.get("rotary_emb_base")?.unwrap_or(10_000.0);
    let rope = rope::plain(config, theta, turned_width as u32, shape.head_width)?;
    // Dynamic NTK and log-n scaling act only beyond this length, so the context ends here.
    let context = config.size("seq_length")?;
    let norm = Norm::read(config, "layer_norm_epsilon", 1e-6)?;
    // The config counts the gate and the up projection together.
    let inner_width = config.size("intermediate_size")?.div_ceil(2);
    let biased = !config.flag("no_bias", true)?;

    let mut b = blocks::begin("transformer.wte", config.size("vocab_size")?, config.size("hidden_size")?);
    for index in 0..blocks::layer_count(config, "num_hidden_layers")? {
        let layer = format!("transformer.h.{index}");
        let linear = |name, biased| Linear::new(format!("{layer}.{name}"), biased);
        let normed = norm.residual(&mut b, &format!("{layer}.ln_1"));
        let mixed = Attention::fused(shape, Pairing::Halves, linear("attn.c_attn", true))
            .apply(&mut b, normed, &rope);
        linear("attn.c_proj", biased).onto(&mut b, mixed, RESIDUAL, Combine::Add);
        b.end_stage(index);

        let normed = norm.residual(&mut b, &format!("{layer}.ln_2"));
        let inner = blocks::gated_mlp(
            &mut b,
            normed,
            &[linear("mlp.w2", biased), linear("mlp.w1", biased)],
            inner_width,
        );
        linear("mlp.c_proj", biased).onto(&mut b, inner, RESIDUAL, Combine::Add);
        b.end_stage(index);
    }
    Ok(blocks::finish(b, norm, "transformer.ln_f", Some("lm_head"), context))
}
