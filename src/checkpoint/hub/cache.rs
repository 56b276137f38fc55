//! One repository's part of the cache, in the layout that Python's `huggingface_hub` uses:
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG               a file's content
//! models--OWNER--NAME/snapshots/COMMIT/FILE    a link to a blob
//! models--OWNER--NAME/refs/REVISION            the commit of a branch or tag
//! .locks/models--OWNER--NAME/ETAG.lock         held while a blob is written
//! ```

use std::{
    fs, io,
    path::{Path, PathBuf},
};

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;

use super::{
    client::is_commit,
    files::{CONFIG, names_below, names_in},
    quantizations::is_gguf,
};
use crate::error::{Error, Result};

pub struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    /// Those of the repositories in a cache, in order.
    pub fn ids(cache: &Path) -> Vec<String> {
        let names = names_in(cache).unwrap_or_default();
        let mut ids = Vec::from_iter(
            names.iter().filter_map(|name| Some(name.strip_prefix("models--")?.replace("--", "/"))),
        );
        ids.sort();
        ids
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn locks(&self) -> &Path {
        &self.locks
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn blobs(&self) -> PathBuf {
        self.root.join("blobs")
    }

    pub fn lock_path(&self, etag: &str) -> PathBuf {
        self.locks.join(format!("{etag}.lock"))
    }

    /// The commit that a revision had when it was last fetched, if its snapshot is still there.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let stored = fs::read_to_string(self.root.join("refs").join(revision));
        let commit = stored.as_deref().unwrap_or(revision).trim();
        let has_model = |names: Vec<String>| names.iter().any(|name| is_gguf(name));
        let snapshot = self.snapshot(commit);
        let is_there = || snapshot.join(CONFIG).is_file() || names_below(&snapshot).is_ok_and(has_model);
        (is_commit(commit) && is_there()).then(|| commit.to_owned())
    }

    /// Writes nothing if nothing changes, so that a cache may be read-only.
    pub fn remember(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit || self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.root.join("refs").join(revision);
        create_parent(&path)?;
        fs::write(&path, commit).map_err(Error::io("write", &path))
    }

    /// Shows a blob in a snapshot. `is_new` says that no other snapshot can be using it.
    pub fn link(&self, etag: &str, commit: &str, name: &str, is_new: bool) -> Result<()> {
        self.link_with(etag, commit, name, is_new, |target, link| symlink(target, link))
    }

    fn link_with(
        &self,
        etag: &str,
        commit: &str,
        name: &str,
        is_new: bool,
        symlink: fn(&Path, &Path) -> io::Result<()>,
    ) -> Result<()> {
        let blob = self.blobs().join(etag);
        let link = self.snapshot(commit).join(name);
        create_parent(&link)?;
        if link.symlink_metadata().is_ok() {
            fs::remove_file(&link).map_err(Error::io("replace", &link))?;
        }
        let target: PathBuf = name.split('/').map(|_| "..").chain(["..", "blobs", etag]).collect();
        // Windows grants links only in developer mode. Python then keeps the file itself in the snapshot.
        // A link can also lead nowhere: Windows may follow none on a share, and Wine pretends.
        symlink(&target, &link)
            .and_then(|()| fs::metadata(&link).map(drop))
            .or_else(|_| if is_new { fs::rename(&blob, &link) } else { copy_whole(&blob, &link) })
            .map_err(Error::io("create", &link))
    }
}

/// An interrupted copy must not pass for the file.
fn copy_whole(from: &Path, to: &Path) -> io::Result<()> {
    let partial = from.with_extension("incomplete");
    fs::copy(from, &partial)?;
    fs::rename(partial, to)
}

pub fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::io("create", parent)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_links_a_new_blob_moves_and_a_shared_one_is_copied() {
        let refused = |_: &Path, _: &Path| Err(io::ErrorKind::PermissionDenied.into());
        let pretended = |_: &Path, _: &Path| Ok(());
        let broken = |_: &Path, link: &Path| symlink("nowhere", link);
        for symlink in [refused, pretended, broken] {
            let folder = tempfile::tempdir().unwrap();
            let cache = Cache::new(folder.path(), "owner/model");
            fs::create_dir_all(cache.blobs()).unwrap();
            fs::write(cache.blobs().join("abc"), "content").unwrap();
            for (commit, is_new) in [("first", false), ("second", true)] {
                cache.link_with("abc", commit, "file", is_new, symlink).unwrap();
                assert_eq!(fs::read_to_string(cache.snapshot(commit).join("file")).unwrap(), "content");
                assert_eq!(fs::read_dir(cache.blobs()).unwrap().count(), usize::from(!is_new));
            }
        }
    }
}
