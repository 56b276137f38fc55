//! The compressed copies that are kept for later runs.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::folder::Folder;
use crate::{
    checkpoint::{hub::names_in, usage::bytes_in},
    error::Result,
    system,
};

#[derive(Serialize)]
pub struct KeptCopy {
    pub name: String,
    pub bytes: u64,
    pub folder: String,
    /// The folder of the model that it was made from.
    pub source: String,
}

/// Where they are.
pub fn copies_folder(shard_dir: Option<&Path>) -> Option<PathBuf> {
    shard_dir.map(Path::to_owned).or_else(|| Some(system::cache_folder()?.join("compressed")))
}

pub fn kept_copies(shard_dir: Option<&Path>) -> Vec<KeptCopy> {
    let Some(root) = copies_folder(shard_dir) else { return Vec::new() };
    let mut names = names_in(&root).unwrap_or_default();
    names.sort();
    let copy = |name: String| {
        let folder = root.join(&name);
        let source = Folder::read(&folder).ok()?.source()?.to_owned();
        Some(KeptCopy { name, bytes: bytes_in(&folder), folder: folder.to_str()?.into(), source })
    };
    names.into_iter().filter_map(copy).collect()
}

impl KeptCopy {
    pub fn remove(&self) -> Result<()> {
        Folder::remove(Path::new(&self.folder))
    }
}
