//! How a model that is made for embeddings pools its hidden states.

use std::path::Path;

use serde_json::Value;

use crate::{
    checkpoint::{
        Config,
        hub::{MODULES, POOLING_CONFIG},
    },
    error::Result,
    scheduler::Pooling,
    small_file,
};

#[derive(Clone, Copy)]
pub struct Embedder {
    pub pooling: Pooling,
    /// A tokenizer.json does that by itself.
    pub appends_end_token: bool,
}

impl Embedder {
    /// From sentence-transformers' files, or from what a GGUF file said of `generation`.
    pub fn read(folder: &Path, config: &Config, generation: &Config) -> Result<Option<Self>> {
        if config.is_gguf {
            let appends_end_token = generation.flag("add_eos_token", false)?;
            return Ok(match generation.get::<u32>("pooling_type")? {
                Some(1) => Some(Self { pooling: Pooling::Mean, appends_end_token }),
                Some(3) => Some(Self { pooling: Pooling::LastToken, appends_end_token }),
                _ => None,
            });
        }
        let own = Config::read(&folder.join(POOLING_CONFIG))?;
        if own.fields.is_empty() {
            return Ok(None);
        }
        let modules: Vec<Value> = small_file::read_json(&folder.join(MODULES))?.unwrap_or_default();
        let mut kinds = modules.iter().filter_map(|module| module["type"].as_str()?.rsplit('.').next());
        if let Some(kind) = kinds.find(|kind| !["Transformer", "Pooling", "Normalize"].contains(kind)) {
            return Err(own.unsupported(format!("its embeddings go through a `{kind}` module")));
        }
        let switched_on = own.fields.iter().filter(|(_, value)| **value == true);
        let modes = switched_on.filter_map(|(name, _)| name.strip_prefix("pooling_mode_"));
        let named = own.fields.get("pooling_mode").and_then(Value::as_str);
        let pooling = match Vec::from_iter(modes.chain(named))[..] {
            ["mean_tokens" | "mean"] => Pooling::Mean,
            ["lasttoken"] => Pooling::LastToken,
            ref others => {
                return Err(
                    own.unsupported(format!("it pools by {others:?}, and not by the mean or the last token"))
                );
            }
        };
        Ok(Some(Self { pooling, appends_end_token: false }))
    }
}
