//! Typed access to config.json and its kin, with errors that name the field.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{
    error::{Error, Result},
    small_file,
};

/// No size in a real config comes near this, and products of two stay far from overflow.
const MAX_SIZE: u32 = 1 << 24;

#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    pub fields: Map<String, Value>,
    /// The weights are as llama.cpp's converter rewrites them.
    pub is_gguf: bool,
}

impl Config {
    /// A file that does not exist has no fields.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(path, small_file::read_object(path)?))
    }

    pub fn new(path: &Path, fields: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), fields, is_gguf: false }
    }

    /// Other fields from the same file.
    pub fn with_fields(&self, fields: Map<String, Value>) -> Self {
        Self { path: self.path.clone(), fields, is_gguf: self.is_gguf }
    }

    pub fn with_json(&self, object: Value) -> Self {
        self.with_fields(if let Value::Object(fields) = object { fields } else { Map::new() })
    }

    /// With those of an object's fields that it lacks. A null stays.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut config = self.with_json(defaults);
        config.fields.extend(self.fields.clone());
        config
    }

    /// That of the text model, in a multimodal one.
    pub fn text(&self) -> Result<Self> {
        Ok(self.section("text_config")?.unwrap_or_else(|| self.clone()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.get(name).is_some_and(|value| !value.is_null())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A null counts as absent.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.fields.get(name).filter(|value| !value.is_null()) else { return Ok(None) };
        T::deserialize(value).map(Some).map_err(|cause| self.wrong(format!("`{name}` is wrong: {cause}")))
    }

    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| self.wrong(format!("`{name}` is missing")))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    pub fn size(&self, name: &str) -> Result<u32> {
        self.checked_size(name, self.require(name)?)
    }

    pub fn size_or(&self, name: &str, default: u32) -> Result<u32> {
        self.checked_size(name, self.get(name)?.unwrap_or(default))
    }

    /// `None` for 0 too.
    pub fn optional_size(&self, name: &str) -> Result<Option<u32>> {
        self.get(name)?.filter(|&size| size > 0).map(|size| self.checked_size(name, size)).transpose()
    }

    /// A size that others make up.
    pub fn product(&self, what: &str, sizes: &[u32]) -> Result<u32> {
        match sizes.iter().fold(1u32, |product, &size| product.saturating_mul(size)) {
            product @ ..=MAX_SIZE => Ok(product),
            _ => Err(self.wrong(format!("{what} would be wider than {MAX_SIZE}"))),
        }
    }

    fn checked_size(&self, name: &str, size: u32) -> Result<u32> {
        match size {
            1..=MAX_SIZE => Ok(size),
            _ => Err(self.wrong(format!("`{name}` is {size}, outside 1 to {MAX_SIZE}"))),
        }
    }

    pub fn section(&self, name: &str) -> Result<Option<Self>> {
        Ok(self.get(name)?.map(|fields| self.with_fields(fields)))
    }

    /// A field that holds one token id or a list of them.
    pub fn token_ids(&self, name: &str) -> Result<Vec<u32>> {
        match self.fields.get(name) {
            Some(Value::Array(_)) => self.require(name),
            _ => Ok(Vec::from_iter(self.get(name)?)),
        }
    }

    /// Refuses an option that changes the maths, unless it is absent or has an implemented value.
    pub fn only(&self, name: &str, implemented: &[Value]) -> Result<()> {
        match self.fields.get(name) {
            Some(value) if !value.is_null() && !implemented.contains(value) => {
                let known: Vec<_> = implemented.iter().map(Value::to_string).collect();
                let known = if known.is_empty() { "null".into() } else { known.join(", ") };
                Err(self.unsupported(format!("`{name}` is {value}, but Sluice implements only {known}")))
            }
            _ => Ok(()),
        }
    }

    pub fn wrong(&self, problem: String) -> Error {
        Error::checkpoint(&self.path, format!("{problem}; restore the model's own file"))
    }

    pub fn unsupported(&self, what: String) -> Error {
        Error::Unsupported(format!(
            "{}: {what}; use another model, or run this one in {}",
            self.path.display(),
            if self.is_gguf { "llama.cpp" } else { "transformers" }
        ))
    }
}
