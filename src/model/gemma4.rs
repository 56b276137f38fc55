//! Gemma 4: Gemma 3 with wider global heads and, by its size, experts beside the MLP, an embedding for each
//! layer, and last layers that read earlier ones' caches.

use std::{collections::BTreeMap, f32::consts::FRAC_1_SQRT_2};

use serde_json::{Map, Value, json};

use super::{
    attention,
    blocks::{self, HasTensor, Linear, Norm},
    experts::Experts,
    gemma3,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{
        ActivationId, AttentionShape, Builder, Columns, Combine, Gating, Mapping, Op, Operand, Pairing,
        Program, RESIDUAL, Router, Transform, Weight,
    },
};

struct Layer {
    module: String,
    /// With this layer's own sizes.
    config: Config,
    shape: AttentionShape,
    shares_cache: bool,
    norm: Norm,
}

pub fn program(whole: &Config, has: HasTensor) -> Result<Program> {
    let is_unified = whole.require::<String>("model_type")?.starts_with("gemma4_unified");
    let config = &gemma3::text_config(
        whole,
        json!({
            "vocab_size": 262_144,
            "num_hidden_layers": 30,
            "sliding_window": if is_unified { 1024 } else { 512 },
            "max_position_embeddings": if is_unified { 262_144 } else { 131_072 },
            "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
            "hidden_size_per_layer_input": 256,
        }),
    )?;
    let root = blocks::text_root(whole, has);
    let norm = Norm::read(config, "rms_norm_eps", 1e-6)?;
    let layers = layers(config, root, norm)?;
    let mut experts = None;
    if config.flag("enable_moe_block", false)? && !is_unified {
        let read = Experts::read(config, "moe_intermediate_size", Gating::softmax(true))?;
        experts = Some(read.gated_by(Combine::GeluGate).fused_by_default());
    }

    let mut b = gemma3::begin(root, config)?;
    let input_width = config.optional_size("hidden_size_per_layer_input")?.filter(|_| !is_unified);
    let inputs = input_width.map(|width| layer_inputs(&mut b, config, root, norm, width)).transpose()?;
    for (index, layer) in layers.iter().enumerate() {
        layer.attention(&mut b)?;
        b.end_stage(index);

        layer.feed_forward(&mut b, experts, has)?;
        if let Some((inputs, width)) = inputs.zip(input_width) {
            if experts.is_some() {
                b.end_stage(index);
            }
            layer.add_own_input(&mut b, inputs, index as u32 * width, width);
        }
        let scalar = b.vector(Weight::whole(format!("{}.layer_scalar", layer.module), &[1]), Transform::None);
        b.push(Op::Map {
            input: Operand::Vector(scalar),
            output: RESIDUAL,
            mapping: Mapping::scale_groups(1, b.hidden()),
        });
        b.end_stage(index);
    }
    gemma3::finish(b, whole, root, norm, config.size("max_position_embeddings")?, has)
}

fn layers(config: &Config, root: &str, norm: Norm) -> Result<Vec<Layer>> {
    let mut windows = blocks::windows(config, 6)?;
    // As in transformers, whatever the config says.
    windows.last_mut().into_iter().for_each(|window| *window = None);
    let first_shared = windows.len().saturating_sub(config.get("num_kv_shared_layers")?.unwrap_or(0));
    let listed: Option<BTreeMap<String, Map<String, Value>>> = config.get("per_layer_config")?;
    let mut global = config.with_json(json!({"head_dim": config.size_or("global_head_dim", 512)?})).fields;
    if config.flag("attention_k_eq_v", false)? {
        global.extend(
            config.get("num_global_key_value_heads")?.map(|heads| ("num_key_value_heads".into(), heads)),
        );
    }
    let mut layers: Vec<Layer> = Vec::new();
    for (index, window) in windows.into_iter().enumerate() {
        let own = match &listed {
            Some(listed) => listed.iter().find(|entry| entry.0.parse() == Ok(index)).map(|entry| entry.1),
            None => window.is_none().then_some(&global),
        };
        let mut config = config.clone();
        config.fields.extend(own.cloned().unwrap_or_default());
        let shape = AttentionShape { window, ..attention::shape(&config, None)? };
        let shares_cache = index >= first_shared;
        let same_kind = layers.iter().rfind(|earlier| earlier.shape.window == window);
        if shares_cache && same_kind.is_none_or(|earlier| earlier.shape != shape) {
            return Err(config
                .wrong(format!("layer {index} is to share a cache, but no layer before it has its shape")));
        }
        layers.push(Layer { module: format!("{root}.layers.{index}"), config, shape, shares_cache, norm });
    }
    Ok(layers)
}

/// For each layer, a row of a second embedding plus a projection of the first.
fn layer_inputs(
    b: &mut Builder,
    config: &Config,
    root: &str,
    norm: Norm,
    width: u32,
) -> Result<ActivationId> {
    let all = config.product("the layers' inputs", &[config.size("num_hidden_layers")?, width])?;
    let inputs = b.carried("layer inputs", all);
    let vocabulary = config.size_or("vocab_size_per_layer_input", 262_144)?;
    let table = Weight::whole(format!("{root}.embed_tokens_per_layer.weight"), &[vocabulary, all]);
    b.look_up(table, None, (width as f32).sqrt(), inputs);
    let projected =
        Linear::new(format!("{root}.per_layer_model_projection"), false).apply(b, RESIDUAL, "projected", all);
    // This stands for dividing the projection by the root of the width.
    let norm = Norm { epsilon: norm.epsilon * b.hidden() as f32, ..norm };
    norm.onto(b, &format!("{root}.per_layer_projection_norm"), width, projected, inputs, Combine::Add);
    b.end_stage(0);
    Ok(inputs)
}

impl Layer {
    fn add_norm(
        &self,
        b: &mut Builder,
        name: &str,
        input: ActivationId,
        output: ActivationId,
        combine: Combine,
    ) {
        self.norm.onto(b, &format!("{}.{name}", self.module), b.hidden(), input, output, combine);
    }

    fn attention(&self, b: &mut Builder) -> Result<()> {
        let Self { shape, norm, ref config, .. } = *self;
        let module = format!("{}.self_attn", self.module);
        let biased = config.flag("attention_bias", false)?;
        let linear = |name| Linear::new(format!("{module}.{name}_proj"), biased);
        let head_width = shape.head_width;
        let key_width = shape.kv_heads * head_width;
        let normed = norm.residual(b, &format!("{}.input_layernorm", self.module));
        let queries = linear("q").apply(b, normed, "queries", shape.heads * head_width);
        let queries = norm.apply(b, &format!("{module}.q_norm"), head_width, queries, "normed queries");
        let rope = b.rope(&gemma3::rotation(config, shape.window.is_some(), head_width)?.0);
        let rotate = |keys| Op::Rotate { queries, keys, head_width, pairing: Pairing::Halves, rope };
        if self.shares_cache {
            ["k_proj", "v_proj", "k_norm"].iter().for_each(|name| b.leave_idle(format!("{module}.{name}")));
            b.push(rotate(None));
        } else {
            let keys = linear("k").apply(b, normed, "keys", key_width);
            let has_values = shape.window.is_some() || !config.flag("attention_k_eq_v", false)?;
            let input = if has_values { linear("v").apply(b, normed, "values", key_width) } else { keys };
            let values = b.activation("normed values", key_width);
            norm.with_weight(b, None, head_width, [input, values], Combine::Replace);
            let keys = norm.apply(b, &format!("{module}.k_norm"), head_width, keys, "normed keys");
            b.push(rotate(Some(keys)));
            b.push(Op::Store { keys, values: Some(values), shape });
        }
        let mixed = attention::attend(b, queries, shape, 1.0);
        let output = linear("o").apply(b, mixed, "block output", b.hidden());
        self.add_norm(b, "post_attention_layernorm", output, RESIDUAL, Combine::Add);
        Ok(())
    }

    fn feed_forward(&self, b: &mut Builder, experts: Option<Experts>, has: HasTensor) -> Result<()> {
        let Self { module, config, .. } = self;
        let is_double = self.shares_cache && config.flag("use_double_wide_mlp", false)?;
        let mut output =
            gemma3::mlp(b, module, self.norm, config.size("intermediate_size")? << u32::from(is_double));
        if let Some(experts) = experts {
            let hidden = b.hidden();
            let [both, input, sum] =
                ["both branches", "routed", "experts' sum"].map(|name| b.kept(name, hidden));
            self.add_norm(b, "post_feedforward_layernorm_1", output, both, Combine::Replace);
            self.add_norm(b, "pre_feedforward_layernorm_2", RESIDUAL, input, Combine::Replace);
            b.map(input, sum, Mapping::copy(hidden).scaled(0.0));

            let vector = |name, size| Weight::whole(format!("{module}.router.{name}"), &[size]);
            let scale = b.vector(vector("scale", hidden), Transform::Times((hidden as f32).sqrt().recip()));
            let factors = Some(b.vector(vector("per_expert_scale", experts.count), Transform::None));
            let normed = b.activation("normed", hidden);
            self.norm.with_weight(b, Some(scale), hidden, [RESIDUAL, normed], Combine::Replace);
            let router = experts.router(b, normed, Linear::new(format!("{module}.router.proj"), false));
            experts.route(b, &format!("{module}.experts"), Router { factors, ..router }, [input, sum], has);
            self.add_norm(b, "post_feedforward_layernorm_2", sum, both, Combine::Add);
            output = both;
        }
        self.add_norm(b, "post_feedforward_layernorm", output, RESIDUAL, Combine::Add);
        Ok(())
    }

    fn add_own_input(&self, b: &mut Builder, inputs: ActivationId, first: u32, width: u32) {
        let linear = |name| Linear::new(format!("{}.per_layer_{name}", self.module), false);
        let gated = linear("input_gate").apply(b, RESIDUAL, "layer input", width);
        let own = Mapping::gather(1, width, Columns::runs(first, 0));
        b.map(inputs, gated, own.scaled(FRAC_1_SQRT_2).combined(Combine::GeluGate));
        let output = linear("projection").apply(b, gated, "block output", b.hidden());
        self.add_norm(b, "post_per_layer_input_norm", output, RESIDUAL, Combine::Add);
    }
}
