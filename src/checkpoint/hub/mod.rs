//! Finds a model in a folder or on the Hugging Face hub, and downloads what it needs.

mod cache;
mod client;
mod digest;
mod download;
mod files;
mod options;
mod proxy;
mod refusal;
mod settings;

#[cfg(test)]
mod mock;
#[cfg(test)]
mod mock_proxy;
#[cfg(test)]
mod tests;

use std::{
    io::Read,
    path::{Path, PathBuf},
};

pub use cache::create_parent;
pub use files::{Index, NAMED_TEMPLATES, is_named_template, names_in, shard_names, shards_with};
pub use options::HubOptions;

use self::{
    cache::Cache,
    client::{Client, Listing},
    download::Downloader,
    settings::Settings,
};
use crate::error::{Error, Result};

/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A model's files: a folder, or one commit of a hub repository.
pub struct Repository {
    folder: PathBuf,
    remote: Option<Remote>,
}

struct Remote {
    downloader: Downloader,
    revision: String,
    commit: String,
    /// `None` if the hub could not be asked.
    file_names: Option<Vec<String>>,
}

impl Repository {
    /// Opens a folder, or else a hub id. Of that it fetches all but the weights, so that a model can be
    /// refused before any long download.
    pub fn locate(model: &str, options: &HubOptions) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            Self::in_folder(path)
        } else if path.extension().is_some_and(|extension| extension == "gguf") {
            Err(Error::checkpoint(path, format!("this is a GGUF file; {}", files::GGUF_REMEDY)))
        } else if path.exists() {
            Err(Error::checkpoint(path, "this is a file; give the folder that holds it and config.json"))
        } else if is_hub_id(model) {
            Self::on_hub(model, options, Settings::from_environment(options)?)
        } else {
            Err(Error::checkpoint(
                path,
                "there is no such folder; give a model's folder, or a hub id (OWNER/NAME)",
            ))
        }
    }

    fn in_folder(folder: &Path) -> Result<Self> {
        if let Some(problem) = files::unusable(&names_in(folder)?) {
            return Err(Error::checkpoint(folder, problem));
        }
        let single = folder.join(files::SINGLE_SHARD);
        let omits_single = |index: Index| index.values().all(|file| file != files::SINGLE_SHARD);
        if single.is_file() && shard_names(folder)?.is_some_and(omits_single) {
            tracing::warn!(
                "using the shards that the index names, where transformers would use {}; delete the older",
                single.display()
            );
        }
        Ok(Self { folder: folder.to_owned(), remote: None })
    }

    fn on_hub(id: &str, options: &HubOptions, settings: Settings) -> Result<Self> {
        let revision = options.revision.as_deref().unwrap_or("main");
        if !files::stays_inside(revision) {
            return Err(Error::InvalidInput(format!("--revision {revision:?} is no branch, tag or commit")));
        }
        let cache = Cache::new(&settings.cache, id);
        let cached = cache.commit(revision);
        let downloader = Downloader { client: Client::new(id, settings), cache, options: options.clone() };
        let (commit, file_names) = match (fetch_small_files(&downloader, revision, cached.is_some()), cached)
        {
            (Ok(Listing { commit, file_names }), cached) => {
                if cached.is_none() {
                    downloader.cache.remember(revision, &commit)?;
                }
                (commit, Some(file_names))
            }
            (Err(Error::Hub(problem)), Some(commit)) => {
                if !downloader.client.settings.offline {
                    tracing::warn!("using the cached copy, since it could not be checked: {problem}");
                }
                (commit, None)
            }
            // `models/lama` is a well-formed id, but beside a folder `models` more likely a slip.
            (Err(Error::Hub(problem)), None) if Path::new(id).parent().is_some_and(Path::is_dir) => {
                return Err(Error::checkpoint(
                    Path::new(id),
                    format!("there is no such folder (as a hub id: {problem})"),
                ));
            }
            (Err(error), _) => return Err(error),
        };
        let folder = downloader.cache.snapshot(&commit);
        let remote = Remote { downloader, revision: revision.to_owned(), commit, file_names };
        Ok(Self { folder, remote: Some(remote) })
    }

    /// The local folder, or the snapshot in the cache.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Like [`shard_names`], but counts files that are still on the hub.
    pub fn index(&self) -> Result<Option<Index>> {
        match self.remote.as_ref().and_then(|remote| remote.file_names.as_ref()) {
            Some(names) => {
                files::current_index(&self.folder, |wanted| names.iter().any(|name| name == wanted))
            }
            None => shard_names(&self.folder),
        }
    }

    /// Checks each file that a run needs against the hub's digest, and fetches those that differ or lack.
    pub fn verify(&self) -> Result<()> {
        let Some(Remote { downloader, commit, file_names, .. }) = &self.remote else {
            return Err(Error::checkpoint(&self.folder, "a folder has no digests to verify; give a hub id"));
        };
        let Some(file_names) = file_names else {
            return Err(Error::Hub(format!(
                "cannot verify {} without the hub's digests; go online, without --offline and HF_HUB_OFFLINE",
                downloader.client.id
            )));
        };
        // These first, since the index is among them.
        downloader.repair(commit, &files::small_files(file_names))?;
        downloader.repair(commit, &shards_with(self.index()?.as_ref(), ""))
    }

    /// Fetches the files that the index names, or else model.safetensors. A folder needs nothing.
    pub fn download_weights(&self) -> Result<()> {
        self.download_tensors("")
    }

    /// Fetches only the files that hold tensors whose names start so.
    pub fn download_tensors(&self, prefix: &str) -> Result<()> {
        let Some(Remote { downloader, revision, commit, .. }) = &self.remote else { return Ok(()) };
        downloader.fetch(commit, &shards_with(self.index()?.as_ref(), prefix))?;
        // Only now, so that until a new commit is whole the old one still runs offline.
        downloader.cache.remember(revision, commit)
    }

    /// The JSON header and the whole length of a safetensors file that is not downloaded yet, or `None`
    /// for one that is to be read from [`folder`](Self::folder).
    pub fn weight_header(&self, file_name: &str) -> Result<Option<(Vec<u8>, u64)>> {
        let Some(remote) = self.remote_only(file_name) else { return Ok(None) };
        let (prefix, file_bytes) = remote.read(file_name, 0, 8)?;
        let header_bytes = prefix.try_into().map_or(u64::MAX, u64::from_le_bytes);
        if header_bytes > MAX_HEADER_BYTES.min(file_bytes.saturating_sub(8)) {
            let id = &remote.downloader.client.id;
            return Err(Error::Hub(format!(
                "{file_name} of {id} is no safetensors file; try another --revision"
            )));
        }
        Ok(Some((remote.read(file_name, 8, header_bytes as usize)?.0, file_bytes)))
    }

    fn remote_only(&self, file_name: &str) -> Option<&Remote> {
        self.remote.as_ref().filter(|_| !self.folder.join(file_name).is_file())
    }
}

impl Remote {
    /// Up to `len` bytes of a file, and its whole length.
    fn read(&self, file_name: &str, offset: u64, len: usize) -> Result<(Vec<u8>, u64)> {
        let client = &self.downloader.client;
        // HTTP has no empty range.
        let start = offset.min(u64::MAX - 1);
        let range = start..start.saturating_add(len.max(1) as u64);
        self.downloader.retry(
            || 0,
            || {
                let (body, file_bytes) = client.open(&self.commit, file_name, range.clone())?;
                let mut bytes = Vec::new();
                body.take(len as u64).read_to_end(&mut bytes).map_err(|cause| client.lost(cause))?;
                let file_bytes = match file_bytes {
                    Some(file_bytes) => Some(file_bytes),
                    None => client.describe(&self.commit, file_name)?.bytes,
                };
                Ok((bytes, file_bytes.ok_or_else(|| client.nonsense(&format!("size of {file_name}")))?))
            },
        )
    }
}

/// Returns what the revision now has.
fn fetch_small_files(downloader: &Downloader, revision: &str, is_cached: bool) -> Result<Listing> {
    let list = || downloader.client.list(revision);
    // Without a network, a cached model should start at once.
    let listing =
        if is_cached && !downloader.options.is_patient { list()? } else { downloader.retry(|| 0, list)? };
    if let Some(problem) = files::unusable(&listing.file_names) {
        return Err(Error::Unsupported(format!("{}: {problem}", downloader.client.id)));
    }
    downloader.fetch(&listing.commit, &files::small_files(&listing.file_names))?;
    Ok(listing)
}

/// The hub's rule for `OWNER/NAME`, or the bare `NAME` of its oldest models.
fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        (1..=96).contains(&part.len())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && part.trim_matches(['-', '.']) == part
    };
    model.split('/').count() <= 2 && model.split('/').all(is_name) && !model.contains("--")
}
