//! The tensors of a checkpoint, by name.

use std::{collections::BTreeMap, path::PathBuf};

use super::{reader::Source, tensor::Tensor};
use crate::{
    error::{Error, Result},
    small_file::REMEDY,
};

#[derive(Clone)]
pub struct Tensors {
    /// Or the GGUF file.
    pub(super) folder: PathBuf,
    pub(super) is_gguf: bool,
    pub(super) by_name: BTreeMap<String, Tensor>,
    /// Some files are still on the hub, so only shapes are known.
    pub headers_only: bool,
}

impl Tensors {
    pub fn add(&mut self, tensors: Vec<Tensor>) -> Result<()> {
        let twice = tensors.into_iter().find_map(|tensor| self.by_name.insert(tensor.name.clone(), tensor));
        twice.map_or(Ok(()), |tensor| Err(tensor.fault(format_args!("is stored twice; {REMEDY}"))))
    }

    pub fn is_gguf(&self) -> bool {
        self.is_gguf
    }

    /// In place of any of that name and its quantization state.
    pub fn put(&mut self, tensor: Tensor) {
        let own = Vec::from_iter(
            self.by_name
                .range(tensor.name.clone()..)
                .map(|entry| entry.0)
                .take_while(|name| name.starts_with(&tensor.name))
                .cloned(),
        );
        own.iter().for_each(|name| _ = self.by_name.remove(name));
        self.by_name.insert(tensor.name.clone(), tensor);
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.by_name.remove(name)
    }

    pub(super) fn take(&mut self, name: &str) -> Result<Tensor> {
        let tensor = self.get(name)?.clone();
        self.remove(name);
        Ok(tensor)
    }

    /// A checkpoint of which only these shapes are known.
    #[cfg(test)]
    pub fn imagined(tensors: Vec<Tensor>) -> Self {
        let by_name = tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
        Self { folder: PathBuf::new(), is_gguf: false, by_name, headers_only: true }
    }

    /// Lets `other`'s tensors stand in for those of the same name.
    pub fn overlay(&mut self, other: Self) {
        self.by_name.extend(other.by_name);
    }

    /// Takes the tensors whose names start so from `other`, in place of its own and their companions.
    pub fn replace(&mut self, prefix: &str, other: Self) {
        self.by_name.retain(|name, _| !name.starts_with(prefix));
        self.by_name.extend(other.by_name.into_iter().filter(|(name, _)| name.starts_with(prefix)));
        self.headers_only |= other.headers_only;
    }

    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name)
    }

    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.find(name).ok_or_else(|| {
            let problem = match self.is_gguf {
                true => format!("the tensor that transformers calls {name} is missing; {REMEDY}"),
                false => format!(
                    "the tensor {name} is missing; download the whole model again, with its own config.json"
                ),
            };
            Error::checkpoint(&self.folder, problem)
        })
    }

    /// The length of each file that holds any.
    pub fn files(&self) -> BTreeMap<PathBuf, u64> {
        let mut files = BTreeMap::new();
        for tensor in self.iter() {
            if let Source::File { path, bytes, .. } = &**tensor.span.source.stored()
                && !files.contains_key(path)
            {
                files.insert(path.clone(), *bytes);
            }
        }
        files
    }

    pub fn iter(&self) -> impl Iterator<Item = &Tensor> {
        self.by_name.values()
    }
}
