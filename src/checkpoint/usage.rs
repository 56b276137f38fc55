//! The room that files take.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

/// Files and links, at any depth. No link to a folder is followed.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(folder).into_iter().flatten();
    entries.filter(|entry| !entry.path().is_dir()).map(|entry| entry.into_path()).collect()
}

/// A file counts once, however many links lead to it.
pub fn bytes_of(files: &[PathBuf]) -> u64 {
    let targets = BTreeSet::from_iter(files.iter().filter_map(|file| file.canonicalize().ok()));
    targets.iter().filter_map(|target| Some(target.metadata().ok()?.len())).sum()
}

pub fn bytes_in(folder: &Path) -> u64 {
    bytes_of(&files_in(folder))
}
