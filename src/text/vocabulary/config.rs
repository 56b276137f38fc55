//! tokenizer_config.json, and the special tokens that it names.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::{error::Result, small_file};

pub struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    pub(super) fn new(entries: Map<String, Value>) -> Self {
        Self(entries)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let mut entries = small_file::read_object(&folder.join("tokenizer_config.json"))?;
        // transformers reads the older file only beside a config of the older kind.
        if !entries.contains_key("added_tokens_decoder") {
            entries.extend(small_file::read_object(&folder.join("special_tokens_map.json"))?);
        }
        Ok(Self(entries))
    }

    /// An entry that is present and not null.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub(super) fn class(&self) -> &str {
        self.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default().trim_end_matches("Fast")
    }

    /// Supplies a token that a Python class has in its code.
    pub(super) fn name_by_default(&mut self, name: &str, token: &str) {
        self.0.entry(name).or_insert_with(|| token.into());
    }

    /// Pairs such as `("bos_token", "<s>")`.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let extra = self.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let entries = self.0.iter().filter(|(name, _)| name.ends_with("_token")).chain(extra);
        entries.filter_map(|(name, token)| Some((name.as_str(), content(token)?)))
    }

    /// The tokens to add to a vocabulary, in the order of their ids. They may be in it already.
    pub(super) fn added_tokens(&self, vocabulary: &tokenizers::Tokenizer) -> Vec<AddedToken> {
        let listed = self.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
        let by_id: BTreeMap<u32, AddedToken> = listed
            .filter_map(|(id, token)| Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?)))
            .collect();
        let mut tokens: Vec<_> = by_id.into_values().collect();
        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let unnamed =
            lists.iter().filter_map(|list| self.get(list)?.as_array()).flatten().filter_map(content);
        for special in self.named_tokens().map(|(_, token)| token).chain(unnamed) {
            let known = vocabulary.get_added_vocabulary().get_vocab().contains_key(special);
            if !known && tokens.iter().all(|token| token.content != special) {
                tokens.push(AddedToken::from(special, true));
            }
        }
        tokens
    }
}

/// A token is written as its text, or as an object with options.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}
