//! Gives a GGUF file's tensors transformers' names, and parts those that the converter stacked.

use super::name_tables::{GEMMA_PARAMETERS, IN_AN_MTP_HEAD, OUTSIDE_LAYERS, PARAMETERS, modules_of};
use crate::{
    checkpoint::{config::Config, tensor::Tensor},
    error::{Error, Result},
};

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
        if let Some(own) = look_up(OUTSIDE_LAYERS, name) {
            let own = match self.config.get::<[u64; 1]>("ple_layer_ids").ok().flatten() {
                Some([after]) if name.starts_with("per_layer") => {
                    format!("model.layers.{}.ple.ple_embedding.ngram_embedding.weight", after - 1)
                }
                _ => own.into(),
            };
            self.keep(tensor, own);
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
        let runs_mtp_head = self.model_type.starts_with("qwen3_5") || self.model_type == "qwen3_next";
        let mtp_layers = self.config.get("num_nextn_predict_layers")?.unwrap_or(0);
        let layer = match index.checked_sub(self.layers) {
            Some(index) if runs_mtp_head => format!("mtp.layers.{index}"),
            Some(index) if index < mtp_layers => return Ok(()),
            _ => format!("model.layers.{index}"),
        };
        let of_gemma = look_up(GEMMA_PARAMETERS, rest).filter(|_| self.model_type == "gemma4_text");
        if let Some(own) = look_up(PARAMETERS, rest).or(of_gemma) {
            self.keep(tensor, format!("{layer}.{own}"));
            return Ok(());
        }
        let (module, kind) = rest.rsplit_once('.').unwrap_or((rest, ""));
        let named = |module: &str| format!("{layer}.{module}.{kind}");
        let has =
            |sibling: &str| self.stored.iter().any(|other| other.name == format!("blk.{index}.{sibling}"));
        match (module, kind) {
            // The model's own serve as well, since every draft is verified.
            ("nextn.embed_tokens" | "nextn.shared_head_head", _) => {}
            (_, kind) if kind != "weight" && kind != "bias" => {
                return Err(unknown_tensor(self.config, &tensor.name));
            }
            // Some files of latent attention hold both its parts and the whole.
            ("attn_kv_b", _) if has("attn_k_b.weight") => {}
            ("hc_attn_down_inject" | "hc_ffn_down_inject", _) => {
                let block = if module.starts_with("hc_attn") { "attn" } else { "mlp" };
                let parts = [
                    ("input_mix_weight_down", self.size("hc_lowrank")?),
                    ("block_inject_weight", self.size("hc_count")?),
                ];
                self.part(
                    tensor,
                    parts.map(|(name, rows)| (named(&format!("{block}_hyper_connection.{name}")), rows)),
                )?
            }
            ("attn_qkv", _) if self.model_type != "phi3" && !has("ssm_a") => {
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
                let in_head = look_up(IN_AN_MTP_HEAD, module).map(|own| format!("mtp.{own}.{kind}"));
                let in_layer =
                    modules_of(&self.model_type).into_iter().find_map(|table| look_up(table, module));
                let name = in_layer.map(named).or(in_head).or_else(|| {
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
        let module = if self.model_type == "gemma4_text" { "experts" } else { "mlp.experts" };
        format!("{layer}.{module}.{expert}.{}.weight", names[matrix])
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
