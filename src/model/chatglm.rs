//! ChatGLM2, ChatGLM3 and GLM-4 in their original layout.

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
    // The first ChatGLM has the same model type, but two-dimensional positions and LayerNorm.
    config.only("position_encoding_2d", &[])?;
    config.only("rmsnorm", &[true.into()])?;
    config.only("post_layer_norm", &[true.into()])?;
    config.only("apply_residual_connection_post_layernorm", &[false.into()])?;
    config.only("pre_seq_len", &[])?;
    config.only("quantization_bit", &[0.into()])?;
    if !config.flag("multi_query_attention", false)? {
        return Err(config
            .unsupported("`multi_query_attention` is off, which interleaves the fused projection".into()));
    }
    let heads = config.size("num_attention_heads")?;
    let kv_heads = config.size("multi_query_group_num")?;
    let shape = attention::checked_shape(config, heads, kv_heads, config.size("kv_channels")?)?;

    // ChatGLM2-32k divides positions by the ratio; later models multiply the base by it. Only the
    // name tells them apart.
    let ratio: f64 = config.get("rope_ratio")?.unwrap_or(1.0);
    let is_second =
        config.get::<String>("_name_or_path")?.is_some_and(|name| name.to_lowercase().contains("chatglm2"));
    let (theta, slowing) = if is_second { (10_000.0, ratio as f32) } else { (10_000.0 * ratio, 1.0) };
    let mut rope = rope::plain(config, theta, shape.head_width / 2, shape.head_width)?;
    rope.frequencies.iter_mut().for_each(|frequency| *frequency /= slowing);

    let norm = Norm::read(config, "layernorm_epsilon", 1e-5)?;
    let inner_width = config.size("ffn_hidden_size")?;
    let biased = config.flag("add_bias_linear", false)?;
    let input_bias = biased || config.flag("add_qkv_bias", false)?;

    let embedding = "transformer.embedding.word_embeddings";
    let mut b = blocks::begin(embedding, config.size("padded_vocab_size")?, config.size("hidden_size")?);
    for index in 0..blocks::layer_count(config, "num_layers")? {
        let layer = format!("transformer.encoder.layers.{index}");
        let linear = |name, biased| Linear::new(format!("{layer}.{name}"), biased);
        let normed = norm.residual(&mut b, &format!("{layer}.input_layernorm"));
        let stacked = linear("self_attention.query_key_value", input_bias);
        let mixed = Attention::fused(shape, Pairing::Adjacent, stacked).apply(&mut b, normed, &rope);
        linear("self_attention.dense", biased).onto(&mut b, mixed, RESIDUAL, Combine::Add);
        b.end_stage(index);

        let normed = norm.residual(&mut b, &format!("{layer}.post_attention_layernorm"));
        let gate_and_up = linear("mlp.dense_h_to_4h", biased).split([inner_width; 2]);
        let inner = blocks::gated_mlp(&mut b, normed, &gate_and_up, inner_width);
        linear("mlp.dense_4h_to_h", biased).onto(&mut b, inner, RESIDUAL, Combine::Add);
        b.end_stage(index);
    }
    let context = config.size("seq_length")?;
    Ok(blocks::finish(
        b,
        norm,
        "transformer.encoder.final_layernorm",
        Some("transformer.output_layer"),
        context,
    ))
}
