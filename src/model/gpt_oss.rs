//! gpt-oss: attention with sinks, in a window in every other layer, and experts with biases and a clamped gate.

use serde_json::json;

use super::{
    attention::{self, Attention},
    blocks::{self, HasTensor, Linear, Norm},
    experts::Experts,
    rope,
};
use crate::{
    checkpoint::Config,
    error::{Error, Result},
    program::{
        AttentionShape, Builder, Columns, Combine, Gating, Mapping, MatrixId, Op, Operand, Pairing, Program,
        RESIDUAL, Routed, Transform, Weight,
    },
};

pub fn program(config: &Config, has: HasTensor) -> Result<Program> {
    if has("model.layers.0.mlp.experts.gate_up_projs.0.weight") {
        return Err(Error::Unsupported("this copy of gpt-oss stores its experts in Unsloth's own layout, which is not implemented; use OpenAI's MXFP4 original, or a GGUF file".into()));
    }
    let mut config = config.with_defaults(json!({
        "num_key_value_heads": 8, "sliding_window": 128, "rope_theta": 150_000.0, "num_experts_per_tok": 4,
    }));
    if !config.has("rope_scaling") && !config.has("rope_parameters") {
        let yarn = json!({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096});
        config.fields.insert("rope_parameters".into(), yarn);
    }
    let config = &config;
    config.only("swiglu_limit", &[7.into(), 7.0.into()])?;
    config.only("swiglu_alpha", &[1.702.into()])?;
    let shape = attention::shape(config, Some(64))?;
    let (rope, context) = rope::read(config, shape.head_width, None, 131_072)?;
    let norm = Norm::read(config, "rms_norm_eps", 1e-5)?;
    let experts = Experts::read(config, "intermediate_size", Gating::softmax(true))?;
    let biased = config.flag("attention_bias", true)?;

    let mut b = blocks::begin("model.embed_tokens", config.size("vocab_size")?, config.size("hidden_size")?);
    for (index, window) in blocks::windows(config, 2)?.into_iter().enumerate() {
        let layer = format!("model.layers.{index}");
        let module = format!("{layer}.self_attn");
        let attention = Attention {
            sinks: Some(format!("{module}.sinks")),
            ..Attention::separate(AttentionShape { window, ..shape }, Pairing::Halves, &module, biased)
        };
        let normed = norm.residual(&mut b, &format!("{layer}.input_layernorm"));
        let mixed = attention.apply(&mut b, normed, &rope);
        Linear::new(format!("{module}.o_proj"), biased).onto(&mut b, mixed, RESIDUAL, Combine::Add);
        b.end_stage(index);

        let input = b.kept("routed", b.hidden());
        let hidden = b.hidden();
        norm.onto(
            &mut b,
            &format!("{layer}.post_attention_layernorm"),
            hidden,
            RESIDUAL,
            input,
            Combine::Replace,
        );
        let router = experts.router(&mut b, input, Linear::new(format!("{layer}.mlp.router"), true));
        let routed = Experts::routed(&mut b, router, [input, RESIDUAL]);
        route(&mut b, &format!("{layer}.mlp.experts"), &experts, routed, has);
        b.end_stage(index);
    }
    Ok(blocks::finish(b, norm, "model.norm", blocks::head_module(config, has)?, context))
}

/// As published, one matrix holds gate and up rows in turn.
fn route(b: &mut Builder, module: &str, experts: &Experts, routed: Routed, has: HasTensor) {
    let Experts { count, width, .. } = *experts;
    let hidden = b.hidden();
    let inner = b.activation("inner", width);
    let both = b.activation("gate and up", 2 * width);
    let mut linear = |name: &str, matrix, [input, output]: [_; 2], combine| {
        let bias = Weight::whole(format!("{module}.{name}_proj_bias"), &[count, b.width(output)]);
        let bias = Some(b.vector(bias, Transform::None));
        Op::Linear { input, output, matrix: MatrixId(matrix), bias, combine, groups: 1 }
    };
    if has(&format!("{module}.0.up_proj.weight")) {
        let ops = vec![
            linear("gate", 0, [routed.input, inner], Combine::Replace),
            linear("up", 1, [routed.input, inner], Combine::ClampedGate),
            linear("down", 2, [inner, routed.output], Combine::Replace),
        ];
        return b.route(
            Routed { ops, ..routed },
            (0..count).flat_map(|expert| experts.separate(module, expert, hidden)),
        );
    }
    let every_other = |first, combine| Op::Map {
        input: Operand::Rows(both),
        output: inner,
        mapping: Mapping::gather(1, width, Columns { first, group_stride: 0, stride: 2 }).combined(combine),
    };
    let ops = vec![
        linear("gate_up", 0, [routed.input, both], Combine::Replace),
        every_other(0, Combine::Replace),
        every_other(1, Combine::ClampedGate),
        linear("down", 1, [inner, routed.output], Combine::Replace),
    ];
    let matrix = |name, expert, [rows, cols]: [u32; 2]| {
        Weight::stack(format!("{module}.{name}_proj.weight"), [count, rows, cols]).part(expert, rows)
    };
    let matrices =
        |expert| [matrix("gate_up", expert, [2 * width, hidden]), matrix("down", expert, [hidden, width])];
    b.route(Routed { ops, ..routed }, (0..count).flat_map(matrices));
}
