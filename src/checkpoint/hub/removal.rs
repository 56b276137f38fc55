//! Removes a repository or one quantization from the cache, and leaves that valid for Python.

use std::{
    collections::BTreeSet,
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
};

use super::{
    address::Address,
    cache::Cache,
    files::{names_below, names_in},
    options::HubOptions,
    quantizations::{GgufFiles, is_companion, models_among, tag_of},
    settings::Settings,
    short_names::full_name,
};
use crate::{
    checkpoint::usage::{bytes_of, files_in},
    error::{Error, Result},
};

pub struct Removal {
    /// In full.
    pub name: String,
    pub bytes: u64,
    /// Of all repositories.
    root: PathBuf,
    cache: Cache,
    /// In the snapshots. `None` for the whole repository.
    files: Option<Vec<PathBuf>>,
}

impl Removal {
    /// `None` if the cache has nothing of that name. Nothing is removed yet.
    pub fn find(name: &str, options: &HubOptions) -> Result<Option<Self>> {
        let Settings { cache: root, endpoint, .. } = Settings::from_environment(options)?;
        let ids = Cache::ids(&root);
        let (id, tag) = match Address::parse(name, &endpoint).filter(|address| ids.contains(&address.id)) {
            Some(Address { id, tag, .. }) => (id, tag),
            None => {
                let (short, tag) =
                    name.split_once(':').map_or((name, None), |(short, tag)| (short, Some(tag.into())));
                let Some(id) = full_name(short, ids.iter().map(String::as_str))? else { return Ok(None) };
                (id.to_owned(), tag)
            }
        };
        let cache = Cache::new(&root, &id);
        if let Ok(target) = fs::read_link(cache.root()) {
            let problem = format!(
                "this is a link to {}, which is not the cache's; remove both by hand",
                target.display()
            );
            return Err(Error::checkpoint(cache.root(), problem));
        }
        let Some(tag) = tag else {
            return Ok(Some(Self {
                name: id,
                bytes: bytes_of(&files_in(cache.root())),
                root,
                cache,
                files: None,
            }));
        };
        let Some((tag, files)) =
            quantization(&cache, &tag).map_err(|problem| Error::Hub(format!("{id}: {problem}")))?
        else {
            return Ok(None);
        };
        let files = Some(files).filter(|files| holds_more_than(&cache, files));
        let bytes = bytes_of(files.as_ref().unwrap_or(&files_in(cache.root())));
        Ok(Some(Self { name: format!("{id}:{tag}"), bytes, root, cache, files }))
    }

    pub fn folder(&self) -> &Path {
        self.cache.root()
    }

    pub fn perform(&self) -> Result<()> {
        let is_held = |lock: &PathBuf| {
            File::open(lock).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
        };
        if files_in(self.cache.locks()).iter().any(is_held) {
            return Err(Error::Hub(format!(
                "another program is downloading into {}; stop it first",
                self.name
            )));
        }
        let contents = targets(self.files.as_ref().unwrap_or(&files_in(self.folder())));
        match &self.files {
            None => fs::remove_dir_all(self.folder()).map_err(Error::io("remove", self.folder()))?,
            Some(files) => {
                // The snapshots' folders stay, since Python takes a ref without one for damage.
                files.iter().try_for_each(|file| remove(file))?;
                let used = targets(&files_in(&self.cache.snapshot("")));
                let is_unused = |blob: &&PathBuf| {
                    blob.canonicalize()
                        .is_ok_and(|content| contents.contains(&content) && !used.contains(&content))
                };
                files_in(&self.cache.blobs()).iter().filter(is_unused).try_for_each(|blob| remove(blob))?;
            }
        }
        contents.iter().try_for_each(|content| self.release_shared(content))
    }

    /// Python keeps large files once for all repositories, each with a list of the links to it.
    fn release_shared(&self, content: &Path) -> Result<()> {
        if self.root.join("blobs").canonicalize().ok().as_deref() != content.ancestors().nth(2) {
            return Ok(());
        }
        let [list, lock] = ["refs", "lock"].map(|ending| content.with_extension(ending));
        let Ok(lock) = File::options().create(true).append(true).open(lock) else { return Ok(()) };
        let Some(links) = lock.try_lock().ok().and_then(|()| fs::read_to_string(&list).ok()) else {
            return Ok(());
        };
        if targets(&Vec::from_iter(links.lines().map(|link| self.root.join(link)))).contains(content) {
            return Ok(());
        }
        remove(content).and_then(|()| remove(&list))
    }
}

/// Its tag in full, and its files in every snapshot.
fn quantization(cache: &Cache, tag: &str) -> Result<Option<(String, Vec<PathBuf>)>, String> {
    let snapshots = Vec::from_iter(
        names_in(&cache.snapshot("")).unwrap_or_default().iter().map(|commit| cache.snapshot(commit)),
    );
    let names =
        BTreeSet::from_iter(snapshots.iter().flat_map(|snapshot| names_below(snapshot).unwrap_or_default()));
    let names = Vec::from_iter(names);
    if models_among(&names).is_empty() {
        return Ok(None);
    }
    let parts = GgufFiles::choose(&names, Some(tag), |_| None)?.parts;
    let files = snapshots.iter().flat_map(|snapshot| parts.iter().map(|part| snapshot.join(part)));
    let files = files.filter(|file| file.symlink_metadata().is_ok()).collect();
    Ok(Some((tag_of(&parts[0], &names).to_owned(), files)))
}

/// A vision tower or an MTP head is of no use without a model.
fn holds_more_than(cache: &Cache, files: &[PathBuf]) -> bool {
    let others = files_in(&cache.snapshot("")).into_iter().filter(|file| !files.contains(file));
    let names =
        Vec::from_iter(others.filter_map(|file| Some(file.file_name()?.to_string_lossy().into_owned())));
    let partial =
        names_in(&cache.blobs()).unwrap_or_default().iter().any(|blob| blob.ends_with(".incomplete"));
    partial || !names.iter().all(|name| is_companion(name))
}

fn targets(files: &[PathBuf]) -> BTreeSet<PathBuf> {
    files.iter().filter_map(|file| file.canonicalize().ok()).collect()
}

fn remove(file: &Path) -> Result<()> {
    fs::remove_file(file).map_err(Error::io("remove", file))
}
