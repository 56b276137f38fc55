//! The models that lie whole on this machine.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{
    cache::Cache,
    files::{CONFIG, names_below, names_in, shard_names, shards_with},
    options::HubOptions,
    quantizations::{GgufFiles, models_among, stem, tag_of},
    settings::Settings,
};
use crate::{
    error::{Error, Result},
    small_file,
};

#[derive(Clone, Debug)]
pub struct LocalModel {
    /// For others to see.
    pub name: String,
    /// What opens it.
    pub address: String,
    /// Of its weights.
    pub bytes: u64,
    pub modified: SystemTime,
    pub is_gguf: bool,
    /// If that is known without opening it.
    pub context: Option<u32>,
}

impl LocalModel {
    /// `None` if one of its `files` is missing.
    pub fn of(name: String, address: &Path, folder: &Path, files: &[String]) -> Option<Self> {
        let all = files.iter().map(|file| folder.join(file).metadata().ok()).collect::<Option<Vec<_>>>()?;
        Some(Self {
            name,
            address: address.to_str()?.into(),
            bytes: all.iter().map(|metadata| metadata.len()).sum(),
            modified: all.iter().filter_map(|metadata| metadata.modified().ok()).max()?,
            is_gguf: address != folder,
            context: None,
        })
    }
}

/// Those in these folders, and then those in the hub's cache, by name. `runs` says whether a `model_type` does.
pub fn local_models(
    folders: &[PathBuf],
    options: &HubOptions,
    runs: fn(&str) -> bool,
) -> Result<Vec<LocalModel>> {
    let mut models = Vec::new();
    for folder in folders {
        let folder = &folder.canonicalize().map_err(Error::io("read", folder))?;
        for name in names_in(folder)? {
            models.extend(checkpoint(name.clone(), &folder.join(name), runs));
        }
        models.extend(gguf_models(folder, |file, _| stem(file).into()));
    }
    let root = Settings::from_environment(options)?.cache;
    for id in Cache::ids(&root) {
        let cache = Cache::new(&root, &id);
        let latest = cache.commit("main");
        models
            .extend(latest.iter().filter_map(|commit| checkpoint(id.clone(), &cache.snapshot(commit), runs)));
        // Each quantization lies in the snapshot of the commit at which it was pulled.
        for commit in latest.into_iter().chain(names_in(&cache.snapshot("")).unwrap_or_default()) {
            models.extend(gguf_models(&cache.snapshot(&commit), |file, names| {
                format!("{id}:{}", tag_of(file, names))
            }));
        }
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    models.dedup_by(|a, b| a.name == b.name);
    Ok(models)
}

pub fn family_in(folder: &Path) -> Option<String> {
    Some(small_file::read_object(&folder.join(CONFIG)).ok()?.get("model_type")?.as_str()?.into())
}

fn checkpoint(name: String, folder: &Path, runs: fn(&str) -> bool) -> Option<LocalModel> {
    family_in(folder).filter(|family| runs(family))?;
    LocalModel::of(name, folder, folder, &shards_with(shard_names(folder).ok()?.as_ref(), ""))
}

fn gguf_models(folder: &Path, name_of: impl Fn(&str, &[String]) -> String) -> Vec<LocalModel> {
    let names = names_below(folder).unwrap_or_default();
    let model = |file: &String| {
        LocalModel::of(
            name_of(file, &names),
            &folder.join(file),
            folder,
            &GgufFiles::around(file, &names).parts,
        )
    };
    models_among(&names).into_iter().filter_map(model).collect()
}
