//! The attention block that most families share.

use super::blocks::{Linear, Norm};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{ActivationId, AttentionShape, Builder, Combine, Op, Pairing, Rope, Transform, Weight},
};

const MAX_HEAD_WIDTH: u32 = 512;

pub struct Attention {
    pub shape: AttentionShape,
    pub pairing: Pairing,
    /// For queries, keys and values.
    pub projections: [Linear; 3],
    /// Normalizes each query and key, with `q_norm` and `k_norm` of this module.
    pub head_norm: Option<(Norm, String)>,
    /// The query projection also gives a gate for each head. Needs `head_norm`, which parts them.
    pub gated: bool,
    /// Of the scores.
    pub scale: f32,
    /// The name of the heads' sinks.
    pub sinks: Option<String>,
}

impl Attention {
    pub fn new(shape: AttentionShape, pairing: Pairing, projections: [Linear; 3]) -> Self {
        Self {
            shape,
            pairing,
            projections,
            head_norm: None,
            gated: false,
            scale: shape.usual_scale(),
            sinks: None,
        }
    }

    /// With the `q_proj`, `k_proj` and `v_proj` of `module`.
    pub fn separate(shape: AttentionShape, pairing: Pairing, module: &str, biased: bool) -> Self {
        Self::new(
            shape,
            pairing,
            ["q", "k", "v"].map(|name| Linear::new(format!("{module}.{name}_proj"), biased)),
        )
    }

    pub fn fused(shape: AttentionShape, pairing: Pairing, stacked: Linear) -> Self {
        let rows = [shape.heads, shape.kv_heads, shape.kv_heads].map(|heads| heads * shape.head_width);
        Self::new(shape, pairing, stacked.split(rows))
    }

    /// Gives the heads' outputs, before their projection.
    pub fn apply(&self, b: &mut Builder, input: ActivationId, rope: &Rope) -> ActivationId {
        let shape @ AttentionShape { heads, kv_heads, head_width, .. } = self.shape;
        let query_width = heads * head_width;
        let key_width = kv_heads * head_width;
        let [query, key, value] = &self.projections;
        let projected = query.apply(b, input, "queries", query_width * (1 + u32::from(self.gated)));
        let mut queries = projected;
        let mut keys = key.apply(b, input, "keys", key_width);
        let values = value.apply(b, input, "values", key_width);
        if let Some((norm, module)) = &self.head_norm {
            let normed =
                (b.activation("normed queries", query_width), b.activation("normed keys", key_width));
            norm.onto(b, &format!("{module}.q_norm"), head_width, queries, normed.0, Combine::Replace);
            norm.onto(b, &format!("{module}.k_norm"), head_width, keys, normed.1, Combine::Replace);
            (queries, keys) = normed;
        }
        let rope = b.rope(rope);
        b.push(Op::Rotate { queries, keys: Some(keys), head_width, pairing: self.pairing, rope });
        b.push(Op::Store { keys, values: Some(values), shape });
        let sinks = self.sinks.clone().map(|name| b.vector(Weight::whole(name, &[heads]), Transform::None));
        let output = b.activation("mixed", query_width);
        b.push(Op::Attend {
            queries,
            gates: self.gated.then_some(projected),
            sinks,
            scale: self.scale,
            output,
            shape,
        });
        output
    }
}

/// With no gates or sinks.
pub fn attend(b: &mut Builder, queries: ActivationId, shape: AttentionShape, scale: f32) -> ActivationId {
    let output = b.activation("mixed", shape.heads * shape.value_width());
    b.push(Op::Attend { queries, gates: None, sinks: None, scale, output, shape });
    output
}

pub fn check_heads(
    config: &Config,
    heads: u32,
    shared_heads: u32,
    width: u32,
    most_width: u32,
) -> Result<()> {
    if !heads.is_multiple_of(shared_heads) || heads > 4096 {
        return Err(config.wrong(format!("{heads} heads cannot share {shared_heads} key heads")));
    }
    if !width.is_multiple_of(4) || width > most_width {
        return Err(config.unsupported(format!(
            "the head size is {width}, but Sluice implements multiples of 4 up to {most_width}"
        )));
    }
    Ok(())
}

pub fn checked_shape(config: &Config, heads: u32, kv_heads: u32, head_width: u32) -> Result<AttentionShape> {
    check_heads(config, heads, kv_heads, head_width, MAX_HEAD_WIDTH)?;
    Ok(AttentionShape::new(heads, kv_heads, head_width))
}

/// From transformers' usual field names. `head_width` is the family's default, if it has one.
pub fn shape(config: &Config, head_width: Option<u32>) -> Result<AttentionShape> {
    let heads = config.size("num_attention_heads")?;
    let kv_heads = config.size_or("num_key_value_heads", heads)?;
    let head_width = config.size_or("head_dim", head_width.unwrap_or(config.size("hidden_size")? / heads))?;
    checked_shape(config, heads, kv_heads, head_width)
}
