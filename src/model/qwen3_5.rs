//! Qwen3.5 and Qwen3.8: Gated DeltaNet layers, with a gated attention layer after every few.

use super::{
    blocks::{self, Attention, HasTensor, Linear, Norm},
    experts::Experts,
    rope,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{
        ActivationId, AttentionShape, Builder, Combine, DeltaShape, Op, Pairing, Program, RESIDUAL, Rope,
        Transform, Weight,
    },
};

/// What the model and its MTP head have in common.
struct Parts<'a> {
    has: HasTensor<'a>,
    experts: Option<Experts>,
    config: Config,
    shape: AttentionShape,
    rope: Rope,
    context: u32,
    plain_norm: Norm,
    norm: Norm,
}

impl<'a> Parts<'a> {
    fn read(whole: &Config, has: HasTensor<'a>) -> Result<Self> {
        let config = whole.section("text_config")?.unwrap_or_else(|| whole.clone());
        blocks::expect_silu(&config)?;
        config.only("attn_output_gate", &[true.into()])?;
        config.only("output_gate_type", &["swish".into(), "silu".into()])?;
        let plain_norm = Norm::read(&config, "rms_norm_eps", 1e-6)?;
        let shape = blocks::attention_shape(&config, Some(256))?;
        // The GGUF converter has added the one already.
        let norm =
            if config.is_gguf { plain_norm } else { Norm { transform: Transform::PlusOne, ..plain_norm } };
        let mut experts = None;
        if whole.require::<String>("model_type")?.contains("moe") {
            let routed = experts.insert(Experts::read(&config, "moe_intermediate_size", true)?);
            routed.shared_width = Some(config.size("shared_expert_intermediate_size")?);
        }
        let (mut rope, context) = rope::read(&config, shape.head_width, Some(0.25), 32_768)?;
        rope::interleave_axes(&config, &mut rope)?;
        Ok(Self { has, experts, config, shape, rope, context, plain_norm, norm })
    }

    fn layer(&self, b: &mut Builder, layer: &str, index: usize, is_recurrent: bool) -> Result<()> {
        let normed = self.norm.residual(b, &format!("{layer}.input_layernorm"));
        if is_recurrent {
            delta_net(b, &format!("{layer}.linear_attn"), normed, &self.config, self.plain_norm)?;
        } else {
            let module = format!("{layer}.self_attn");
            let biased = self.config.flag("attention_bias", false)?;
            let attention = Attention {
                head_norm: Some((self.norm, module.clone())),
                gated: true,
                ..Attention::separate(self.shape, Pairing::Halves, &module, biased)
            };
            let mixed = attention.apply(b, normed, &self.rope);
            Linear::new(format!("{module}.o_proj"), biased).onto(b, mixed, RESIDUAL, Combine::Add);
        }
        b.end_stage(index);

        match self.experts {
            Some(experts) => experts.stage(b, layer, self.norm, self.has),
            None => blocks::mlp_stage(b, layer, self.norm, self.config.size("intermediate_size")?, false),
        }
        b.end_stage(index);
        Ok(())
    }
}

pub fn program(whole: &Config, has: HasTensor) -> Result<Program> {
    let parts = Parts::read(whole, has)?;
    let config = &parts.config;
    let layers = blocks::layer_count(config, "num_hidden_layers")?;
    let interval = config.size_or("full_attention_interval", 4)? as usize;
    let recurrent = blocks::layer_types(config, layers, "linear_attention")?
        .unwrap_or_else(|| (1..=layers).map(|layer| layer % interval != 0).collect());
    // A text-only copy may keep the multimodal names.
    let root = if has("model.embed_tokens.weight") { "model" } else { "model.language_model" };

    let mut b = blocks::begin(
        &format!("{root}.embed_tokens"),
        config.size("vocab_size")?,
        config.size("hidden_size")?,
    );
    for (index, is_recurrent) in recurrent.into_iter().enumerate() {
        parts.layer(&mut b, &format!("{root}.layers.{index}"), index, is_recurrent)?;
    }
    let head = blocks::head_module(whole, has)?.and(blocks::head_module(config, has)?);
    Ok(blocks::finish(b, parts.norm, &format!("{root}.norm"), head, parts.context))
}

/// From a token's embedding and the hidden state before it, predicts the token after it. It shares
/// the model's embedding, and the first `head_rows` of its output head.
pub fn mtp_program(whole: &Config, model: &Program, head_rows: u32, has: HasTensor) -> Result<Program> {
    let parts = Parts::read(whole, has)?;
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
        weight,
        width,
        epsilon,
        weight_per_group: true,
        combine: Combine::Replace,
    });
    Linear::new("mtp.fc".into(), false).onto(&mut b, output, RESIDUAL, Combine::Replace);
    parts.layer(&mut b, "mtp.layers.0", 0, false)?;

    let normed = parts.norm.residual(&mut b, "mtp.norm");
    let logits = b.activation("logits", head_rows);
    let head = model.matrices.last().expect("a program ends with its head");
    b.linear(normed, Weight { rows: 0..head_rows, ..head.clone() }, None, logits, Combine::Replace);
    Ok(Program { input, ..b.finish(logits, model.max_context) })
}

fn delta_shape(config: &Config) -> Result<DeltaShape> {
    let shape = DeltaShape {
        key_heads: config.size("linear_num_key_heads")?,
        key_width: config.size("linear_key_head_dim")?,
        value_heads: config.size("linear_num_value_heads")?,
        value_width: config.size("linear_value_head_dim")?,
        taps: config.size_or("linear_conv_kernel_dim", 4)?,
        is_tiled: config.is_gguf,
    };
    config.only("linear_conv_kernel_dim", &[2, 3, 4, 5, 6, 7, 8].map(Into::into))?;
    blocks::check_heads(config, shape.value_heads, shape.key_heads, shape.key_width)?;
    blocks::check_heads(config, shape.value_heads, shape.key_heads, shape.value_width)?;
    Ok(shape)
}

fn delta_net(b: &mut Builder, module: &str, normed: ActivationId, config: &Config, norm: Norm) -> Result<()> {
    let shape = delta_shape(config)?;
    let to_rate = if config.is_gguf { Transform::None } else { Transform::NegatedExp };
    let linear = |name| Linear::new(format!("{module}.{name}"), false);
    let weight = |name, shape: &[u32]| Weight::whole(format!("{module}.{name}"), shape);
    let value_width = shape.value_heads * shape.value_width;

    let input = linear("in_proj_qkv").apply(b, normed, "unconvolved", shape.channels());
    let decay = linear("in_proj_a").apply(b, normed, "decay", shape.value_heads);
    let strength = linear("in_proj_b").apply(b, normed, "strength", shape.value_heads);
    let gate = linear("in_proj_z").apply(b, normed, "gate", value_width);
    let output = b.activation("mixed", value_width);
    let op = Op::DeltaNet {
        input,
        convolved: b.activation("convolved", shape.channels()),
        decay,
        strength,
        output,
        taps: b.vector(weight("conv1d.weight", &[shape.channels(), 1, shape.taps]), Transform::None),
        decay_rate: b.vector(weight("A_log", &[shape.value_heads]), to_rate),
        decay_bias: b.vector(weight("dt_bias", &[shape.value_heads]), Transform::None),
        shape,
    };
    b.push(op);
    norm.onto(b, &format!("{module}.norm"), shape.value_width, output, gate, Combine::Gate);
    linear("out_proj").onto(b, gate, RESIDUAL, Combine::Add);
    Ok(())
}
