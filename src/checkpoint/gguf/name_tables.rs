//! What transformers calls each of a GGUF file's tensors.

type Table = &'static [(&'static str, &'static str)];

/// Each divides one rotary frequency. It is all that a file keeps of Llama 3's scaling.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// Likewise, for a long sequence under LongRoPE.
pub const LONG_ROPE_DIVISORS: &str = "rope_factors_long.weight";

pub const OUTSIDE_LAYERS: Table = &[
    ("token_embd.weight", "model.embed_tokens.weight"),
    ("output_norm.weight", "model.norm.weight"),
    ("output.weight", "lm_head.weight"),
    (ROPE_DIVISORS, ROPE_DIVISORS),
    ("rope_factors_short.weight", ROPE_DIVISORS),
    (LONG_ROPE_DIVISORS, LONG_ROPE_DIVISORS),
    ("per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight"),
    ("per_layer_model_proj.weight", "model.per_layer_model_projection.weight"),
    ("per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight"),
    ("output_hc_norm.weight", "model.hyper_connection_mixer.hc_norm.weight"),
    ("output_hc_down.weight", "model.hyper_connection_mixer.input_mix_weight_down.weight"),
    ("output_hc_up.weight", "model.hyper_connection_mixer.input_mix_weight_up.weight"),
];

/// Parameters whose whole names differ.
pub const PARAMETERS: Table = &[
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_exps.bias", "mlp.experts.gate_proj_bias"),
    ("ffn_up_exps.bias", "mlp.experts.up_proj_bias"),
    ("ffn_down_exps.bias", "mlp.experts.down_proj_bias"),
];

/// Other families' `.scale` tensors multiply their matrices, which is not implemented.
pub const GEMMA_PARAMETERS: Table = &[
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("layer_output_scale.weight", "layer_scalar"),
];

/// A family's own names for the modules of a layer, which count before the common ones.
pub fn modules_of(model_type: &str) -> [Table; 2] {
    let own: Table = match model_type {
        "glm" => &[("ffn_up", "mlp.gate_up_proj")],
        "glm4" => &[("ffn_up", "mlp.gate_up_proj"), ("post_attention_norm", "post_self_attn_layernorm")],
        "phi3" => &[("ffn_up", "mlp.gate_up_proj"), ("attn_qkv", "self_attn.qkv_proj")],
        "gpt_oss" => &[("ffn_gate_inp", "mlp.router")],
        "qwen3_next" => &[("ssm_in", "linear_attn.in_proj_qkvz"), ("ssm_ba", "linear_attn.in_proj_ba")],
        "gemma3_text" | "gemma4_text" => GEMMA,
        "deepseek_v3" | "glm4_moe" => DEEPSEEK,
        "qwen4_exp_text" => QWEN4,
        _ => &[],
    };
    [own, COMMON]
}

const COMMON: Table = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("post_ffw_norm", "post_mlp_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];

const GEMMA: Table = &[
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("ffn_gate_inp", "router.proj"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
];

const DEEPSEEK: Table = &[
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_k_b", "self_attn.k_b_proj"),
    ("attn_v_b", "self_attn.v_b_proj"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

const QWEN4: Table = &[
    ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    ("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
    ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    ("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
    ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    ("indexer.q_proj", "self_attn.indexer.q_proj"),
    ("indexer.k_proj", "self_attn.indexer.k_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
    ("ple_norm_conv", "ple.norm_conv"),
    ("ple_conv1d", "ple.conv1d"),
];

pub const IN_AN_MTP_HEAD: Table = &[
    ("nextn.eh_proj", "fc"),
    ("nextn.enorm", "pre_fc_norm_embedding"),
    ("nextn.hnorm", "pre_fc_norm_hidden"),
    ("nextn.shared_head_norm", "norm"),
];
