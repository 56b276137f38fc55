//! The cache's files. Each is whole or absent, proves its own content, and is written behind the engine's back.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::mpsc::{SyncSender, sync_channel},
    thread::JoinHandle,
    time::{Duration, SystemTime},
};

use super::names::Name;
use crate::error::{Error, Result};

/// With the format's version.
const MARK: &[u8; 16] = b"sluice prompt 1\n";
const HEADER_BYTES: usize = MARK.len() + size_of::<Name>() + size_of::<u32>();
const PARTIAL: [&str; 2] = ["sluice-", ".partial"];
/// A partial file that is so old has lost its writer.
const ABANDONED: Duration = Duration::from_secs(600);
/// Bounds the memory of what waits to be written.
const QUEUE: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A block's keys and values, in the layers that keep all of them.
    Pages,
    /// What the other layers need to go on after a block: their windows and recurrent states.
    State,
}

enum Task {
    MakeRoom(u64),
    Write(PathBuf, Name, Vec<u8>),
    /// Those that come first are kept longest, since the others are useless without them.
    Touch(Vec<PathBuf>),
}

pub struct Folder {
    path: PathBuf,
    pub most_bytes: u64,
    writer: Option<(SyncSender<Task>, JoinHandle<()>)>,
}

impl Folder {
    pub fn open(path: &Path, most_bytes: u64) -> Result<Self> {
        let is_writable = create_private(path).and_then(|()| tempfile::tempfile_in(path));
        is_writable.map_err(Error::io("keep a prompt cache in", path))?;
        let (sender, tasks) = sync_channel(QUEUE);
        let folder = path.to_owned();
        let writer = std::thread::spawn(move || {
            let mut has_warned = false;
            for task in [Task::MakeRoom(0)].into_iter().chain(tasks) {
                if let Err(cause) = perform(task, &folder, most_bytes)
                    && !std::mem::replace(&mut has_warned, true)
                {
                    tracing::warn!("cannot write to the prompt cache in {}: {cause}", folder.display());
                }
            }
        });
        Ok(Self { path: path.to_owned(), most_bytes, writer: Some((sender, writer)) })
    }

    pub fn file_bytes(content_bytes: u64) -> u64 {
        HEADER_BYTES as u64 + content_bytes
    }

    fn path_of(&self, name: &Name, kind: Kind) -> PathBuf {
        let stem = String::from_iter(name.iter().map(|byte| format!("{byte:02x}")));
        self.path.join(stem).with_extension(if kind == Kind::Pages { "pages" } else { "state" })
    }

    pub fn has(&self, name: &Name, kind: Kind) -> bool {
        self.path_of(name, kind).is_file()
    }

    /// A file that is not what its name promises is removed.
    pub fn read(&self, name: &Name, kind: Kind, bytes: u64) -> Option<Vec<u8>> {
        let path = self.path_of(name, kind);
        let (mut start, mut content) = ([0; HEADER_BYTES], vec![0; bytes as usize]);
        let read = File::open(&path)
            .and_then(|mut file| file.read_exact(&mut start).and_then(|()| file.read_exact(&mut content)));
        if read.is_ok() && start[..] == header(name, &content) {
            return Some(content);
        }
        fs::remove_file(path).ok();
        None
    }

    pub fn remove(&self, names: &[Name]) {
        for name in names {
            for kind in [Kind::Pages, Kind::State] {
                fs::remove_file(self.path_of(name, kind)).ok();
            }
        }
    }

    pub fn make_room(&self, bytes: u64) {
        self.send(Task::MakeRoom(bytes));
    }

    pub fn write(&self, name: &Name, kind: Kind, content: Vec<u8>) {
        self.send(Task::Write(self.path_of(name, kind), *name, content));
    }

    /// Marks all that is stored of a sequence as just used.
    pub fn touch(&self, names: &[Name]) {
        let paths =
            names.iter().flat_map(|name| [Kind::Pages, Kind::State].map(|kind| self.path_of(name, kind)));
        self.send(Task::Touch(paths.collect()));
    }

    fn send(&self, task: Task) {
        self.writer.as_ref().map(|(sender, _)| sender.send(task).ok());
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if let Some((sender, writer)) = self.writer.take() {
            drop(sender);
            writer.join().ok();
        }
    }
}

fn create_private(folder: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)
}

fn header(name: &Name, content: &[u8]) -> Vec<u8> {
    [&MARK[..], name, &crc32fast::hash(content).to_le_bytes()].concat()
}

fn perform(task: Task, folder: &Path, most_bytes: u64) -> io::Result<()> {
    // The user may have deleted it.
    create_private(folder)?;
    match task {
        Task::MakeRoom(bytes) => trim(folder, most_bytes.saturating_sub(bytes)),
        Task::Write(path, name, content) => {
            // Only its owner can read such a file.
            let mut file =
                tempfile::Builder::new().prefix(PARTIAL[0]).suffix(PARTIAL[1]).tempfile_in(folder)?;
            file.write_all(&header(&name, &content))?;
            file.write_all(&content)?;
            file.persist(path).map(drop).map_err(|failure| failure.error)
        }
        Task::Touch(paths) => {
            let now = SystemTime::now();
            for (path, place) in paths.iter().zip(0..) {
                let Ok(file) = File::options().write(true).open(path) else { continue };
                file.set_modified(now - Duration::from_micros(place))?;
            }
            Ok(())
        }
    }
}

/// Removes the least recently used of the cache's own files. The folder may hold others.
fn trim(folder: &Path, most_bytes: u64) -> io::Result<()> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let Ok(metadata) = entry.metadata() else { continue };
        let is_digest = |stem: &str| stem.len() == 64 && stem.bytes().all(|byte| byte.is_ascii_hexdigit());
        if name.strip_suffix(".pages").or(name.strip_suffix(".state")).is_some_and(is_digest) {
            entries.push((metadata.modified()?, metadata.len(), entry.path()));
        } else if name.starts_with(PARTIAL[0])
            && name.ends_with(PARTIAL[1])
            && metadata.modified()?.elapsed().is_ok_and(|age| age > ABANDONED)
        {
            fs::remove_file(entry.path()).ok();
        }
    }
    entries.sort();
    let mut total: u64 = entries.iter().map(|entry| entry.1).sum();
    for (_, bytes, path) in entries {
        if total > most_bytes {
            // Another process may have been quicker.
            fs::remove_file(path).ok();
            total -= bytes;
        }
    }
    Ok(())
}
