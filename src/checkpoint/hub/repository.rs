//! A model's files, in a folder or on the hub.

use std::{
    fs::File,
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
};

use super::{
    address::Address,
    cache::Cache,
    client::{Client, Listing},
    download::Downloader,
    files::{self, Index, names_in, shard_names, shards_with},
    local::local_models,
    options::HubOptions,
    quantizations::{GgufFiles, is_gguf},
    remote::Remote,
    settings::Settings,
    short_names::{full_name, ollama_advice},
};
use crate::{
    checkpoint::reader::Source,
    error::{Error, Result},
};

/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Holdings {
    pub adapter: bool,
    pub model: bool,
}

/// A model's files: a folder, or one commit of a hub repository.
pub struct Repository {
    pub(super) folder: PathBuf,
    remote: Option<Remote>,
    gguf: Option<GgufFiles>,
}

impl Repository {
    /// Opens a folder or a GGUF file, or else an address on the hub. Of that it fetches all but the weights,
    /// so that a model can be refused before any long download.
    pub fn locate(model: &str, options: &HubOptions) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Self::in_folder(path, None);
        }
        if path.exists() {
            return Self::in_file(path);
        }
        if let Some((folder, tag)) = model.rsplit_once(':').filter(|(folder, _)| Path::new(folder).is_dir()) {
            return Self::in_folder(Path::new(folder), Some(tag));
        }
        let settings = Settings::from_environment(options)?;
        if !model.contains(['/', '\\'])
            && !is_gguf(model)
            && !Cache::ids(&settings.cache).iter().any(|id| id == model)
        {
            let downloaded = local_models(&[], options, |_| true)?;
            if let Some(name) = full_name(model, downloaded.iter().map(|local| local.name.as_str()))? {
                return Self::locate(name, options);
            }
            if let Some(advice) = ollama_advice(model) {
                return Err(Error::InvalidInput(advice));
            }
        }
        // Some repositories are named like a file, but a bare name is more likely one.
        let is_file_name = |address: &Address| {
            is_gguf(&address.id)
                && path.parent().is_some_and(|folder| folder.is_dir() || folder == Path::new(""))
        };
        match Address::parse(model, &settings.endpoint).filter(|address| !is_file_name(address)) {
            Some(address) => Self::on_hub(&address, options, settings),
            None => {
                crate::small_file::refuse_dangling(path)?;
                let kind = if is_gguf(model) { "file" } else { "folder" };
                let remedy =
                    "give a model's folder, a GGUF file, or a hub id (OWNER/NAME or OWNER/NAME:QUANT)";
                Err(Error::checkpoint(path, format!("there is no such {kind}; {remedy}")))
            }
        }
    }

    fn in_file(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut start = [0; 4];
        // ollama's files have no ending.
        let has_mark = path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && &start == b"GGUF";
        if !has_mark && !is_gguf(&name) {
            return Err(Error::checkpoint(
                path,
                "this is a file; give the folder that holds it and config.json",
            ));
        }
        let folder = path.parent().unwrap_or(Path::new(""));
        let neighbours = names_in(&Path::new(".").join(folder)).unwrap_or_default();
        Ok(Self {
            folder: folder.to_owned(),
            remote: None,
            gguf: Some(GgufFiles::around(&name, &neighbours)),
        })
    }

    fn in_folder(folder: &Path, tag: Option<&str>) -> Result<Self> {
        let mut names = names_in(folder)?;
        if tag.is_some() || files::unusable(&names).is_some() {
            names = files::names_below(folder)?;
        }
        let gguf = choose(&names, tag, |part| Some(folder.join(part).metadata().ok()?.len()))
            .map_err(|problem| Error::checkpoint(folder, problem))?;
        if gguf.is_some() {
            return Ok(Self { folder: folder.to_owned(), remote: None, gguf });
        }
        let single = folder.join(files::SINGLE_SHARD);
        let omits_single = |index: Index| index.values().all(|file| file != files::SINGLE_SHARD);
        if single.is_file() && shard_names(folder)?.is_some_and(omits_single) {
            tracing::warn!(
                "using the shards that the index names, where transformers would use {}; delete the older",
                single.display()
            );
        }
        Ok(Self { folder: folder.to_owned(), remote: None, gguf })
    }

    pub(super) fn on_hub(address: &Address, options: &HubOptions, settings: Settings) -> Result<Self> {
        let id = &address.id;
        let tag = address.tag.as_deref();
        let revision = options.revision.as_deref().or(address.revision.as_deref()).unwrap_or("main");
        if !files::stays_inside(revision) {
            return Err(Error::InvalidInput(format!("--revision {revision:?} is no branch, tag or commit")));
        }
        let cache = Cache::new(&settings.cache, id);
        let cached = cache.commit(revision);
        let downloader = Downloader { client: Client::new(id, settings), cache, options: options.clone() };
        let (commit, file_names, gguf) =
            match (fetch_small_files(&downloader, revision, tag, cached.is_some()), cached) {
                (Ok((Listing { commit, file_names }, gguf)), cached) => {
                    // Python takes a ref without a snapshot for damage, and a GGUF model has none yet.
                    if cached.is_none() && gguf.is_none() {
                        downloader.cache.remember(revision, &commit)?;
                    }
                    (commit, Some(file_names), gguf)
                }
                (Err(Error::Hub(problem)), Some(commit)) => {
                    if !downloader.client.settings.offline {
                        tracing::warn!("using the cached copy, since it could not be checked: {problem}");
                    }
                    let (commit, gguf) = choose_cached(&downloader.cache, commit, tag, revision == "main")
                        .map_err(|lack| Error::Hub(format!("{problem}; and of {id} in the cache: {lack}")))?;
                    (commit, None, gguf)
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
        Ok(Self { folder, remote: Some(remote), gguf })
    }

    /// An adapter may lie beside the model that it was merged into.
    pub fn holds(&self) -> Result<Holdings> {
        let has = |name: &str| match self.remote.as_ref().and_then(|remote| remote.file_names.as_ref()) {
            Some(names) => names.iter().any(|own| own == name),
            None => self.folder.join(name).is_file(),
        };
        let adapter = self.gguf.is_none() && has(files::ADAPTER_CONFIG);
        Ok(Holdings { adapter, model: !adapter || has(files::SINGLE_SHARD) || self.index()?.is_some() })
    }

    /// If the model is in that format.
    pub fn gguf(&self) -> Option<&GgufFiles> {
        self.gguf.as_ref()
    }

    /// A GGUF file from its start, whether it is downloaded or not.
    pub fn open<'a>(&'a self, file_name: &'a str) -> Result<(Box<dyn Read + 'a>, Source)> {
        let path = self.folder.join(file_name);
        if let Some(remote) = self.remote_only(file_name) {
            let (stream, bytes) = remote.stream(file_name)?;
            return Ok((Box::new(stream), Source::File { path, bytes, modified: None }));
        }
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                crate::small_file::refuse_dangling(&path)?;
                return Err(Error::checkpoint(
                    &path,
                    "this part of a split model is missing; download it beside the others",
                ));
            }
            other => other.map_err(Error::io("open", &path))?,
        };
        let source = Source::file(&path, &file.metadata().map_err(Error::io("read", &path))?);
        Ok((Box::new(file), source))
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
        if let Some(files) = &self.gguf {
            let companions =
                files.towers.iter().chain(&files.mtp_heads).filter(|name| self.folder.join(name).is_file());
            return downloader.repair(commit, &Vec::from_iter(files.parts.iter().chain(companions)));
        }
        // These first, since the index is among them.
        downloader.repair(commit, &files::small_files(file_names))?;
        downloader.repair(commit, &self.weight_files("")?)
    }

    /// Fetches the files that the index names, or else model.safetensors. A folder needs nothing.
    pub fn download_weights(&self) -> Result<()> {
        self.download_tensors("")
    }

    /// Fetches only the files that hold tensors whose names start so.
    pub fn download_tensors(&self, prefix: &str) -> Result<()> {
        match &self.gguf {
            Some(files) => self.download_files(&files.parts),
            None if self.remote.is_some() => self.download_files(&self.weight_files(prefix)?),
            None => Ok(()),
        }
    }

    fn weight_files(&self, prefix: &str) -> Result<Vec<String>> {
        match self.holds()?.model {
            true => Ok(shards_with(self.index()?.as_ref(), prefix)),
            false => Ok(vec![files::ADAPTER_WEIGHTS.into()]),
        }
    }

    pub fn download_files(&self, names: &[String]) -> Result<()> {
        let Some(Remote { downloader, revision, commit, .. }) = &self.remote else { return Ok(()) };
        downloader.fetch(commit, names)?;
        if self.remote.as_ref().is_some_and(|remote| remote.file_names.is_none()) {
            return Ok(());
        }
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

/// The GGUF model among these files, or `None` if it is a safetensors one.
fn choose(
    names: &[String],
    tag: Option<&str>,
    bytes: impl Fn(&String) -> Option<u64>,
) -> Result<Option<GgufFiles>, String> {
    match (tag, files::unusable(names)) {
        (None, None) => Ok(None),
        (None, Some(problem)) if !names.iter().any(|name| is_gguf(name)) => Err(problem),
        _ => GgufFiles::choose(names, tag, |parts| parts.iter().map(&bytes).sum()).map(Some),
    }
}

/// Each quantization lies in the snapshot of the commit at which it was pulled, which `may_be_older`.
fn choose_cached(
    cache: &Cache,
    commit: String,
    tag: Option<&str>,
    may_be_older: bool,
) -> Result<(String, Option<GgufFiles>), String> {
    let choose_in = |commit: String| {
        let snapshot = cache.snapshot(&commit);
        if tag.is_none() && snapshot.join(files::CONFIG).is_file() {
            return Ok((commit, None));
        }
        let names = files::names_below(&snapshot).map_err(|error| error.to_string())?;
        Ok((commit, choose(&names, tag, |part| Some(snapshot.join(part).metadata().ok()?.len()))?))
    };
    choose_in(commit).or_else(|lack| {
        let others = names_in(&cache.snapshot(""))
            .unwrap_or_default()
            .into_iter()
            .filter(|_| may_be_older && tag.is_some());
        others.filter_map(|commit| choose_in(commit).ok()).next().ok_or(lack)
    })
}

/// Returns what the revision now has.
fn fetch_small_files(
    downloader: &Downloader,
    revision: &str,
    tag: Option<&str>,
    is_cached: bool,
) -> Result<(Listing, Option<GgufFiles>)> {
    let list = || downloader.client.list(revision);
    // Without a network, a cached model should start at once.
    let listing =
        if is_cached && !downloader.options.is_patient { list()? } else { downloader.retry(|| 0, list)? };
    let client = &downloader.client;
    let gguf = choose(&listing.file_names, tag, |part| client.describe(&listing.commit, part).ok()?.bytes)
        .map_err(|problem| Error::Unsupported(format!("{}: {problem}", client.id)))?;
    if gguf.is_none() {
        downloader.fetch(&listing.commit, &files::small_files(&listing.file_names))?;
    }
    Ok((listing, gguf))
}
