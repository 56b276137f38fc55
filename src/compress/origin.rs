//! What a copy was made from, in enough detail to tell when that has changed.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use serde::{Deserialize, Serialize};

use crate::{
    checkpoint::{FileReader, Source, Span, Tensors, hub},
    error::{Error, Result},
    random::{GOLDEN_RATIO, mix},
    small_file,
};

/// Copied as they are, where the model has them. Python files are not, so no code is passed on.
const SMALL_FILES: [&str; 17] = [
    hub::MODULES,
    hub::POOLING_CONFIG,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "qwen.tiktoken",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
];
const SAMPLES: u64 = 4;
const SAMPLE_BYTES: u64 = 4096;

/// A file of weights, which is too large to read whole at every start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    bytes: u64,
    /// Seconds and nanoseconds since 1970.
    modified: Option<(u64, u32)>,
    /// Tells files apart where a store or an archive gives all of them one time.
    sample: String,
}

/// By file name.
pub fn stamps(folder: &Path, tensors: &Tensors) -> Result<BTreeMap<String, Stamp>> {
    let sources: BTreeMap<_, _> =
        tensors.iter().map(|one| (one.span.source.path(), one.span.source.stored())).collect();
    let mut stamps = BTreeMap::new();
    let mut reader = FileReader::default();
    for (path, source) in sources {
        let Source::File { bytes, modified, .. } = **source else { continue };
        let length = bytes.min(SAMPLE_BYTES);
        let mut sample = Vec::new();
        for index in 1..=SAMPLES {
            let offset = (bytes - length) / SAMPLES * index;
            sample.extend(reader.read_all(&Span { source: source.clone(), offset, bytes: length })?);
        }
        let age = modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let modified = age.map(|age| (age.as_secs(), age.subsec_nanos()));
        let name = path.strip_prefix(folder).unwrap_or(path).to_string_lossy().into_owned();
        stamps.insert(name, Stamp { bytes, modified, sample: digest(&sample) });
    }
    Ok(stamps)
}

/// The tokenizer's and the processor's files, and the generation config.
pub fn small_files(folder: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let names = SMALL_FILES.map(String::from).into_iter().chain(named_templates(folder)?);
    let read =
        |name: String| Some(small_file::read(&folder.join(&name)).transpose()?.map(|bytes| (name, bytes)));
    names.filter_map(read).collect()
}

fn named_templates(folder: &Path) -> Result<Vec<String>> {
    let templates = folder.join(hub::NAMED_TEMPLATES);
    small_file::refuse_dangling(&templates)?;
    if !templates.is_dir() {
        return Ok(Vec::new());
    }
    let names = hub::names_in(&templates)?.into_iter().map(|name| format!("{}/{name}", hub::NAMED_TEMPLATES));
    Ok(names.filter(|name| hub::is_named_template(name)).collect())
}

/// The model's name, the kind of copy, and a digest of the path that parts models of one name.
pub fn copy_name(folder: &Path, kind: &str) -> Result<PathBuf> {
    let path = fs::canonicalize(folder).map_err(Error::io("read", folder))?;
    let names: Vec<_> = path.iter().rev().take(3).map(OsStr::to_string_lossy).collect();
    let name = match &names[..] {
        [_commit, snapshots, repository] if snapshots == "snapshots" => {
            repository.trim_start_matches("models--")
        }
        other => other.first().map_or("", |name| name),
    };
    let name: String =
        name.chars().filter(|&c| c.is_ascii_alphanumeric() || "-_.".contains(c)).take(80).collect();
    Ok(format!("{name}-{kind}-{}", digest(path.to_string_lossy().as_bytes())).into())
}

/// Stored in markers and folder names, so it must never change. It guards against accidents only.
pub fn digest(bytes: &[u8]) -> String {
    let step = |state: u64, word: &[u8; 8]| mix(state.wrapping_add(GOLDEN_RATIO) ^ u64::from_le_bytes(*word));
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    format!("{:016x}", words.iter().chain([&last]).fold(bytes.len() as u64, step))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_digest_is_that_of_format_1() {
        assert_eq!(super::digest(b"a stored result"), "10364c1f826c99a5");
    }
}
