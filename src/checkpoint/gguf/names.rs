//! Gives a GGUF file's tensors transformers' names, and parts those that the converter stacked.

use crate::{
    checkpoint::{config::Config, tensor::Tensor},
    error::{Error, Result},
};

/// Each divides one rotary frequency. It is all that a file keeps of Llama 3's scaling.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

const OUTSIDE_LAYERS: [(&str, &str); 4] = [
    ("token_embd.weight", "model.embed_tokens.weight"),
    ("output_norm.weight", "model.norm.weight"),
    ("output.weight", "lm_head.weight"),
    (ROPE_DIVISORS, ROPE_DIVISORS),
];

const IN_A_LAYER: &[(&str, &str)] = &[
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

const IN_AN_MTP_HEAD: [(&str, &str); 4] = [
    ("nextn.eh_proj", "fc"),
    ("nextn.enorm", "pre_fc_norm_embedding"),
    ("nextn.hnorm", "pre_fc_norm_hidden"),
    ("nextn.shared_head_norm", "norm"),
];

pub(super) fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
}

pub(super) fn ollama_dialect(config: &Config) -> Error {
    Error::checkpoint(
        config.path(),
        "this file is in ollama's own dialect of GGUF; use one that llama.cpp converted, as on Hugging Face",
    )
}

pub(super) fn unknown_tensor(config: &Config, name: &str) -> Error {
    config.unsupported(format!("it has the tensor {name}, for which Sluice has no use and which may matter"))
}

struct Translation<'a> {
    config: &'a Config,
    model_type: String,
    layers: u32,
    stored: &'a [Tensor],
    translated: Vec<Tensor>,
}

pub(super) fn translate(config: &Config, stored: &[Tensor]) -> Result<Vec<Tensor>> {
    let model_type = config.require("model_type")?;
    let layers = config.size("num_hidden_layers")?;
    let mut translation = Translation { config, model_type, layers, stored, translated: Vec::new() };
    stored.iter().try_for_each(|tensor| translation.add(tensor))?;
    Ok(translation.translated)
}

impl Translation<'_> {
    fn add(&mut self, tensor: &Tensor) -> Result<()> {
        let name = &tensor.name;
        if name.starts_with("v.") || name.starts_with("mtp.") || name.ends_with(".ssm_dt") {
            return Err(ollama_dialect(self.config));
        }
        if let Some(own) = look_up(&OUTSIDE_LAYERS, name) {
            self.keep(tensor, own.into());
            return Ok(());
        }
        let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        match in_layer.and_then(|(index, rest)| Some((index.parse().ok()?, rest))) {
            Some((index, rest)) => self.add_to_layer(tensor, index, rest),
            None => Err(unknown_tensor(self.config, name)),
        }
    }

    fn keep(&mut self, tensor: &Tensor, name: String) {
        let mut shape = tensor.shape.clone();
        // The converter squeezes these.
        if name.ends_with("conv1d.weight") && shape.len() == 2 {
            shape.insert(1, 1);
        } else if name.ends_with("shared_expert_gate.weight") && shape.len() == 1 {
            shape.insert(0, 1);
        }
        self.translated.push(Tensor { name, shape, ..tensor.clone() });
    }

    fn size(&self, field: &str) -> Result<u64> {
        self.config.size(field).map(u64::from)
    }

    fn add_to_layer(&mut self, tensor: &Tensor, index: u32, rest: &str) -> Result<()> {
        let is_hybrid = self.model_type.starts_with("qwen3_5");
        let layer = match index.checked_sub(self.layers).filter(|_| is_hybrid) {
            Some(index) => format!("mtp.layers.{index}"),
            None => format!("model.layers.{index}"),
        };
        let (module, kind) = rest.rsplit_once('.').unwrap_or((rest, ""));
        let named = |module: &str| format!("{layer}.{module}.{kind}");
        let is_recurrent = || self.stored.iter().any(|other| other.name == format!("blk.{index}.ssm_a"));
        match (module, kind) {
            // The model's own serve as well, since every draft is verified.
            ("nextn.embed_tokens" | "nextn.shared_head_head", _) => {}
            ("ssm_a", "") => self.keep(tensor, format!("{layer}.linear_attn.A_log")),
            ("ssm_dt", "bias") => self.keep(tensor, format!("{layer}.linear_attn.dt_bias")),
            (_, kind) if kind != "weight" && kind != "bias" => {
                return Err(unknown_tensor(self.config, &tensor.name));
            }
            ("post_attention_norm", _) if self.model_type == "glm4" => {
                self.keep(tensor, named("post_self_attn_layernorm"))
            }
            ("ffn_up", _) if self.model_type.starts_with("glm") => {
                self.keep(tensor, named("mlp.gate_up_proj"))
            }
            ("attn_qkv", _) if !is_recurrent() => {
                let heads = self.config.size("num_attention_heads")?;
                let keys =
                    u64::from(self.config.size_or("num_key_value_heads", heads)?) * self.size("head_dim")?;
                let queries = tensor.shape[0].saturating_sub(2 * keys);
                let parts = [("q", queries), ("k", keys), ("v", keys)];
                self.part(tensor, parts.map(|(name, rows)| (named(&format!("self_attn.{name}_proj")), rows)))?
            }
            ("attn_qkv_gate", _) => {
                let gates = self.size("linear_num_value_heads")? * self.size("linear_value_head_dim")?;
                let inputs = (named("linear_attn.in_proj_qkv"), tensor.shape[0].saturating_sub(gates));
                self.part(tensor, [inputs, (named("linear_attn.in_proj_z"), gates)])?
            }
            ("ssm_beta_alpha", _) => {
                let heads = self.size("linear_num_value_heads")?;
                self.part(
                    tensor,
                    ["b", "a"].map(|name| (named(&format!("linear_attn.in_proj_{name}")), heads)),
                )?
            }
            ("ffn_gate_exps", "weight") => self.unstack(tensor, &layer, &[0])?,
            ("ffn_up_exps", "weight") => self.unstack(tensor, &layer, &[1])?,
            ("ffn_down_exps", "weight") => self.unstack(tensor, &layer, &[2])?,
            ("ffn_gate_up_exps", "weight") => self.unstack(tensor, &layer, &[0, 1])?,
            _ => {
                let in_head = look_up(&IN_AN_MTP_HEAD, module).map(|own| format!("mtp.{own}.{kind}"));
                let name = look_up(IN_A_LAYER, module).map(named).or(in_head).or_else(|| {
                    // The first Mixtral files have a tensor for each expert.
                    let (matrix, expert) = module.split_once('.')?;
                    let matrix =
                        ["ffn_gate", "ffn_up", "ffn_down"].iter().position(|&known| known == matrix)?;
                    Some(self.expert_name(&layer, expert.parse().ok()?, matrix))
                });
                self.keep(tensor, name.ok_or_else(|| unknown_tensor(self.config, &tensor.name))?)
            }
        }
        Ok(())
    }

    /// `matrix` is 0 for the gate, 1 for the up and 2 for the down projection.
    fn expert_name(&self, layer: &str, expert: u64, matrix: usize) -> String {
        let names = if self.model_type == "mixtral" {
            ["w1", "w3", "w2"]
        } else {
            ["gate_proj", "up_proj", "down_proj"]
        };
        format!("{layer}.mlp.experts.{expert}.{}.weight", names[matrix])
    }

    fn unstack(&mut self, tensor: &Tensor, layer: &str, matrices: &[usize]) -> Result<()> {
        /// Over all layers; no real model comes near.
        const MAX_MATRICES: u64 = 1 << 19;
        let count = self.size("num_experts")?;
        let (&[experts, rows, cols], true) =
            (&tensor.shape[..], self.translated.len() as u64 + count < MAX_MATRICES)
        else {
            return Err(tensor.fault(format_args!("has the shape {:?}, which no experts have", tensor.shape)));
        };
        let each = rows / matrices.len() as u64;
        let parts = (0..count).flat_map(|expert| matrices.iter().map(move |&matrix| (expert, matrix)));
        let parts =
            Vec::from_iter(parts.map(|(expert, matrix)| (self.expert_name(layer, expert, matrix), each)));
        self.part(&Tensor { shape: vec![experts * rows, cols], ..tensor.clone() }, parts)
    }

    /// Into runs of so many rows.
    fn part(&mut self, tensor: &Tensor, parts: impl AsRef<[(String, u64)]>) -> Result<()> {
        let parts = parts.as_ref();
        let total = tensor.shape[0];
        if parts.iter().map(|part| part.1).sum::<u64>() != total {
            return Err(tensor.fault(format_args!("has {total} rows, which the file's own sizes contradict")));
        }
        if tensor.block.is_some() && tensor.shape.len() == 1 {
            return Err(tensor.fault("is a quantized vector"));
        }
        let row_bytes = tensor.span.bytes / total;
        let mut start = 0;
        for (name, rows) in parts {
            let span = tensor.span.slice(start * row_bytes..(start + rows) * row_bytes);
            let shape = [&[*rows], &tensor.shape[1..]].concat();
            self.translated.push(Tensor { name: name.clone(), shape, span, ..*tensor });
            start += rows;
        }
        Ok(())
    }
}
