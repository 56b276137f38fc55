//! GLM-4 as transformers stores it (`glm`), and GLM-4-0414 (`glm4`), which also normalizes what
//! each block adds to the residual stream.

use super::{
    attention::{self, Attention},
    blocks::{self, HasTensor, Linear, Norm},
    rope,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{Builder, Combine, Pairing, Program, RESIDUAL},
};

pub fn glm(config: &Config, has: HasTensor) -> Result<Program> {
    program(config, has, false)
}

pub fn glm4(config: &Config, has: HasTensor) -> Result<Program> {
    program(config, has, true)
}

fn program(config: &Config, has: HasTensor, normalizes_outputs: bool) -> Result<Program> {
    blocks::expect_silu(config)?;
    let shape = attention::shape(config, Some(128))?;
    let (rope, context) = rope::read(config, shape.head_width, Some(0.5), 131_072)?;
    let norm = Norm::read(config, "rms_norm_eps", 1.5625e-7)?;
    let hidden = config.size("hidden_size")?;
    let inner_width = config.size("intermediate_size")?;
    let biased = config.flag("attention_bias", true)?;

    let mut b = blocks::begin("model.embed_tokens", config.size("vocab_size")?, hidden);
    for index in 0..blocks::layer_count(config, "num_hidden_layers")? {
        let layer = format!("model.layers.{index}");
        let add = |b: &mut Builder, input, projection: &str, output_norm: &str| {
            let projection = Linear::new(format!("{layer}.{projection}"), false);
            if normalizes_outputs {
                let output = projection.apply(b, input, "block output", hidden);
                norm.onto(b, &format!("{layer}.{output_norm}"), hidden, output, RESIDUAL, Combine::Add);
            } else {
                projection.onto(b, input, RESIDUAL, Combine::Add);
            }
            b.end_stage(index);
        };
        let normed = norm.residual(&mut b, &format!("{layer}.input_layernorm"));
        let mixed = Attention::separate(shape, Pairing::Adjacent, &format!("{layer}.self_attn"), biased)
            .apply(&mut b, normed, &rope);
        add(&mut b, mixed, "self_attn.o_proj", "post_self_attn_layernorm");

        let normed = norm.residual(&mut b, &format!("{layer}.post_attention_layernorm"));
        let gate_and_up = Linear::new(format!("{layer}.mlp.gate_up_proj"), false).split([inner_width; 2]);
        let inner = blocks::gated_mlp(&mut b, normed, &gate_and_up, inner_width);
        add(&mut b, inner, "mlp.down_proj", "post_mlp_layernorm");
    }
    Ok(blocks::finish(b, norm, "model.norm", blocks::head_module(config, has)?, context))
}
