//! Reads ranges of weight files. Files are never mapped: one that shrinks or fails must give an
//! error, not a signal.

use std::{
    fs::{File, Metadata, OpenOptions},
    io::{self, ErrorKind},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use memmap2::MmapMut;

use crate::error::{Error, Result};

/// Direct reads must start and end on the device's blocks, which are at most this large.
const BLOCK: u64 = 4096;
const BOUNCE_BYTES: u64 = (4 << 20) + 2 * BLOCK;
/// So much is derived at a time.
const DERIVED_BYTES: usize = 4 << 20;
/// A few handles a thread keep a model of many shards under macOS's limit of 256.
const OPEN_FILES: usize = 4;

#[derive(Debug)]
pub enum Source {
    /// With the length and time that it had when its header was read.
    File {
        path: PathBuf,
        bytes: u64,
        modified: Option<SystemTime>,
    },
    /// Weights that are made up, or worked out once.
    Memory(Vec<u8>),
    Derived(Derived),
}

/// Rows that are made from what files hold, each time that they are read.
#[derive(Debug)]
pub struct Derived {
    /// The file that most of it comes from.
    pub stored: Arc<Source>,
    pub bytes: u64,
    pub row_bytes: u64,
    pub rule: Box<dyn Derivation>,
}

pub trait Derivation: std::fmt::Debug + Send + Sync {
    /// Emits the bytes of these rows, in order.
    fn rows(
        &self,
        rows: Range<u64>,
        files: &mut FileReader,
        caching: Caching,
        emit: &mut dyn FnMut(&[u8]),
    ) -> Result<()>;
}

impl Source {
    pub fn file(path: &Path, metadata: &Metadata) -> Self {
        Self::File { path: path.to_owned(), bytes: metadata.len(), modified: metadata.modified().ok() }
    }

    pub fn bytes(&self) -> u64 {
        match self {
            Self::File { bytes, .. } => *bytes,
            Self::Memory(bytes) => bytes.len() as u64,
            Self::Derived(derived) => derived.bytes,
        }
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::File { path, .. } => path,
            Self::Memory(_) => Path::new("memory"),
            Self::Derived(derived) => derived.stored.path(),
        }
    }

    /// Itself, or the file that it is derived from.
    pub fn stored(self: &Arc<Self>) -> &Arc<Self> {
        if let Self::Derived(derived) = &**self { &derived.stored } else { self }
    }
}

#[derive(Clone, Debug)]
pub struct Span {
    pub source: Arc<Source>,
    pub offset: u64,
    pub bytes: u64,
}

impl Span {
    pub fn in_memory(bytes: Vec<u8>) -> Self {
        Self { offset: 0, bytes: bytes.len() as u64, source: Arc::new(Source::Memory(bytes)) }
    }

    pub fn slice(&self, range: Range<u64>) -> Self {
        debug_assert!(range.end <= self.bytes);
        Self {
            source: self.source.clone(),
            offset: self.offset + range.start,
            bytes: range.end - range.start,
        }
    }
}

/// Whether a read goes through the operating system's file cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    Cached,
    /// Leaves the cache, and so other programs' memory, alone.
    Direct,
}

/// One thread's file handles. Windows serializes the reads of threads that share one.
#[derive(Default)]
pub struct FileReader {
    open: Vec<(Arc<Source>, Caching, File)>,
    /// Tensors are not block-aligned, and drivers refuse direct reads into mapped device memory.
    bounce: Option<MmapMut>,
    /// For what derived rows are made from.
    spare: Vec<u8>,
}

impl FileReader {
    pub fn read_all(&mut self, span: &Span) -> Result<Vec<u8>> {
        let mut bytes = vec![0; span.bytes as usize];
        self.read(span, &mut bytes, Caching::Cached)?;
        Ok(bytes)
    }

    pub fn read(&mut self, span: &Span, target: &mut [u8], caching: Caching) -> Result<()> {
        if let Source::Memory(bytes) = &*span.source {
            target.copy_from_slice(&bytes[span.offset as usize..][..target.len()]);
            return Ok(());
        }
        if let Source::Derived(derived) = &*span.source {
            return self.read_derived(derived, span.offset, target, caching);
        }
        self.read_file(span, target, caching).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::StaleNetworkFileHandle => Error::checkpoint(
                span.source.path(),
                "the file shrank or changed while it was in use; run again once nothing is writing to it",
            ),
            _ => Error::io("read", span.source.path())(error),
        })
    }

    /// Lends `work` the bytes of some spans.
    pub fn with_contents<const N: usize>(
        &mut self,
        spans: &[Span; N],
        caching: Caching,
        work: impl FnOnce([&[u8]; N]),
    ) -> Result<()> {
        let mut spare = std::mem::take(&mut self.spare);
        spare.resize(spare.len().max(spans.iter().map(|span| span.bytes as usize).sum()), 0);
        let mut rest = &mut spare[..];
        let mut contents = [&[][..]; N];
        for (span, content) in spans.iter().zip(&mut contents) {
            let own;
            (own, rest) = rest.split_at_mut(span.bytes as usize);
            self.read(span, own, caching)?;
            *content = own;
        }
        work(contents);
        self.spare = spare;
        Ok(())
    }

    fn read_derived(
        &mut self,
        derived: &Derived,
        offset: u64,
        target: &mut [u8],
        caching: Caching,
    ) -> Result<()> {
        for (mut rest, offset) in target.chunks_mut(DERIVED_BYTES).zip((offset..).step_by(DERIVED_BYTES)) {
            let rows = offset / derived.row_bytes..(offset + rest.len() as u64).div_ceil(derived.row_bytes);
            let mut to_skip = (offset % derived.row_bytes) as usize;
            derived.rule.rows(rows, self, caching, &mut |bytes| {
                let bytes = &bytes[std::mem::take(&mut to_skip)..];
                let own = rest.split_off_mut(..bytes.len().min(rest.len())).unwrap_or_default();
                own.copy_from_slice(&bytes[..own.len()]);
            })?;
        }
        Ok(())
    }

    fn read_file(&mut self, span: &Span, target: &mut [u8], caching: Caching) -> io::Result<()> {
        let is_it = |(source, how, _): &(_, _, _)| Arc::ptr_eq(source, &span.source) && *how == caching;
        let index = match self.open.iter().position(is_it) {
            Some(index) => index,
            None => {
                self.open.truncate(OPEN_FILES - 1);
                self.open.insert(0, (span.source.clone(), caching, open(span.source.path(), caching)?));
                0
            }
        };
        let file = &self.open[index].2;
        if caching == Caching::Cached {
            read_at_least(file, span.offset, target.len(), target)?;
        } else {
            let bounce = match &mut self.bounce {
                Some(bounce) => bounce,
                none => none.insert(aligned_memory(BOUNCE_BYTES as usize)?),
            };
            let step = (BOUNCE_BYTES - 2 * BLOCK) as usize;
            for (part, offset) in target.chunks_mut(step).zip((span.offset..).step_by(step)) {
                let skip = (offset % BLOCK) as usize;
                let blocks = &mut bounce[..(skip + part.len()).next_multiple_of(BLOCK as usize)];
                read_at_least(file, offset - skip as u64, skip + part.len(), blocks)?;
                part.copy_from_slice(&blocks[skip..][..part.len()]);
            }
        }
        // Weights from a file that was rewritten would give wrong tokens, silently.
        let now = file.metadata()?;
        match &*span.source {
            Source::File { bytes, modified, .. }
                if (*bytes, *modified) != (now.len(), now.modified().ok()) =>
            {
                Err(ErrorKind::StaleNetworkFileHandle.into())
            }
            _ => Ok(()),
        }
    }
}

/// The barest direct reads, as a yardstick for the disk. Offsets and `bytes` are whole blocks.
pub fn read_blocks_directly(
    path: &Path,
    mut offsets: impl Iterator<Item = u64>,
    bytes: usize,
) -> io::Result<()> {
    let file = open(path, Caching::Direct)?;
    let mut blocks = aligned_memory(bytes)?;
    offsets.try_for_each(|offset| read_at_least(&file, offset, bytes, &mut blocks[..bytes]))
}

/// A direct read into huge pages is a few long transfers, not a thousand short ones.
fn aligned_memory(bytes: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes.next_multiple_of(2 << 20))?;
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage).ok();
    Ok(memory)
}

fn open(path: &Path, caching: Caching) -> io::Result<File> {
    if caching == Caching::Cached {
        return File::open(path);
    }
    let mut options = OpenOptions::new();
    #[cfg(target_os = "linux")]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_DIRECT);
    #[cfg(windows)]
    {
        const FILE_FLAG_NO_BUFFERING: u32 = 0x2000_0000;
        std::os::windows::fs::OpenOptionsExt::custom_flags(&mut options, FILE_FLAG_NO_BUFFERING);
    }
    let file = match options.read(true).open(path) {
        // Some file systems, such as tmpfs, have no direct reads.
        Err(error) if error.kind() == ErrorKind::InvalidInput => File::open(path),
        other => other,
    }?;
    #[cfg(target_vendor = "apple")]
    // SAFETY: the descriptor is open, and the call only sets a hint on it.
    unsafe {
        libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&file), libc::F_NOCACHE, 1);
    }
    Ok(file)
}

/// A direct read's last block may reach past the end of the file, so `target` need not be filled.
fn read_at_least(file: &File, offset: u64, wanted: usize, target: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < wanted {
        #[cfg(unix)]
        let read = std::os::unix::fs::FileExt::read_at(file, &mut target[done..], offset + done as u64);
        #[cfg(windows)]
        let read = std::os::windows::fs::FileExt::seek_read(file, &mut target[done..], offset + done as u64);
        match read {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(bytes) => done += bytes,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn direct_reads_match_cached_ones_at_any_offset() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        let content: Vec<u8> = (0..9_000_001u32).map(|i| (i.wrapping_mul(2654435761) >> 24) as u8).collect();
        std::fs::write(&path, &content).unwrap();
        let source = Arc::new(Source::file(&path, &path.metadata().unwrap()));
        let mut reader = FileReader::default();
        for range in [0..1, 4095..4097, 7..8_999_000, 8_999_990..9_000_001] {
            let span = Span { source: source.clone(), offset: range.start as u64, bytes: range.len() as u64 };
            for caching in [Caching::Cached, Caching::Direct] {
                let mut bytes = vec![0; range.len()];
                reader.read(&span, &mut bytes, caching).unwrap();
                assert!(bytes == content[range.clone()], "{range:?} {caching:?}");
            }
        }
    }
}
