//! Llama, and the families that differ from it by a switch: Mistral, Qwen2, Qwen3, and their
//! mixtures of experts.

use super::{
    attention::{self, Attention},
    blocks::{self, HasTensor, Linear, Norm},
    experts::Experts,
    rope,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{AttentionShape, Combine, Gating, Pairing, Program, RESIDUAL},
};

#[derive(Default)]
struct Switches {
    input_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    head_norm: bool,
    /// The GGUF converter reorders the rows of queries and keys, but not Qwen's.
    keeps_row_order: bool,
    head_width: Option<u32>,
    /// For each layer; empty if none has one.
    windows: Vec<Option<u32>>,
    /// Likewise.
    experts: Vec<Option<Experts>>,
    default_context: u32,
}

pub fn llama(config: &Config, has: HasTensor) -> Result<Program> {
    let bias = config.flag("attention_bias", false)?;
    let mlp_bias = config.flag("mlp_bias", false)?;
    config.only("rope_interleaved", &[false.into()])?;
    let switches = Switches {
        input_bias: bias,
        output_bias: bias,
        mlp_bias,
        default_context: 2048,
        ..Switches::default()
    };
    program(config, has, &switches)
}

pub fn mistral(config: &Config, has: HasTensor) -> Result<Program> {
    config.only("layer_types", &[])?;
    let windows = vec![window(config)?; blocks::layer_count(config, "num_hidden_layers")?];
    program(config, has, &Switches { windows, default_context: 131_072, ..Switches::default() })
}

pub fn mixtral(config: &Config, has: HasTensor) -> Result<Program> {
    let mut config = config.clone();
    for (name, default) in
        [("rope_theta", 1e6.into()), ("rms_norm_eps", 1e-5.into()), ("sliding_window", ().into())]
    {
        config.fields.entry(name).or_insert(default);
    }
    let layers = blocks::layer_count(&config, "num_hidden_layers")?;
    let mut experts = Experts::read(&config, "intermediate_size", Gating::softmax(true))?;
    experts.has_mixtral_names = true;
    let windows = vec![window(&config)?; layers];
    let experts = vec![Some(experts); layers];
    program(&config, has, &Switches { windows, experts, default_context: 131_072, ..Switches::default() })
}

pub fn qwen2(config: &Config, has: HasTensor) -> Result<Program> {
    program(config, has, &Switches { input_bias: true, ..qwen_switches(config)? })
}

pub fn qwen3(config: &Config, has: HasTensor) -> Result<Program> {
    program(config, has, &Switches { head_width: Some(128), ..qwen3_switches(config)? })
}

pub fn qwen3_moe(config: &Config, has: HasTensor) -> Result<Program> {
    let layers = blocks::layer_count(config, "num_hidden_layers")?;
    let gating = Gating::softmax(config.flag("norm_topk_prob", false)?);
    let experts = Experts::read(config, "moe_intermediate_size", gating)?.by_layer(config)?;
    let windows = vec![qwen_window(config)?; layers];
    program(config, has, &Switches { experts, windows, ..qwen3_switches(config)? })
}

fn qwen3_switches(config: &Config) -> Result<Switches> {
    let bias = config.flag("attention_bias", false)?;
    Ok(Switches { input_bias: bias, output_bias: bias, head_norm: true, ..qwen_switches(config)? })
}

fn qwen_window(config: &Config) -> Result<Option<u32>> {
    if config.flag("use_sliding_window", false)? { window(config) } else { Ok(None) }
}

/// Null means no window, but absent means transformers' default.
fn window(config: &Config) -> Result<Option<u32>> {
    let is_null = config.fields.get("sliding_window").is_some_and(|value| value.is_null());
    (!is_null).then(|| config.size_or("sliding_window", 4096)).transpose()
}

fn qwen_switches(config: &Config) -> Result<Switches> {
    config.only("dual_chunk_attention_config", &[])?;
    let layers = blocks::layer_count(config, "num_hidden_layers")?;
    let window = qwen_window(config)?;
    let first_sliding: usize = config.get("max_window_layers")?.unwrap_or(28);
    let sliding = blocks::layer_types(config, layers, "sliding_attention")?
        .unwrap_or_else(|| (0..layers).map(|layer| layer >= first_sliding).collect());
    let windows = sliding.into_iter().map(|slides| window.filter(|_| slides)).collect();
    Ok(Switches { windows, keeps_row_order: true, default_context: 32_768, ..Switches::default() })
}

fn program(config: &Config, has: HasTensor, switches: &Switches) -> Result<Program> {
    blocks::expect_silu(config)?;
    let shape = attention::shape(config, switches.head_width)?;
    let (rope, context) = rope::read(config, shape.head_width, None, switches.default_context)?;
    let norm = Norm::read(config, "rms_norm_eps", 1e-6)?;
    let pairing =
        if config.is_gguf && !switches.keeps_row_order { Pairing::Adjacent } else { Pairing::Halves };

    let mut b = blocks::begin("model.embed_tokens", config.size("vocab_size")?, config.size("hidden_size")?);
    for index in 0..blocks::layer_count(config, "num_hidden_layers")? {
        let layer = format!("model.layers.{index}");
        let module = format!("{layer}.self_attn");
        let shape = AttentionShape { window: switches.windows.get(index).copied().flatten(), ..shape };
        let attention = Attention {
            head_norm: switches.head_norm.then(|| (norm, module.clone())),
            ..Attention::separate(shape, pairing, &module, switches.input_bias)
        };
        let normed = norm.residual(&mut b, &format!("{layer}.input_layernorm"));
        let mixed = attention.apply(&mut b, normed, &rope);
        Linear::new(format!("{module}.o_proj"), switches.output_bias).onto(
            &mut b,
            mixed,
            RESIDUAL,
            Combine::Add,
        );
        b.end_stage(index);

        match switches.experts.get(index).copied().flatten() {
            Some(experts) => experts.stage(&mut b, &layer, norm, has),
            None => {
                blocks::mlp_stage(&mut b, &layer, norm, config.size("intermediate_size")?, switches.mlp_bias)
            }
        }
        b.end_stage(index);
    }
    Ok(blocks::finish(b, norm, "model.norm", blocks::head_module(config, has)?, context))
}
