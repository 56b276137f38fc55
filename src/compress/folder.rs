//! A copy's folder. Its marker names each file before that is written, and gives its length once it
//! is safe on disk: so a kill at any moment leaves a folder that says what is ours and what is whole.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    origin::Stamp,
    work::{self, Watcher},
};
use crate::{
    checkpoint::{
        hub::{POOLING_CONFIG, is_named_template, names_in},
        wait_for_lock,
    },
    error::{Error, Result},
    small_file,
};

/// Every later release must go on reading this format.
const FORMAT: u64 = 1;
const MARKER: &str = "sluice.json";
const NEXT_MARKER: &str = "sluice.json.new";
const LOCK: &str = "sluice.lock";

/// All that decides a copy's content.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Inputs {
    pub weights: BTreeMap<String, Stamp>,
    /// A digest of each, the config included.
    pub small_files: BTreeMap<String, String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Marker {
    format: u64,
    /// For people.
    source: String,
    inputs: Inputs,
    /// A digest of which tensor lies in which shard.
    layout: String,
    /// Each with its length, once it is whole.
    files: BTreeMap<String, Option<u64>>,
}

pub struct Folder {
    path: PathBuf,
    marker: Marker,
    /// The system releases it when the process ends, however it does.
    _lock: Option<File>,
}

impl Folder {
    /// Looks, and writes nothing.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), marker: read_marker(&path.join(MARKER))?, _lock: None })
    }

    /// Waits until no other process is writing here.
    pub fn lock(path: &Path, watcher: &Watcher) -> Result<Self> {
        fs::create_dir_all(path).map_err(Error::io("create", path))?;
        let doing = format!("writing {}", path.display());
        let lock = wait_for_lock(&path.join(LOCK), &doing, || watcher.check_interrupt())?;
        Ok(Self { _lock: Some(lock), ..Self::read(path)? })
    }

    /// The model's folder, if this is a copy at all.
    pub fn source(&self) -> Option<&str> {
        (!self.marker.files.is_empty()).then_some(&self.marker.source)
    }

    pub fn is_vacant(path: &Path) -> Result<bool> {
        Ok(names_in(path)?.iter().all(|name| [LOCK, NEXT_MARKER].contains(&name.as_str())))
    }

    pub fn could_resume(&self, inputs: &Inputs) -> bool {
        self.source().is_none() || self.marker.inputs.weights == inputs.weights
    }

    /// Leaves a plain checkpoint.
    pub fn disown(path: &Path) -> Result<()> {
        [MARKER, NEXT_MARKER, LOCK].iter().try_for_each(|name| remove(&path.join(name)))
    }

    /// Removes all that we wrote there, and the folder unless it holds more.
    pub fn remove(path: &Path) -> Result<()> {
        let lock = File::open(path.join(LOCK)).ok();
        if lock.as_ref().is_some_and(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock))) {
            return Err(Error::checkpoint(path, "another program is writing this copy; stop it first"));
        }
        for file in Self::read(path)?.marker.files.keys().map(|name| path.join(name)) {
            remove(&file)?;
            file.parent().map(fs::remove_dir);
        }
        drop(lock);
        Self::disown(path)?;
        fs::remove_dir(path).ok();
        Ok(())
    }

    pub fn is_finished(&self, inputs: &Inputs) -> bool {
        self.marker.inputs == *inputs && self.marker.files.keys().all(|name| self.has(name))
    }

    /// Whether a file is whole.
    pub fn has(&self, name: &str) -> bool {
        let recorded = self.marker.files.get(name).copied().flatten();
        recorded.is_some() && recorded == fs::metadata(self.path.join(name)).ok().map(|file| file.len())
    }

    /// Claims the names, and removes all that we wrote here but whole shards that are still right.
    pub fn begin(&mut self, source: &Path, inputs: Inputs, layout: String, names: &[&str]) -> Result<()> {
        let is_foreign = |name: &&&str| {
            !self.marker.files.contains_key(**name) && fs::symlink_metadata(self.path.join(name)).is_ok()
        };
        if let Some(name) = names.iter().find(is_foreign) {
            let problem =
                "Sluice did not write this file, and needs its name; move it, or use another --shard-dir";
            return Err(Error::checkpoint(&self.path.join(name), problem));
        }
        let resumes = self.marker.inputs.weights == inputs.weights && self.marker.layout == layout;
        if !resumes && self.marker.files.values().any(Option::is_some) {
            tracing::info!("the model has changed, so its compressed copy is replaced");
        }
        let mut files: BTreeMap<_, _> = names.iter().map(|&name| (name.to_owned(), None)).collect();
        for (name, &bytes) in &self.marker.files {
            if resumes && name.ends_with(".safetensors") && self.has(name) {
                files.insert(name.clone(), bytes);
            } else {
                remove(&self.path.join(name))?;
            }
        }
        self.marker = Marker { format: FORMAT, source: source.display().to_string(), inputs, layout, files };
        self.save()
    }

    /// Declares a file whole.
    pub fn record(&mut self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        let bytes = fs::metadata(&path).map_err(Error::io("read", &path))?.len();
        self.marker.files.insert(name.to_owned(), Some(bytes));
        self.save()
    }

    fn save(&self) -> Result<()> {
        let next = self.path.join(NEXT_MARKER);
        let marker = self.path.join(MARKER);
        remove(&next)?;
        work::write_new(&next, &work::json_bytes(&json!(self.marker)))?;
        fs::rename(&next, &marker).map_err(Error::io("write", &marker))
    }
}

fn read_marker(path: &Path) -> Result<Marker> {
    let Some(bytes) = small_file::read(path)? else { return Ok(Marker::default()) };
    let damaged = || Error::checkpoint(path, "this file is damaged; delete its folder to compress again");
    let value: Value = serde_json::from_slice(&bytes).map_err(|_| damaged())?;
    if value["format"].as_u64() > Some(FORMAT) {
        return Err(Error::checkpoint(
            path,
            "a newer Sluice wrote this copy; upgrade, or use another --shard-dir",
        ));
    }
    // These names may be deleted, so none may lead out of the folder.
    let is_plain = |name: &String| !name.starts_with('.') && !name.contains(['/', '\\', ':']);
    let is_ours = |name: &String| is_plain(name) || is_named_template(name) || name == POOLING_CONFIG;
    let is_sound = |marker: &Marker| !marker.files.is_empty() && marker.files.keys().all(is_ours);
    Marker::deserialize(value).ok().filter(is_sound).ok_or_else(damaged)
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.map_err(Error::io("remove", path)),
    }
}
