//! All that the hub's cache holds of models, whether it runs or not.

use std::path::PathBuf;

use serde::Serialize;

use super::{
    cache::Cache,
    files::{ADAPTER_WEIGHTS, CONFIG},
    local::{family_in, local_models},
    options::HubOptions,
    quantizations::is_gguf,
    settings::Settings,
};
use crate::{
    checkpoint::usage::{bytes_of, files_in},
    error::Result,
    size::MIB,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ready,
    Adapter,
    /// Some of its weights are missing.
    Incomplete,
    /// Files beside a repository's GGUF models, or a model that Sluice does not run.
    Other,
}

#[derive(Serialize)]
pub struct Download {
    pub name: String,
    pub state: State,
    pub bytes: u64,
    pub folder: String,
}

/// By name. `runs` says whether a `model_type` does.
pub fn downloads(options: &HubOptions, runs: fn(&str) -> bool) -> Result<Vec<Download>> {
    let root = Settings::from_environment(options)?.cache;
    let ready = local_models(&[], options, runs)?;
    let mut all = Vec::new();
    for id in Cache::ids(&root) {
        let cache = Cache::new(&root, &id);
        let files = files_in(cache.root());
        let entry = |name: &str, state, bytes| Download {
            name: name.into(),
            state,
            bytes,
            folder: cache.root().to_string_lossy().into(),
        };
        let tagged = format!("{id}:");
        let quantizations = Vec::from_iter(ready.iter().filter(|model| model.name.starts_with(&tagged)));
        let other_bytes =
            bytes_of(&files).saturating_sub(quantizations.iter().map(|model| model.bytes).sum());
        if ready.iter().any(|model| model.name == id) {
            all.push(entry(&id, State::Ready, other_bytes));
        } else if quantizations.is_empty() || other_bytes > MIB {
            all.push(entry(&id, state_of(&files, quantizations.is_empty(), runs), other_bytes));
        }
        all.extend(quantizations.iter().map(|model| entry(&model.name, State::Ready, model.bytes)));
    }
    Ok(all)
}

fn state_of(files: &[PathBuf], has_no_model: bool, runs: fn(&str) -> bool) -> State {
    let is_partial = |file: &PathBuf| file.extension().is_some_and(|ending| ending == "incomplete");
    let starts_a_model = |file: &PathBuf| {
        is_gguf(&file.to_string_lossy())
            || file.ends_with(CONFIG) && file.parent().and_then(family_in).is_some_and(|family| runs(&family))
    };
    if files.iter().any(|file| file.ends_with(ADAPTER_WEIGHTS)) {
        State::Adapter
    } else if files.iter().any(|file| is_partial(file) || has_no_model && starts_a_model(file)) {
        State::Incomplete
    } else {
        State::Other
    }
}
