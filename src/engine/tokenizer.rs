//! A model's tokenizer, without its weights or a device.

use super::{
    options::Options,
    request::{Prompt, Request},
    sources::open_tokenizer,
};
use crate::{
    error::{Error, Result},
    text,
};

/// Turns requests into a model's tokens, and tokens into text.
pub struct Tokenizer(text::Tokenizer);

impl Tokenizer {
    /// Takes the names that [`Engine::open`](crate::Engine::open) takes, and downloads no weights.
    pub fn open(model: &str, options: &Options) -> Result<Self> {
        open_tokenizer(model, options).map(Self)
    }

    /// The prompt as the model would see it. Each picture is left as one placeholder.
    pub fn encode(&self, request: &Request) -> Result<Vec<u32>> {
        match &request.prompt {
            Prompt::Tokens(ids) => Ok(ids.clone()),
            Prompt::Raw(text) => self.0.encode_prompt(text),
            Prompt::Chat(messages) => Ok(self.0.encode_chat(messages, &request.template_variables)?.ids),
        }
    }

    /// The text of these tokens, with the control tokens spelled out.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.decode(ids).map_err(Error::InvalidInput)
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}
