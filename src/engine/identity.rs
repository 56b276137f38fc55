//! Tells one model's weights from another's, and notices when their files change.

use std::{collections::BTreeMap, time::SystemTime};

use crate::{
    checkpoint::{FileReader, Source, Span, Tensor},
    error::Result,
    random::mix,
};

const MAX_SAMPLES: usize = 512;
const SAMPLE_BYTES: u64 = 64;

#[derive(Default)]
pub struct Identity {
    /// The starts of some tensors, spread evenly over the files.
    samples: Vec<Span>,
    /// A byte of each file.
    files: Vec<Span>,
}

impl Identity {
    pub fn of<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Self {
        let mut spans = Vec::from_iter(tensors.map(|tensor| &tensor.span).filter(|span| span.bytes > 0));
        spans.sort_by_key(|span| (span.source.path().file_name(), span.offset));
        // One tensor may go by two names.
        spans.dedup_by_key(|span| (span.source.path().to_owned(), span.offset));
        let samples = spans.iter().step_by(spans.len().div_ceil(MAX_SAMPLES).max(1));
        let samples = samples.map(|span| span.slice(0..span.bytes.min(SAMPLE_BYTES))).collect();
        spans.dedup_by_key(|span| span.source.path().to_owned());
        Self { samples, files: spans.iter().map(|span| span.slice(0..1)).collect() }
    }

    pub fn and(self, other: Self) -> Self {
        Self { samples: [self.samples, other.samples].concat(), files: [self.files, other.files].concat() }
    }

    /// The same wherever the files lie, and different for a fine-tune or another quantization. It is
    /// stored with a batch's results, so its definition can never change.
    pub fn digest(&self) -> Result<String> {
        let mut files = FileReader::default();
        let mut hash: u64 = 1;
        for sample in &self.samples {
            hash =
                files.read_all(sample)?.iter().fold(hash, |hash, &byte| mix(hash.wrapping_add(byte.into())));
        }
        Ok(format!("{hash:016x}"))
    }

    /// Of all its files, and of the newest.
    pub fn size_and_time(&self) -> (u64, SystemTime) {
        let files = BTreeMap::from_iter(self.files.iter().filter_map(|span| match &**span.source.stored() {
            Source::File { path, bytes, modified } => Some((path, (*bytes, *modified))),
            _ => None,
        }));
        let newest = files.values().filter_map(|file| file.1).max();
        (files.values().map(|file| file.0).sum(), newest.unwrap_or(SystemTime::UNIX_EPOCH))
    }

    /// Fails if a file is gone, or has changed since its header was read.
    pub fn check_files(&self) -> Result<()> {
        let mut files = FileReader::default();
        self.files.iter().try_for_each(|byte| files.read_all(byte).map(drop))
    }
}
