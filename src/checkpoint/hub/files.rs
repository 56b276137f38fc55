//! Which of a model's files count, by their names.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use serde::Deserialize;

use crate::{
    error::{Error, Result},
    small_file,
};

pub const CONFIG: &str = "config.json";
pub const SINGLE_SHARD: &str = "model.safetensors";
/// sentence-transformers' two.
pub const MODULES: &str = "modules.json";
pub const POOLING_CONFIG: &str = "1_Pooling/config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// The folder of a model's other chat templates, such as `tool_use.jinja`.
pub const NAMED_TEMPLATES: &str = "additional_chat_templates";
const INDEX: &str = "model.safetensors.index.json";

/// Each tensor's file.
pub type Index = BTreeMap<String, String>;

pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect());
    names.map_err(Error::io("read", folder))
}

/// Also those in its folders, where large quantizations are published.
pub fn names_below(folder: &Path) -> Result<Vec<String>> {
    let mut names = names_in(folder)?;
    for outer in names.clone() {
        let inner = names_in(&folder.join(&outer)).unwrap_or_default();
        names.extend(inner.into_iter().map(|name| format!("{outer}/{name}")));
    }
    Ok(names)
}

/// The folder's index, or `None` if it has none or a stale one.
pub fn shard_names(folder: &Path) -> Result<Option<Index>> {
    current_index(folder, |name| folder.join(name).symlink_metadata().is_ok())
}

/// `has` says whether the model has a file, downloaded or not.
pub fn current_index(folder: &Path, has: impl Fn(&str) -> bool) -> Result<Option<Index>> {
    #[derive(Deserialize)]
    struct IndexFile {
        weight_map: Index,
    }

    let path = folder.join(INDEX);
    let Some(IndexFile { weight_map }) = small_file::read_json(&path)? else { return Ok(None) };
    let shards: BTreeSet<_> = weight_map.values().map(String::as_str).collect();
    if let Some(name) = shards.iter().find(|name| !stays_inside(name) || !name.ends_with(".safetensors")) {
        let problem = format!(
            "it names {name:?}, which is no safetensors file inside the model's folder; get the model from a \
             source that you trust"
        );
        return Err(Error::checkpoint(&path, problem));
    }
    // Saving one file over shards deletes them, but leaves their index.
    let is_stale = has(SINGLE_SHARD) && !shards.contains(SINGLE_SHARD) && !shards.into_iter().all(has);
    Ok((!is_stale).then_some(weight_map))
}

/// The files that hold the tensors whose names start so.
pub fn shards_with(index: Option<&Index>, prefix: &str) -> Vec<String> {
    let Some(index) = index else { return vec![SINGLE_SHARD.to_owned()] };
    let files: BTreeSet<_> =
        index.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, file)| file).collect();
    files.into_iter().cloned().collect()
}

/// Whether a name, joined to a folder, stays inside it on every system. Links are not followed, since
/// the hub's cache is made of them.
pub fn stays_inside(name: &str) -> bool {
    // Windows drops the dots and spaces that end a name.
    !name.contains(['\\', ':', '\0']) && name.split('/').all(|part| !part.trim_matches(['.', ' ']).is_empty())
}

pub fn is_named_template(name: &str) -> bool {
    let is_template = |file: &str| file.ends_with(".jinja") && !file.contains('/');
    stays_inside(name)
        && name.split_once('/').is_some_and(|(folder, file)| folder == NAMED_TEMPLATES && is_template(file))
}

/// Those of a repository's files that are needed besides the weights. The config comes last, so that a
/// snapshot which has it has the others.
pub fn small_files(names: &[String]) -> Vec<&str> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let vocabulary: &[&str] = if has("tokenizer.json") {
        &["tokenizer.json"]
    } else {
        &["tokenizer.model", "qwen.tiktoken", "tiktoken.model"]
    };
    let tokenizer =
        ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"];
    let model = ["generation_config.json", MODULES, POOLING_CONFIG, ADAPTER_CONFIG, INDEX, CONFIG];
    let pictures = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];
    let templates: Vec<_> = names.iter().map(String::as_str).filter(|name| is_named_template(name)).collect();
    [vocabulary, &tokenizer, &templates, &pictures, &model]
        .concat()
        .into_iter()
        .filter(|name| has(name))
        .collect()
}

/// Why a folder or repository with these files is no model that can be run, if it is not.
pub fn unusable(names: &[String]) -> Option<String> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let has_kind = |endings: &[&str]| names.iter().any(|name| endings.iter().any(|end| name.ends_with(end)));
    Some(if has(INDEX) || has(SINGLE_SHARD) {
        if has(CONFIG) {
            return None;
        }
        format!("there is no {CONFIG} beside the weights; download it with them")
    } else if has(ADAPTER_CONFIG) {
        if has(ADAPTER_WEIGHTS) {
            return None;
        }
        format!(
            "this is a PEFT adapter with no {ADAPTER_WEIGHTS}; save it again with `safe_serialization=True`"
        )
    } else if has_kind(&[".safetensors"]) {
        format!(
            "there is neither {SINGLE_SHARD} nor {INDEX} to say which files are the weights; download the index"
        )
    } else if has_kind(&[".bin", ".pth", ".pt", ".bin.index.json"]) {
        "the weights are PyTorch pickles (.bin) only, which can run code when read; use a safetensors copy, \
         or write one with transformers' `save_pretrained`"
            .into()
    } else {
        format!(
            "there are no weights here; a model has {CONFIG} and {SINGLE_SHARD}, or shards with an index, or is a .gguf file"
        )
    })
}
