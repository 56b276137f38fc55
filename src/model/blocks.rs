//! The blocks that families share.

use std::ops::Range;

use crate::{
    checkpoint::Config,
    error::Result,
    program::{
        ActivationId, AttentionShape, Builder, Combine, Op, Pairing, Program, RESIDUAL, Rope, Steps,
        Transform, Weight,
    },
};

/// The kernels give a workgroup's 64 threads four values each.
const MAX_HEAD_WIDTH: u32 = 256;
const MAX_LAYERS: u32 = 4096;

/// Whether the checkpoint has a tensor of this name.
pub type HasTensor<'a> = &'a dyn Fn(&str) -> bool;

/// A linear layer, or some rows of a fused one.
#[derive(Clone)]
pub struct Linear {
    module: String,
    biased: bool,
    /// These rows, among so many.
    part: Option<(Range<u32>, u32)>,
}

impl Linear {
    pub fn new(module: String, biased: bool) -> Self {
        Self { module, biased, part: None }
    }

    /// The projections that this layer stacks, with so many rows each.
    pub fn split<const N: usize>(&self, rows: [u32; N]) -> [Self; N] {
        let total = rows.iter().sum();
        let mut end = 0;
        rows.map(|rows| {
            end += rows;
            Self { part: Some((end - rows..end, total)), ..self.clone() }
        })
    }

    pub fn onto(&self, b: &mut Builder, input: ActivationId, output: ActivationId, combine: Combine) {
        let (rows, total) = self.part.clone().unwrap_or((0..b.width(output), b.width(output)));
        let weight = |suffix, shape: &[u32]| Weight {
            rows: rows.clone(),
            ..Weight::whole(format!("{}.{suffix}", self.module), shape)
        };
        let bias = self.biased.then(|| weight("bias", &[total]));
        b.linear(input, weight("weight", &[total, b.width(input)]), bias, output, combine);
    }

    pub fn apply(
        &self,
        b: &mut Builder,
        input: ActivationId,
        name: &'static str,
        width: u32,
    ) -> ActivationId {
        let output = b.activation(name, width);
        self.onto(b, input, output, Combine::Replace);
        output
    }
}

#[derive(Clone, Copy)]
pub struct Norm {
    pub epsilon: f32,
    pub transform: Transform,
}

impl Norm {
    pub fn read(config: &Config, name: &str, default: f32) -> Result<Self> {
        Ok(Self { epsilon: config.get(name)?.unwrap_or(default), transform: Transform::None })
    }

    /// Normalizes each group of `width` values.
    pub fn onto(
        self,
        b: &mut Builder,
        module: &str,
        width: u32,
        input: ActivationId,
        output: ActivationId,
        combine: Combine,
    ) {
        let weight = b.vector(Weight::whole(format!("{module}.weight"), &[width]), self.transform);
        b.push(Op::Norm {
            input,
            output,
            weight,
            width,
            epsilon: self.epsilon,
            weight_per_group: false,
            combine,
        });
    }

    pub fn residual(self, b: &mut Builder, module: &str) -> ActivationId {
        let normed = b.activation("normed", b.hidden());
        self.onto(b, module, b.hidden(), RESIDUAL, normed, Combine::Replace);
        normed
    }
}

pub struct Attention {
    pub shape: AttentionShape,
    pub pairing: Pairing,
    /// For queries, keys and values.
    pub projections: [Linear; 3],
    /// Normalizes each query and key, with `q_norm` and `k_norm` of this module.
    pub head_norm: Option<(Norm, String)>,
    /// The query projection also gives a gate for each head. Needs `head_norm`, which parts them.
    pub gated: bool,
}

impl Attention {
    pub fn new(shape: AttentionShape, pairing: Pairing, projections: [Linear; 3]) -> Self {
        Self { shape, pairing, projections, head_norm: None, gated: false }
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
        b.push(Op::Rotate { queries, keys, head_width, pairing: self.pairing, rope });
        let output = b.activation("mixed", query_width);
        b.push(Op::Attention {
            queries,
            keys,
            values,
            gates: self.gated.then_some(projected),
            output,
            shape,
            steps: Steps::Both,
        });
        output
    }
}

/// Gives SiLU(gate) times up, before the down projection.
pub fn gated_mlp(b: &mut Builder, input: ActivationId, [gate, up]: &[Linear; 2], width: u32) -> ActivationId {
    let inner = gate.apply(b, input, "inner", width);
    up.onto(b, input, inner, Combine::Gate);
    inner
}

/// The second half of a layer, with Llama's names.
pub fn mlp_stage(b: &mut Builder, layer: &str, norm: Norm, width: u32, biased: bool) {
    let linear = |name| Linear::new(format!("{layer}.mlp.{name}_proj"), biased);
    let normed = norm.residual(b, &format!("{layer}.post_attention_layernorm"));
    let inner = gated_mlp(b, normed, &[linear("gate"), linear("up")], width);
    linear("down").onto(b, inner, RESIDUAL, Combine::Add);
}

pub fn begin(embedding: &str, vocabulary: u32, hidden: u32) -> Builder {
    Builder::new(Weight::whole(format!("{embedding}.weight"), &[vocabulary, hidden]))
}

/// Ends the program with the final norm and the head, which is the embedding if it has no name.
pub fn finish(
    mut b: Builder,
    norm: Norm,
    norm_module: &str,
    head: Option<&str>,
    max_context: u32,
) -> Program {
    let normed = norm.residual(&mut b, norm_module);
    let mut matrix = b.embedding().clone();
    if let Some(head) = head {
        matrix.name = format!("{head}.weight");
    }
    let logits = b.activation("logits", matrix.row_count());
    b.linear(normed, matrix, None, logits, Combine::Replace);
    b.finish(logits, max_context)
}

/// A head that is stored is used, as transformers does when it differs from a tied embedding.
pub fn head_module(config: &Config, has: HasTensor) -> Result<Option<&'static str>> {
    Ok((has("lm_head.weight") || !config.flag("tie_word_embeddings", false)?).then_some("lm_head"))
}

pub fn layer_count(config: &Config, name: &str) -> Result<usize> {
    match config.size(name)? {
        layers @ ..=MAX_LAYERS => Ok(layers as usize),
        layers => Err(config.wrong(format!("`{name}` is {layers}, more than {MAX_LAYERS}"))),
    }
}

pub fn expect_silu(config: &Config) -> Result<()> {
    config.only("hidden_act", &["silu".into(), "swish".into()])
}

pub fn check_heads(config: &Config, heads: u32, shared_heads: u32, width: u32) -> Result<()> {
    if !heads.is_multiple_of(shared_heads) || heads > 4096 {
        return Err(config.wrong(format!("{heads} heads cannot share {shared_heads} key heads")));
    }
    if !width.is_multiple_of(4) || width > MAX_HEAD_WIDTH {
        return Err(config.unsupported(format!(
            "the head size is {width}, but Sluice implements multiples of 4 up to {MAX_HEAD_WIDTH}"
        )));
    }
    Ok(())
}

/// From transformers' usual field names. `head_width` is the family's default, if it has one.
pub fn attention_shape(config: &Config, head_width: Option<u32>) -> Result<AttentionShape> {
    let heads = config.size("num_attention_heads")?;
    let kv_heads = config.size_or("num_key_value_heads", heads)?;
    let head_width = config.size_or("head_dim", head_width.unwrap_or(config.size("hidden_size")? / heads))?;
    check_heads(config, heads, kv_heads, head_width)?;
    Ok(AttentionShape { heads, kv_heads, head_width, window: None })
}

/// Whether each layer is of the `special` type and not "full_attention", if the config lists them.
pub fn layer_types(config: &Config, layers: usize, special: &str) -> Result<Option<Vec<bool>>> {
    let Some(types) = config.get::<Vec<String>>("layer_types")? else { return Ok(None) };
    if let Some(other) = types.iter().find(|&kind| kind != special && kind != "full_attention") {
        return Err(config
            .unsupported(format!("`layer_types` has `{other}`, which is not implemented for this family")));
    }
    if types.len() != layers {
        return Err(config.wrong(format!("`layer_types` has {} entries for {layers} layers", types.len())));
    }
    Ok(Some(types.iter().map(|kind| kind == special).collect()))
}
