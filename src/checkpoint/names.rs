//! Gives tensors the names that the families look for, where a writer chose others.

use std::collections::BTreeMap;

use super::{config::Config, tensor::Tensor};
use crate::error::Result;

const HEAD: &str = "lm_head.weight";
const TEXT_ROOT: &str = "model.language_model";

pub fn standardize(tensors: &mut BTreeMap<String, Tensor>, config: &Config) -> Result<()> {
    let nested: Vec<_> = tensors.keys().filter_map(|name| Some((name.clone(), unnested(name)?))).collect();
    for (stored, standard) in nested {
        rename(tensors, &stored, standard);
    }
    // Of two tied tensors safetensors keeps one, which may be the head.
    if is_tied(config)? && tensors.get(HEAD).is_some_and(|head| head.float().is_ok()) {
        let has_norm = |root: &&str| tensors.contains_key(&format!("{root}.norm.weight"));
        if let Some(root) = ["model", TEXT_ROOT].into_iter().find(has_norm) {
            rename(tensors, HEAD, format!("{root}.embed_tokens.weight"));
        }
    }
    Ok(())
}

/// Gemma 3 and Kimi K2.5 have a whole text model under `language_model.`.
/// transformers 5.5 saved Qwen3.5 with `language_model.` repeated, and the tower beneath it.
/// A model for embeddings is saved without the `model.` that a head would bring.
fn unnested(name: &str) -> Option<String> {
    if ["embed_tokens.", "layers.", "norm."].iter().any(|start| name.starts_with(start)) {
        return Some(format!("model.{name}"));
    }
    if let Some(rest) = name.strip_prefix("language_model.") {
        return Some(rest.strip_prefix("model.").map_or(rest.into(), |rest| format!("{TEXT_ROOT}.{rest}")));
    }
    let inner = name.strip_prefix(TEXT_ROOT)?.strip_prefix('.')?;
    let rest = inner.trim_start_matches("language_model.");
    if rest.starts_with("visual.") {
        return Some(format!("model.{rest}"));
    }
    (rest != inner).then(|| format!("{TEXT_ROOT}.{rest}"))
}

fn is_tied(config: &Config) -> Result<bool> {
    let says_so = |config: &Config| config.flag("tie_word_embeddings", false);
    Ok(says_so(config)? || config.section("text_config")?.as_ref().map_or(Ok(false), says_so)?)
}

/// A tensor that has the standard name already keeps it.
fn rename(tensors: &mut BTreeMap<String, Tensor>, stored: &str, standard: String) {
    if !tensors.contains_key(&standard)
        && let Some(tensor) = tensors.remove(stored)
    {
        tensors.insert(standard.clone(), Tensor { name: standard, ..tensor });
    }
}
