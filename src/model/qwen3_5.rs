//! Qwen3-Next, Qwen3.5 and Qwen3.8: Gated DeltaNet layers, with a gated attention layer after every few.

use super::{
    attention::{self, Attention},
    blocks::{self, HasTensor, Linear, Norm},
    delta_net::DeltaNet,
    experts::{Experts, Shared},
    rope,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{
        ActivationId, AttentionShape, Builder, Combine, Gating, Op, Pairing, Program, RESIDUAL, Rope, Weight,
    },
};

/// What the model, its MTP head and its successor have in common.
pub(super) struct Parts<'a> {
    has: HasTensor<'a>,
    config: Config,
    delta_net: DeltaNet,
    biased: bool,
    pub shape: AttentionShape,
    pub rope: Rope,
    pub context: u32,
    pub norm: Norm,
}

impl<'a> Parts<'a> {
    /// `gate` is how DeltaNet's output meets its gate.
    pub fn read(config: &Config, gate: Combine, is_next: bool, has: HasTensor<'a>) -> Result<Self> {
        blocks::expect_silu(config)?;
        config.only("attn_output_gate", &[true.into()])?;
        let shape = attention::shape(config, Some(256))?;
        let (mut rope, context) = rope::read(config, shape.head_width, Some(0.25), 32_768)?;
        rope::interleave_axes(config, &mut rope)?;
        Ok(Self {
            has,
            config: config.clone(),
            delta_net: DeltaNet::read(config, gate, is_next)?,
            biased: config.flag("attention_bias", false)?,
            shape,
            rope,
            context,
            norm: Norm::read(config, "rms_norm_eps", 1e-6)?.plus_one(config),
        })
    }

    pub fn experts(config: &Config, renormalize: bool) -> Result<Experts> {
        let mut experts = Experts::read(config, "moe_intermediate_size", Gating::softmax(renormalize))?;
        experts.shared = Shared::Gated(config.size("shared_expert_intermediate_size")?);
        Ok(experts)
    }

    /// With each layer's experts, if it has any.
    fn with_experts(whole: &Config, has: HasTensor<'a>) -> Result<(Self, Vec<Option<Experts>>)> {
        let config = &whole.text()?;
        config.only("output_gate_type", &["swish".into(), "silu".into()])?;
        let family: String = whole.require("model_type")?;
        let is_next = family == "qwen3_next";
        let layers = blocks::layer_count(config, "num_hidden_layers")?;
        let experts = match family.contains("moe") {
            _ if is_next => Self::experts(config, config.flag("norm_topk_prob", true)?)?.by_layer(config)?,
            true => vec![Some(Self::experts(config, true)?); layers],
            false => vec![None; layers],
        };
        Ok((Self::read(config, Combine::Gate, is_next, has)?, experts))
    }

    pub fn recurrent_layers(&self) -> Result<Vec<bool>> {
        let layers = blocks::layer_count(&self.config, "num_hidden_layers")?;
        let interval = self.config.size_or("full_attention_interval", 4)? as usize;
        let listed = blocks::layer_types(&self.config, layers, "linear_attention")?;
        Ok(listed.unwrap_or_else(|| (1..=layers).map(|layer| layer % interval != 0).collect()))
    }

    /// A layer's DeltaNet or its attention.
    pub fn mix(
        &self,
        b: &mut Builder,
        layer: &str,
        is_recurrent: bool,
        [input, output]: [ActivationId; 2],
        combine: Combine,
    ) {
        if is_recurrent {
            let module = format!("{layer}.linear_attn");
            let mixed = self.delta_net.apply(b, &module, input, self.has);
            return Linear::new(format!("{module}.out_proj"), false).onto(b, mixed, output, combine);
        }
        let module = format!("{layer}.self_attn");
        let attention = Attention {
            head_norm: Some((self.norm, module.clone())),
            gated: true,
            ..Attention::separate(self.shape, Pairing::Halves, &module, self.biased)
        };
        let mixed = attention.apply(b, input, &self.rope);
        Linear::new(format!("{module}.o_proj"), self.biased).onto(b, mixed, output, combine);
    }

    fn layer(
        &self,
        b: &mut Builder,
        layer: &str,
        index: usize,
        is_recurrent: bool,
        experts: Option<Experts>,
    ) -> Result<()> {
        let normed = self.norm.residual(b, &format!("{layer}.input_layernorm"));
        self.mix(b, layer, is_recurrent, [normed, RESIDUAL], Combine::Add);
        b.end_stage(index);

        match experts {
            Some(experts) => experts.stage(b, layer, self.norm, self.has),
            None => blocks::mlp_stage(b, layer, self.norm, self.config.size("intermediate_size")?, false),
        }
        b.end_stage(index);
        Ok(())
    }
}

pub fn program(whole: &Config, has: HasTensor) -> Result<Program> {
    let (parts, experts) = Parts::with_experts(whole, has)?;
    let config = &parts.config;
    let root = blocks::text_root(whole, has);

    let mut b = blocks::begin(
        &format!("{root}.embed_tokens"),
        config.size("vocab_size")?,
        config.size("hidden_size")?,
    );
    for (index, is_recurrent) in parts.recurrent_layers()?.into_iter().enumerate() {
        parts.layer(&mut b, &format!("{root}.layers.{index}"), index, is_recurrent, experts[index])?;
    }
    let head = blocks::head_module(whole, has)?.and(blocks::head_module(config, has)?);
    Ok(blocks::finish(b, parts.norm, &format!("{root}.norm"), head, parts.context))
}

/// From a token's embedding and the hidden state before it, predicts the token after it. It shares
/// the model's embedding, and the first `head_rows` of its output head.
pub fn mtp_program(whole: &Config, model: &Program, head_rows: u32, has: HasTensor) -> Result<Program> {
    let (parts, experts) = Parts::with_experts(whole, has)?;
    parts.config.only("mtp_use_dedicated_embeddings", &[false.into()])?;
    let mut b = Builder::new(model.embedding.clone());
    let width = b.hidden();
    let Norm { epsilon, transform } = parts.norm;
    let input = b.activation("embedding and hidden", 2 * width);
    let output = b.activation("both normed", 2 * width);
    let [weight, _] = ["embedding", "hidden"]
        .map(|part| b.vector(Weight::whole(format!("mtp.pre_fc_norm_{part}.weight"), &[width]), transform));
    b.push(Op::Norm {
        input,
        output,
        weight: Some(weight),
        width,
        epsilon,
        weight_per_group: true,
        combine: Combine::Replace,
    });
    Linear::new("mtp.fc".into(), false).onto(&mut b, output, RESIDUAL, Combine::Replace);
    parts.layer(&mut b, "mtp.layers.0", 0, false, experts.last().copied().flatten())?;

    let normed = parts.norm.residual(&mut b, "mtp.norm");
    let logits = b.activation("logits", head_rows);
    let head = model.matrices.last().expect("a program ends with its head");
    b.linear(normed, Weight { rows: 0..head_rows, ..head.clone() }, None, logits, Combine::Replace);
    Ok(Program { input, ..b.finish(logits, model.max_context) })
}
