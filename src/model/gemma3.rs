//! Gemma 3: local and global layers, whose blocks are normalized before and after.

use serde_json::{Value, json};

use super::{
    attention::{self, Attention},
    blocks::{self, HasTensor, Linear, Mlp, Norm},
    rope,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{
        ActivationId, AttentionShape, Builder, Combine, Function, Mapping, Pairing, Program, RESIDUAL, Rope,
    },
};

/// Published configs leave out what equals these.
pub(super) fn text_config(whole: &Config, more_defaults: Value) -> Result<Config> {
    let config = whole.text()?.with_defaults(more_defaults).with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    }));
    config.only("hidden_activation", &["gelu_pytorch_tanh".into()])?;
    config.only("attn_logit_softcapping", &[])?;
    config.only("use_bidirectional_attention", &[false.into(), "vision".into()])?;
    Ok(config)
}

/// The rotation of the local layers or of the global ones, and the longest context.
pub(super) fn rotation(config: &Config, is_local: bool, head_width: u32) -> Result<(Rope, u32)> {
    let (kind, theta_field, theta) = match is_local {
        true => ("sliding_attention", "rope_local_base_freq", 1e4),
        false => ("full_attention", "rope_theta", 1e6),
    };
    let mut own = config.clone();
    let mut parameters = config.section("rope_parameters")?.map_or(Ok(None), |all| all.section(kind))?;
    if let Some(scaling) = config.section("rope_scaling")?.filter(|_| !is_local) {
        parameters.get_or_insert(scaling.clone()).fields.extend(scaling.fields);
    }
    own.fields.insert("rope_parameters".into(), parameters.map(|parameters| parameters.fields).into());
    own.fields.insert("rope_scaling".into(), Value::Null);
    own.fields.insert("rope_theta".into(), config.get(theta_field)?.unwrap_or(theta).into());
    let (rope, context) = rope::read(&own, head_width, None, 131_072)?;
    Ok((Rope { takes_divisors: !is_local, ..rope }, context))
}

pub(super) fn begin(root: &str, config: &Config) -> Result<Builder> {
    let hidden = config.size("hidden_size")?;
    let mut b = blocks::begin(&format!("{root}.embed_tokens"), config.size("vocab_size")?, hidden);
    b.scale_embedding((hidden as f32).sqrt());
    Ok(b)
}

pub(super) fn mlp(b: &mut Builder, layer: &str, norm: Norm, width: u32) -> ActivationId {
    let normed = norm.residual(b, &format!("{layer}.pre_feedforward_layernorm"));
    let output = b.activation("block output", b.hidden());
    Mlp { gate: Combine::GeluGate, ..Mlp::new(format!("{layer}.mlp"), width) }.onto(
        b,
        normed,
        output,
        Combine::Replace,
    );
    output
}

pub(super) fn finish(
    mut b: Builder,
    whole: &Config,
    root: &str,
    norm: Norm,
    context: u32,
    has: HasTensor,
) -> Result<Program> {
    let head = blocks::head_module(&whole.with_defaults(json!({"tie_word_embeddings": true})), has)?;
    let normed = norm.residual(&mut b, &format!("{root}.norm"));
    let logits = blocks::head(&mut b, normed, head);
    if let Some(cap) = whole.text()?.get::<f32>("final_logit_softcapping")? {
        b.map(logits, logits, Mapping::copy(b.width(logits)).through(1.0 / cap, Function::Tanh).scaled(cap));
    }
    Ok(b.finish(logits, context))
}

pub fn program(whole: &Config, has: HasTensor) -> Result<Program> {
    let mut whole = whole.clone();
    // transformers' multimodal class has no cap on its logits.
    if let Some(Value::Object(text)) = whole.fields.get_mut("text_config") {
        text.shift_remove("final_logit_softcapping");
    }
    let config = &text_config(
        &whole,
        json!({"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}),
    )?;
    let shape = attention::shape(config, None)?;
    let (local_rope, _) = rotation(config, true, shape.head_width)?;
    let (global_rope, context) = rotation(config, false, shape.head_width)?;
    let norm = Norm::read(config, "rms_norm_eps", 1e-6)?.plus_one(config);
    let biased = config.flag("attention_bias", false)?;
    let scale = (config.size_or("query_pre_attn_scalar", 256)? as f32).sqrt().recip();
    let root = blocks::text_root(&whole, has);

    let mut b = begin(root, config)?;
    let period = config.size_or("sliding_window_pattern", 6)?;
    for (index, window) in blocks::windows(config, period)?.into_iter().enumerate() {
        let layer = format!("{root}.layers.{index}");
        let module = format!("{layer}.self_attn");
        let attention = Attention {
            head_norm: Some((norm, module.clone())),
            scale,
            ..Attention::separate(AttentionShape { window, ..shape }, Pairing::Halves, &module, biased)
        };
        let normed = norm.residual(&mut b, &format!("{layer}.input_layernorm"));
        let mixed =
            attention.apply(&mut b, normed, if window.is_some() { &local_rope } else { &global_rope });
        let hidden = b.hidden();
        let output =
            Linear::new(format!("{module}.o_proj"), biased).apply(&mut b, mixed, "block output", hidden);
        norm.onto(
            &mut b,
            &format!("{layer}.post_attention_layernorm"),
            hidden,
            output,
            RESIDUAL,
            Combine::Add,
        );
        b.end_stage(index);

        let output = mlp(&mut b, &layer, norm, config.size("intermediate_size")?);
        norm.onto(
            &mut b,
            &format!("{layer}.post_feedforward_layernorm"),
            hidden,
            output,
            RESIDUAL,
            Combine::Add,
        );
        b.end_stage(index);
    }
    finish(b, &whole, root, norm, context, has)
}
