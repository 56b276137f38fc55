//! DeepSeek-V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts that are chosen by sigmoids.
//!
//! Only the latent and one rotary key are cached. Each head's key projection goes into its query, and its value
//! projection follows the attention.

use serde_json::json;

use super::{
    attention,
    blocks::{self, HasTensor, Linear, Norm},
    experts::{Experts, Shared},
    rope,
};
use crate::{
    checkpoint::{Config, LatentSizes},
    error::Result,
    program::{
        ActivationId, AttentionShape, Builder, Columns, Combine, Gating, Mapping, Op, Pairing, Program,
        RESIDUAL, Rope, Transform, Weight,
    },
};

/// Whatever the config says of the others.
const INNER_NORM: Norm = Norm { epsilon: 1e-6, transform: Transform::None };

pub fn deepseek_v3(whole: &Config, has: HasTensor) -> Result<Program> {
    let config = whole.text()?.with_defaults(json!({
        "q_lora_rank": 1536, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5,
        "rms_norm_eps": 1e-6, "max_position_embeddings": 4096,
    }));
    program(whole, &config, has)
}

pub fn glm4_moe_lite(whole: &Config, has: HasTensor) -> Result<Program> {
    let mut config = whole.with_defaults(json!({
        "q_lora_rank": 768, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5, "max_position_embeddings": 202_752,
    }));
    config.fields.insert("first_k_dense_replace".into(), 1.into());
    program(whole, &config, has)
}

/// By layer; `None` for a dense one.
pub(super) fn experts(config: &Config) -> Result<Vec<Option<Experts>>> {
    config.only("scoring_func", &["sigmoid".into()])?;
    config.only("moe_layer_freq", &[1.into()])?;
    let gating = Gating {
        is_sigmoid: true,
        renormalize: config.flag("norm_topk_prob", true)?,
        scale: config.get("routed_scaling_factor")?.unwrap_or(1.0),
        groups: config.size_or("n_group", 1)?,
        chosen_groups: config.size_or("topk_group", 1)?,
    };
    let mut experts = Experts::read(config, "moe_intermediate_size", gating)?;
    if let shared @ 1.. = config.get("n_shared_experts")?.unwrap_or(1) {
        experts.shared = Shared::Plain(config.product("the shared experts", &[shared, experts.width])?);
    }
    let dense_layers: usize = config.get("first_k_dense_replace")?.unwrap_or(1);
    let kinds: Vec<String> = config.get("mlp_layer_types")?.unwrap_or_default();
    let is_sparse = |layer: usize| kinds.get(layer).map_or(layer >= dense_layers, |kind| kind == "sparse");
    Ok((0..blocks::layer_count(config, "num_hidden_layers")?)
        .map(|layer| is_sparse(layer).then_some(experts))
        .collect())
}

fn program(whole: &Config, config: &Config, has: HasTensor) -> Result<Program> {
    blocks::expect_silu(config)?;
    let (attention, context) = LatentAttention::read(whole, config)?;
    let norm = Norm::read(config, "rms_norm_eps", 1e-6)?;
    let root = blocks::text_root(whole, has);

    let mut b = blocks::begin(
        &format!("{root}.embed_tokens"),
        config.size("vocab_size")?,
        config.size("hidden_size")?,
    );
    for (index, experts) in experts(config)?.into_iter().enumerate() {
        let layer = format!("{root}.layers.{index}");
        let normed = norm.residual(&mut b, &format!("{layer}.input_layernorm"));
        attention.add(&mut b, &format!("{layer}.self_attn"), normed);
        b.end_stage(index);

        match experts {
            Some(experts) => experts.stage(&mut b, &layer, norm, has),
            None => blocks::mlp_stage(&mut b, &layer, norm, config.size("intermediate_size")?, false),
        }
        b.end_stage(index);
    }
    Ok(blocks::finish(b, norm, &format!("{root}.norm"), blocks::head_module(config, has)?, context))
}

struct LatentAttention {
    sizes: LatentSizes,
    /// Of the rotary part, which ends each query and key.
    turned: u32,
    query_rank: Option<u32>,
    biased: bool,
    pairing: Pairing,
    rope: Rope,
    scale: f32,
}

impl LatentAttention {
    /// With the longest context.
    fn read(whole: &Config, config: &Config) -> Result<(Self, u32)> {
        let sizes = LatentSizes::read(whole)?;
        let turned = config.size_or("qk_rope_head_dim", 64)?;
        attention::check_heads(config, sizes.heads, 1, sizes.latent + turned, AttentionShape::MAX_WIDTH)?;
        attention::check_heads(config, sizes.heads, 1, sizes.latent, AttentionShape::MAX_WIDTH)?;
        let (rope, context) = rope::read(config, turned, None, 4096)?;
        let attention = Self {
            sizes,
            turned,
            query_rank: config.optional_size("q_lora_rank")?,
            biased: config.flag("attention_bias", false)?,
            pairing: if config.flag("rope_interleave", true)? { Pairing::Adjacent } else { Pairing::Halves },
            rope,
            scale: rope::score_growth(config)? / ((sizes.key + turned) as f32).sqrt(),
        };
        Ok((attention, context))
    }

    fn add(&self, b: &mut Builder, module: &str, input: ActivationId) {
        let Self { sizes: LatentSizes { heads, latent, key, value }, turned, .. } = *self;
        let linear = |name, biased| Linear::new(format!("{module}.{name}"), biased);
        let by_head = |name, [rows, cols]: [u32; 2]| Weight {
            is_sensitive: true,
            ..Weight::stack(format!("{module}.{name}.weight"), [heads, rows, cols])
        };
        let head_width = key + turned;
        let projected = match self.query_rank {
            Some(rank) => {
                let low = linear("q_a_proj", self.biased).apply(b, input, "low queries", rank);
                let low =
                    INNER_NORM.apply(b, &format!("{module}.q_a_layernorm"), rank, low, "normed low queries");
                linear("q_b_proj", false).apply(b, low, "projected queries", heads * head_width)
            }
            None => linear("q_proj", false).apply(b, input, "projected queries", heads * head_width),
        };
        let plain =
            b.mapped(projected, "plain queries", Mapping::gather(heads, key, Columns::runs(0, head_width)));
        let rotary = b.mapped(
            projected,
            "rotary queries",
            Mapping::gather(heads, turned, Columns::runs(key, head_width)),
        );

        let both = linear("kv_a_proj_with_mqa", self.biased).apply(b, input, "keys", latent + turned);
        let rotary_key = b.mapped(both, "rotary key", Mapping::gather(1, turned, Columns::runs(latent, 0)));
        let normed = b.activation("latent", latent);
        INNER_NORM.onto(b, &format!("{module}.kv_a_layernorm"), latent, both, normed, Combine::Replace);
        let rope = b.rope(&self.rope);
        b.push(Op::Rotate {
            queries: rotary,
            keys: Some(rotary_key),
            head_width: turned,
            pairing: self.pairing,
            rope,
        });

        let shape =
            AttentionShape { latent_width: Some(latent), ..AttentionShape::new(heads, 1, latent + turned) };
        let absorbed = b.linear_by_head(plain, by_head("k_b_proj", [latent, key]), "mixed");
        let queries = b.activation("queries", heads * shape.head_width);
        for (output, count, parts) in [(queries, heads, [absorbed, rotary]), (both, 1, [normed, rotary_key])]
        {
            b.map(parts[0], output, Mapping::scatter(count, latent, Columns::runs(0, shape.head_width)));
            b.map(parts[1], output, Mapping::scatter(count, turned, Columns::runs(latent, shape.head_width)));
        }
        b.push(Op::Store { keys: both, values: None, shape });
        let mixed = attention::attend(b, queries, shape, self.scale);
        let values = b.linear_by_head(mixed, by_head("v_b_proj", [value, latent]), "values");
        linear("o_proj", self.biased).onto(b, values, RESIDUAL, Combine::Add);
    }
}
