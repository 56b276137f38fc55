//! Brings files of one commit into the cache, resuming whatever was begun, and names them once checked.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    cache::{Cache, create_parent},
    client::{Client, RemoteFile},
    digest,
    options::HubOptions,
    refusal::Failure,
};
use crate::{
    checkpoint::lock::wait_for_lock,
    error::{Error, Result},
    size::Size,
};

/// Tries in a row that may bring nothing before a download is given up.
const FRUITLESS_TRIES: usize = 4;
/// The hub counts requests over five minutes. A longer wait is left to the user.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(100);
const BAR: &str = "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";

pub struct Downloader {
    pub client: Client,
    pub cache: Cache,
    pub options: HubOptions,
}

impl Downloader {
    /// Fetches, in order, those of the files that the commit's snapshot lacks.
    pub fn fetch(&self, commit: &str, names: &[impl AsRef<str>]) -> Result<()> {
        let snapshot = self.cache.snapshot(commit);
        let missing = names.iter().filter(|name| !snapshot.join(name.as_ref()).is_file());
        self.bring(commit, &self.describe(commit, missing)?)
    }

    /// Also hashes those that it has, and replaces any that are damaged.
    pub fn repair(&self, commit: &str, names: &[impl AsRef<str>]) -> Result<()> {
        let files = self.describe(commit, names.iter())?;
        for file in files.iter().filter(|file| !digest::is_digest(&file.etag)) {
            tracing::warn!("the hub gives no digest of {}, so its content cannot be verified", file.name);
        }
        self.bring(commit, &files)
    }

    fn describe(
        &self,
        commit: &str,
        names: impl Iterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<RemoteFile>> {
        names.map(|name| self.retry(|| 0, || self.client.describe(commit, name.as_ref()))).collect()
    }

    fn bring(&self, commit: &str, files: &[RemoteFile]) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let needed_bytes =
            files.iter().map(|file| self.bytes_to_fetch(commit, file)).fold(0, u64::saturating_add);
        self.check_space(needed_bytes)?;
        let bar = if self.options.progress { ProgressBar::new(needed_bytes) } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        files.iter().try_for_each(|file| self.fetch_one(commit, file, &bar))
    }

    /// Repeats `attempt` after passing failures, for as long as `progress` keeps growing.
    pub fn retry<T>(
        &self,
        progress: impl Fn() -> u64,
        attempt: impl Fn() -> Result<T, Failure>,
    ) -> Result<T> {
        let mut fruitless = 0;
        loop {
            self.check_interrupt()?;
            let before = progress();
            let outcome = attempt();
            fruitless = if progress() > before { 0 } else { fruitless + 1 };
            let backoff = self.client.settings.retry_pause * fruitless as u32;
            let wait = match outcome {
                Err(Failure::Passing(cause)) if fruitless < FRUITLESS_TRIES => {
                    tracing::info!("{cause}; retrying");
                    backoff
                }
                Err(Failure::Busy { cause, wait }) if fruitless < FRUITLESS_TRIES && wait <= LONGEST_WAIT => {
                    tracing::warn!("{cause}; waiting {} seconds, as it asks", wait.as_secs());
                    wait + backoff
                }
                other => return Ok(other?),
            };
            self.pause(wait)?;
        }
    }

    fn fetch_one(&self, commit: &str, file: &RemoteFile, bar: &ProgressBar) -> Result<()> {
        let _lock = self.lock(file)?;
        // Whoever held the lock may have done the work.
        let named = self.cache.snapshot(commit).join(&file.name);
        if self.is_sound(&named, file, bar)? {
            return Ok(());
        }
        // Python takes a repository without a snapshot for damage, should this be interrupted.
        create_parent(&named)?;
        let (blob, partial) = self.paths(file);
        let is_new = !blob.is_file();
        if !self.is_sound(&blob, file, bar)? {
            if !is_new || named.is_file() {
                tracing::warn!("the cached {} is damaged; downloading it again", file.name);
                bar.inc_length(file.bytes.unwrap_or(0));
            }
            self.download(commit, file, &partial, bar)?;
            fs::rename(&partial, &blob).map_err(Error::io("create", &blob))?;
        }
        self.cache.link(&file.etag, commit, &file.name, is_new)
    }

    /// The second try starts from nothing, since the fault may lie in what an earlier run left.
    fn download(&self, commit: &str, file: &RemoteFile, partial: &Path, bar: &ProgressBar) -> Result<()> {
        for is_last_try in [false, true] {
            bar.set_message(file.name.escape_debug().to_string());
            self.retry(|| length(partial), || self.append_rest(commit, file, partial, bar))?;
            if self.is_sound(partial, file, bar)? {
                return Ok(());
            }
            fs::remove_file(partial).map_err(Error::io("remove", partial))?;
            if !is_last_try {
                tracing::warn!("{} does not match the hub's digest; downloading it again", file.name);
                bar.inc_length(file.bytes.unwrap_or(0));
            }
        }
        Err(Error::Hub(format!(
            "{} of {} twice arrived unlike the hub's digest of it; check HF_ENDPOINT, any proxy, and the disk",
            file.name, self.client.id
        )))
    }

    fn is_sound(&self, path: &Path, file: &RemoteFile, bar: &ProgressBar) -> Result<bool> {
        if !path.is_file() || file.bytes.is_some_and(|bytes| bytes != length(path)) {
            return Ok(false);
        }
        bar.set_message(format!("checking {}", file.name.escape_debug()));
        Ok(!digest::is_digest(&file.etag) || digest::matches(path, &file.etag, || self.check_interrupt())?)
    }

    fn append_rest(
        &self,
        commit: &str,
        file: &RemoteFile,
        path: &Path,
        bar: &ProgressBar,
    ) -> Result<(), Failure> {
        let end = file.bytes.unwrap_or(u64::MAX);
        if length(path) > end {
            fs::remove_file(path).map_err(Error::io("remove", path))?;
        }
        // Not in append mode: where there are no locks, two programs then write the same bytes in the same places.
        let output = File::options().create(true).truncate(false).write(true).open(path);
        let mut output = output.map_err(Error::io("write", path))?;
        let mut done = output.seek(SeekFrom::End(0)).map_err(Error::io("write", path))?;
        if done < end {
            let (mut body, file_bytes) = self.client.open(commit, &file.name, done..end)?;
            if file_bytes.zip(file.bytes).is_some_and(|(sent, described)| sent != described) {
                return Err(self.client.lost(format_args!("it gave two sizes for {}", file.name)));
            }
            let mut buffer = vec![0; 1 << 18];
            loop {
                self.check_interrupt()?;
                let count = body.read(&mut buffer).map_err(|cause| self.client.lost(cause))?;
                if count == 0 {
                    break;
                }
                output.write_all(&buffer[..count]).map_err(Error::io("write", path))?;
                done += count as u64;
                bar.inc(count as u64);
            }
            if file.bytes.or(file_bytes).is_some_and(|bytes| done < bytes) {
                return Err(self.client.lost(format_args!("{} ended early", file.name)));
            }
        }
        // The rename that follows declares the file whole, even after a power cut.
        Ok(output.sync_all().map_err(Error::io("write", path))?)
    }

    fn lock(&self, file: &RemoteFile) -> Result<File> {
        let path = self.cache.lock_path(&file.etag);
        create_parent(&path)?;
        wait_for_lock(&path, &format!("downloading {}", file.name), || self.check_interrupt())
    }

    /// A file's blob, and where it grows until it is whole.
    fn paths(&self, file: &RemoteFile) -> (PathBuf, PathBuf) {
        let blob = self.cache.blobs().join(&file.etag);
        let partial = blob.with_extension("incomplete");
        (blob, partial)
    }

    fn bytes_to_fetch(&self, commit: &str, file: &RemoteFile) -> u64 {
        let (blob, partial) = self.paths(file);
        if blob.is_file() || self.cache.snapshot(commit).join(&file.name).is_file() {
            return 0;
        }
        file.bytes.unwrap_or(0).saturating_sub(length(&partial))
    }

    fn check_space(&self, needed_bytes: u64) -> Result<()> {
        let blobs = self.cache.blobs();
        fs::create_dir_all(&blobs).map_err(Error::io("create", &blobs))?;
        let free_bytes = fs4::available_space(&blobs).map_err(Error::io("find the free space of", &blobs))?;
        if free_bytes >= needed_bytes {
            return Ok(());
        }
        Err(Error::Hub(format!(
            "{} needs {} more on disk, but {} has only {} free; make room, or choose another disk with --cache-dir",
            self.client.id,
            Size(needed_bytes),
            self.client.settings.cache.display(),
            Size(free_bytes)
        )))
    }

    fn pause(&self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < duration {
            self.check_interrupt()?;
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    fn check_interrupt(&self) -> Result<()> {
        if self.options.interrupt.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
