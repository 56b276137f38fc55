//! The keys of one architecture.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{checkpoint::config::Config, error::Result};

pub(super) struct Keys<'a> {
    pub metadata: &'a Config,
    pub architecture: String,
}

impl Keys<'_> {
    pub fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.name(key))
    }

    /// Converters write 0 for a size that a model does not have.
    pub fn size(&self, key: &str) -> Result<Option<u32>> {
        let name = self.name(key);
        match self.metadata.fields.get(&name) {
            Some(Value::Array(sizes)) => match &sizes[..] {
                [first, rest @ ..]
                    if self.may_differ_by_layer(key) || rest.iter().all(|size| size == first) =>
                {
                    self.metadata.with_json(json!({&name: first})).size(&name).map(Some)
                }
                _ => Err(self.metadata.unsupported(format!("`{name}` differs from layer to layer"))),
            },
            Some(value) if value != 0 => self.metadata.size(&name).map(Some),
            _ => Ok(None),
        }
    }

    fn may_differ_by_layer(&self, key: &str) -> bool {
        self.architecture == "gemma4" && ["feed_forward_length", "attention.head_count_kv"].contains(&key)
    }

    /// A layer's own entry of a list, or else the one value.
    pub fn of_layer(&self, key: &str, layer: usize) -> Value {
        let value = self.metadata.fields.get(&self.name(key)).unwrap_or(&Value::Null);
        (if value.is_array() { &value[layer] } else { value }).clone()
    }
}
