//! Reads the headers of a checkpoint's files.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{ErrorKind, Read},
    path::Path,
    sync::Arc,
};

use safetensors::tensor::Metadata;

use super::{
    config::Config,
    derived, gguf,
    hub::{Index, Repository, shard_names, shards_with},
    names,
    reader::{Source, Span},
    tensor::Tensor,
    tensors::Tensors,
};
use crate::{
    error::{Error, Result},
    size::Size,
    small_file::REMEDY,
};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

impl Tensors {
    /// Reads the headers in a folder. If it has an index that is not stale, only the files that it names count.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::gather(folder, shard_names(folder)?, "", |_| Ok(None))
    }

    /// Like `open`, but asks the hub for the headers of files that are not downloaded.
    pub fn survey(repository: &Repository) -> Result<Self> {
        Self::survey_part(repository, "")
    }

    /// Looks only at the files that hold tensors whose names start so.
    pub fn survey_part(repository: &Repository, prefix: &str) -> Result<Self> {
        match repository.gguf() {
            Some(files) => Self::in_gguf(repository, &files.parts),
            None => Self::gather(repository.folder(), repository.index()?, prefix, |file| {
                repository.weight_header(file)
            }),
        }
    }

    /// Those of one file, or of its split parts.
    pub fn in_gguf(repository: &Repository, parts: &[String]) -> Result<Self> {
        let path = |part: &String| repository.folder().join(part);
        let headers_only = !parts.iter().all(|part| path(part).is_file());
        let mut tensors =
            Self { folder: path(&parts[0]), is_gguf: true, by_name: BTreeMap::new(), headers_only };
        let (config, stored) = gguf::tensors(repository, parts)?;
        tensors.add(stored)?;
        derived::derive(&mut tensors, &config)?;
        Ok(tensors)
    }

    fn gather(
        folder: &Path,
        index: Option<Index>,
        prefix: &str,
        remote: impl Fn(&str) -> Result<Option<(Vec<u8>, u64)>> + Sync,
    ) -> Result<Self> {
        let files = shards_with(index.as_ref(), prefix);
        let mut tensors =
            Self { folder: folder.to_owned(), is_gguf: false, by_name: BTreeMap::new(), headers_only: false };
        // Each remote header costs a few round trips.
        for files in files.chunks(16) {
            let headers: Vec<_> = std::thread::scope(|scope| {
                let asking: Vec<_> = files.iter().map(|file| scope.spawn(|| remote(file))).collect();
                asking.into_iter().map(|thread| thread.join().expect("no panic on input")).collect()
            });
            for (file, header) in files.iter().zip(headers) {
                let path = folder.join(file);
                let (header, source) = match header? {
                    Some((header, bytes)) => {
                        tensors.headers_only = true;
                        (header, Source::File { path, bytes, modified: None })
                    }
                    None => read_header(&path)?,
                };
                for tensor in parse_header(&header, source)? {
                    // transformers loads all that a listed shard holds, but the index settles a tie.
                    let listed = index.as_ref().and_then(|index| index.get(&tensor.name));
                    if listed.is_none_or(|listed| listed == file) {
                        tensors.by_name.insert(tensor.name.clone(), tensor);
                    }
                }
            }
        }
        let config = Config::read(&folder.join("config.json"))?;
        names::standardize(&mut tensors.by_name, &config)?;
        derived::derive(&mut tensors, &config)?;
        Ok(tensors)
    }

    /// Those of one safetensors file, as it names them.
    pub fn in_file(path: &Path) -> Result<Vec<Tensor>> {
        let (header, source) = read_header(path)?;
        parse_header(&header, source)
    }
}

fn read_header(path: &Path) -> Result<(Vec<u8>, Source)> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(Error::checkpoint(
                path,
                "this shard is missing; download it into the model's folder",
            ));
        }
        other => other.map_err(Error::io("open", path))?,
    };
    let metadata = file.metadata().map_err(Error::io("read", path))?;
    let mut read = |bytes: u64| {
        let mut content = Vec::new();
        file.by_ref().take(bytes).read_to_end(&mut content).map_err(Error::io("read", path)).map(|_| content)
    };
    let start = read(8)?;
    let header_bytes = start.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    let problem = if start == b"version " {
        "this is a Git LFS pointer, not the weights; run `git lfs pull` in its folder".into()
    } else if start.starts_with(b"GGUF") {
        "this is a GGUF file under another name; give its path in place of the folder's".into()
    } else if header_bytes > MAX_HEADER_BYTES {
        format!("this is not a safetensors file; {REMEDY}")
    } else if 8 + header_bytes > metadata.len() {
        format!("the file is truncated inside its header, at {}; {REMEDY}", Size(metadata.len()))
    } else {
        return Ok((read(header_bytes)?, Source::file(path, &metadata)));
    };
    Err(Error::checkpoint(path, problem))
}

fn parse_header(header: &[u8], source: Source) -> Result<Vec<Tensor>> {
    let fault = |problem: String| Error::checkpoint(source.path(), format!("{problem}; {REMEDY}"));
    let metadata: Metadata = serde_json::from_slice(header)
        .map_err(|cause| fault(format!("the safetensors header is damaged ({cause})")))?;
    let data_start = 8 + header.len() as u64;
    let described = data_start.saturating_add(metadata.data_len() as u64);
    if let Source::File { bytes, .. } = source
        && bytes != described
    {
        let what = if bytes < described { "truncated" } else { "too long" };
        return Err(fault(format!(
            "the file is {what}: it has {bytes} bytes but its header describes {described}"
        )));
    }
    let source = Arc::new(source);
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let start = info.data_offsets.0 as u64;
        let end = info.data_offsets.1 as u64;
        Tensor {
            name,
            dtype: info.dtype,
            block: None,
            shape: info.shape.iter().map(|&size| size as u64).collect(),
            span: Span { source: source.clone(), offset: data_start + start, bytes: end - start },
        }
    });
    Ok(tensors.collect())
}
