//! Qwen3.5's vision tower and merger: from a picture's patches to embeddings for the text model.

use super::{
    attention::{self, Attention},
    blocks::{self, Linear},
    rope,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{
        ActivationId, AttentionShape, Builder, Combine, Op, Pairing, Program, RESIDUAL, Rope, Transform,
        Weight,
    },
};

/// The names of a tower's tensors start so.
pub const TOWER_PREFIX: &str = "model.visual.";
const EPSILON: f32 = 1e-6;
/// A token stands for a square of so many patches a side.
pub const MERGE: u32 = 2;
/// A patch holds so many frames; an image fills them all.
pub const PATCH_FRAMES: u32 = 2;

pub struct Tower {
    /// Its embedding is the table of positions, a square of `table_side`.
    pub program: Program,
    pub table_side: u32,
    pub patch_side: u32,
}

/// The section that describes the model's tower, if it has one.
pub fn tower_config(whole: &Config) -> Result<Option<Config>> {
    let is_known = whole.require::<String>("model_type")?.starts_with("qwen3_5");
    Ok(whole.section("vision_config")?.filter(|_| is_known))
}

/// `text_width` is the width of the text model's embeddings.
pub fn tower(config: &Config, text_width: u32) -> Result<Tower> {
    config.only("hidden_act", &["gelu_pytorch_tanh".into()])?;
    config.only("deepstack_visual_indexes", &[Vec::<u32>::new().into()])?;
    config.only("in_channels", &[3.into()])?;
    config.only("spatial_merge_size", &[MERGE.into()])?;
    config.only("temporal_patch_size", &[PATCH_FRAMES.into()])?;
    config.only("out_hidden_size", &[text_width.into()])?;
    let hidden = config.size("hidden_size")?;
    let heads = config.size("num_heads")?;
    let merged = MERGE * MERGE;
    let positions = config.size("num_position_embeddings")?;
    let patch_side = config.size("patch_size")?;
    if hidden % heads != 0 || patch_side > 256 || !text_width.is_multiple_of(merged) {
        return Err(config.wrong("the sizes in `vision_config` do not fit together".into()));
    }
    let shape = attention::checked_shape(config, heads, heads, hidden / heads)?;
    let theta = config.section("rope_parameters")?.map_or(Ok(None), |rope| rope.get("rope_theta"))?;
    let mut rope = rope::plain(config, theta.unwrap_or(1e4), shape.head_width / 2, shape.head_width)?;
    rope.axes = [1, 2].map(|axis| vec![axis; rope.frequencies.len()]).concat();
    rope.frequencies = rope.frequencies.repeat(2);

    let weight = |name: &str, shape: &[u32]| Weight::whole(format!("{TOWER_PREFIX}{name}"), shape);
    let mut b = Builder::new(weight("pos_embed.weight", &[positions, hidden]));
    let projection = weight("patch_embed.proj.weight", &[hidden, 3, PATCH_FRAMES, patch_side, patch_side]);
    let pixels = b.kept("pixels", projection.cols());
    b.linear(pixels, projection, Some(weight("patch_embed.proj.bias", &[hidden])), RESIDUAL, Combine::Add);
    let depth = blocks::layer_count(config, "depth")?;
    for index in 0..depth {
        block(&mut b, index, shape, &rope, config.size("intermediate_size")?);
    }

    // A token's patches are consecutive rows, so the merger reads four rows as one.
    let normed = layer_norm(&mut b, &format!("{TOWER_PREFIX}merger.norm"));
    let inner = b.activation("inner", hidden);
    let output = b.kept("embeddings", text_width / merged);
    let linear = |b: &mut Builder, name, input, output| {
        let rows = merged * b.width(output);
        let matrix = format!("merger.{name}.weight");
        let bias = format!("merger.{name}.bias");
        b.linear(
            input,
            weight(&matrix, &[rows, merged * hidden]),
            Some(weight(&bias, &[rows])),
            output,
            Combine::Replace,
        );
    };
    linear(&mut b, "linear_fc1", normed, inner);
    b.push(Op::Gelu { values: inner, is_exact: true });
    linear(&mut b, "linear_fc2", inner, output);
    b.end_stage(depth);
    let program = Program { pixels: Some(pixels), ..b.finish(output, u32::MAX) };
    Ok(Tower { program, table_side: positions.isqrt(), patch_side })
}

/// Every patch sees every other, so all their keys are stored before any attends.
fn block(b: &mut Builder, index: usize, shape: AttentionShape, rope: &Rope, inner_width: u32) {
    let module = format!("{TOWER_PREFIX}blocks.{index}");
    let linear = |name| Linear::new(format!("{module}.{name}"), true);
    let normed = layer_norm(b, &format!("{module}.norm1"));
    let hidden = b.hidden();
    let [query, key, value] = Attention::fused(shape, Pairing::Halves, linear("attn.qkv")).projections;
    let queries = b.kept("queries", hidden);
    query.onto(b, normed, queries, Combine::Replace);
    let keys = key.apply(b, normed, "keys", hidden);
    let values = value.apply(b, normed, "values", hidden);
    let rope = b.rope(rope);
    b.push(Op::Rotate {
        queries,
        keys: Some(keys),
        head_width: shape.head_width,
        pairing: Pairing::Halves,
        rope,
    });
    b.push(Op::Store { keys, values: Some(values), shape });
    b.end_stage(index);

    let output = attention::attend(b, queries, shape, shape.usual_scale());
    linear("attn.proj").onto(b, output, RESIDUAL, Combine::Add);
    b.end_stage(index);

    let normed = layer_norm(b, &format!("{module}.norm2"));
    let inner = linear("mlp.linear_fc1").apply(b, normed, "inner", inner_width);
    b.push(Op::Gelu { values: inner, is_exact: false });
    linear("mlp.linear_fc2").onto(b, inner, RESIDUAL, Combine::Add);
    b.end_stage(index);
}

fn layer_norm(b: &mut Builder, module: &str) -> ActivationId {
    let hidden = b.hidden();
    let output = b.activation("normed", b.hidden());
    let [weight, bias] = ["weight", "bias"]
        .map(|part| b.vector(Weight::whole(format!("{module}.{part}"), &[hidden]), Transform::None));
    b.push(Op::LayerNorm { input: RESIDUAL, output, weight, bias, epsilon: EPSILON });
    output
}
