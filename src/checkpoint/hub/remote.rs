//! One commit on the hub, whose files can be read without being downloaded.

use std::io::{self, Cursor, Read};

use super::download::Downloader;
use crate::error::Result;

const FIRST_RANGE_BYTES: u64 = 16 << 10;

pub struct Remote {
    pub downloader: Downloader,
    pub revision: String,
    pub commit: String,
    /// `None` if the hub could not be asked.
    pub file_names: Option<Vec<String>>,
}

impl Remote {
    /// Up to `len` bytes of a file, and its whole length.
    pub fn read(&self, file_name: &str, offset: u64, len: usize) -> Result<(Vec<u8>, u64)> {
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

    /// A file from its start, and its length.
    pub fn stream<'a>(&'a self, file_name: &'a str) -> Result<(impl Read + 'a, u64)> {
        let (start, file_bytes) = self.read(file_name, 0, FIRST_RANGE_BYTES as usize)?;
        let offset = start.len() as u64;
        Ok((Stream { remote: self, file_name, file_bytes, offset, fetched: Cursor::new(start) }, file_bytes))
    }
}

/// A header does not say how long it is, so each range is as long as all before it.
struct Stream<'a> {
    remote: &'a Remote,
    file_name: &'a str,
    file_bytes: u64,
    offset: u64,
    fetched: Cursor<Vec<u8>>,
}

impl Read for Stream<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let wanted = self.offset.min(self.file_bytes.saturating_sub(self.offset));
        if self.fetched.position() == self.fetched.get_ref().len() as u64 && wanted > 0 {
            let (bytes, _) =
                self.remote.read(self.file_name, self.offset, wanted as usize).map_err(io::Error::other)?;
            self.offset += bytes.len() as u64;
            self.fetched = Cursor::new(bytes);
        }
        self.fetched.read(target)
    }
}
