//! The blocks that families share.

use std::ops::Range;

use crate::{
    checkpoint::Config,
    error::Result,
    program::{ActivationId, Builder, Combine, Op, Program, RESIDUAL, Transform, VectorId, Weight},
};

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
    is_sensitive: bool,
}

impl Linear {
    pub fn new(module: String, biased: bool) -> Self {
        Self { module, biased, part: None, is_sensitive: false }
    }

    /// It is never compressed.
    pub fn sensitive(self) -> Self {
        Self { is_sensitive: true, ..self }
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
            is_sensitive: self.is_sensitive,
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

    /// It multiplies by one more than its weight. The GGUF converter has added the one already.
    pub fn plus_one(self, config: &Config) -> Self {
        if config.is_gguf { self } else { Self { transform: Transform::PlusOne, ..self } }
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
        self.with_weight(b, Some(weight), width, [input, output], combine);
    }

    pub fn with_weight(
        self,
        b: &mut Builder,
        weight: Option<VectorId>,
        width: u32,
        [input, output]: [ActivationId; 2],
        combine: Combine,
    ) {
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

    pub fn apply(
        self,
        b: &mut Builder,
        module: &str,
        width: u32,
        input: ActivationId,
        name: &'static str,
    ) -> ActivationId {
        let output = b.activation(name, b.width(input));
        self.onto(b, module, width, input, output, Combine::Replace);
        output
    }

    pub fn residual(self, b: &mut Builder, module: &str) -> ActivationId {
        let normed = b.activation("normed", b.hidden());
        self.onto(b, module, b.hidden(), RESIDUAL, normed, Combine::Replace);
        normed
    }
}

/// Gives SiLU(gate) times up, before the down projection.
pub fn gated_mlp(b: &mut Builder, input: ActivationId, [gate, up]: &[Linear; 2], width: u32) -> ActivationId {
    let inner = gate.apply(b, input, "inner", width);
    up.onto(b, input, inner, Combine::Gate);
    inner
}

/// A gated MLP with Llama's names.
pub struct Mlp {
    pub module: String,
    pub width: u32,
    pub biased: bool,
    /// How the up projection meets the gate projection.
    pub gate: Combine,
}

impl Mlp {
    pub fn new(module: String, width: u32) -> Self {
        Self { module, width, biased: false, gate: Combine::Gate }
    }

    pub fn onto(&self, b: &mut Builder, input: ActivationId, output: ActivationId, combine: Combine) {
        let linear = |name| Linear::new(format!("{}.{name}_proj", self.module), self.biased);
        let inner = linear("gate").apply(b, input, "inner", self.width);
        linear("up").onto(b, input, inner, self.gate);
        linear("down").onto(b, inner, output, combine);
    }
}

/// The second half of a layer, with Llama's names.
pub fn mlp_stage(b: &mut Builder, layer: &str, norm: Norm, width: u32, biased: bool) {
    let normed = norm.residual(b, &format!("{layer}.post_attention_layernorm"));
    Mlp { biased, ..Mlp::new(format!("{layer}.mlp"), width) }.onto(b, normed, RESIDUAL, Combine::Add);
}

/// The module of the text model. A text-only copy of a multimodal one may keep its names.
pub fn text_root(whole: &Config, has: HasTensor) -> &'static str {
    let is_nested = has("model.language_model.embed_tokens.weight") || whole.has("text_config");
    if is_nested && !has("model.embed_tokens.weight") { "model.language_model" } else { "model" }
}

pub fn begin(embedding: &str, vocabulary: u32, hidden: u32) -> Builder {
    Builder::new(Weight::whole(format!("{embedding}.weight"), &[vocabulary, hidden]))
}

/// Gives the logits. The head is the embedding if it has no module.
pub fn head(b: &mut Builder, input: ActivationId, module: Option<&str>) -> ActivationId {
    let mut matrix = b.embedding().clone();
    if let Some(module) = module {
        matrix.name = format!("{module}.weight");
    }
    let logits = b.activation("logits", matrix.row_count());
    b.linear(input, matrix, None, logits, Combine::Replace);
    logits
}

/// Ends the program with the final norm and the head.
pub fn finish(
    mut b: Builder,
    norm: Norm,
    norm_module: &str,
    head_module: Option<&str>,
    max_context: u32,
) -> Program {
    let normed = norm.residual(&mut b, norm_module);
    let logits = head(&mut b, normed, head_module);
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

/// By layer. Unless the config lists them, the last of every `period` has no window.
pub fn windows(config: &Config, period: u32) -> Result<Vec<Option<u32>>> {
    let layers = layer_count(config, "num_hidden_layers")?;
    let listed = layer_types(config, layers, "sliding_attention")?;
    let sliding = listed.unwrap_or_else(|| (1..=layers as u32).map(|layer| layer % period != 0).collect());
    sliding.into_iter().map(|slides| slides.then(|| config.size("sliding_window")).transpose()).collect()
}
