//! Turns generated tokens into text as they come.

use std::{char::REPLACEMENT_CHARACTER, sync::Arc};

use crate::error::{Error, Result};

/// Enough tokens to hold one character, however it is split.
const CONTEXT_TOKENS: usize = 4;

/// Decodes one sequence, token by token.
///
/// The `tokenizers` crate has a stream of its own, but it fails on bytes that are no UTF-8, which a
/// model may sample, and cannot give up what it holds at the end.
pub struct TextDecoder {
    vocabulary: Arc<tokenizers::Tokenizer>,
    /// The tokens last shown, then those held back. Decoders drop the first token's leading space, so
    /// new tokens are decoded behind old ones.
    ids: Vec<u32>,
    shown_tokens: usize,
    /// Special tokens that are text all the same, since they part the answer.
    tags: Vec<u32>,
}

impl TextDecoder {
    pub(super) fn new(vocabulary: Arc<tokenizers::Tokenizer>, context: &[u32], tags: Vec<u32>) -> Self {
        let mut decoder = Self { vocabulary, ids: Vec::new(), shown_tokens: 0, tags };
        let context: Vec<u32> = context.iter().copied().filter(|&id| decoder.is_text(id)).collect();
        let whole_characters = (1..=context.len().min(CONTEXT_TOKENS))
            .map(|tokens| &context[context.len() - tokens..])
            .find(|tail| decoder.decode(tail).is_ok_and(|text| !text.contains(REPLACEMENT_CHARACTER)));
        decoder.ids = whole_characters.unwrap_or_default().to_vec();
        decoder.shown_tokens = decoder.ids.len();
        decoder
    }

    /// The text that this token completes. It is empty in the middle of a character, for a special
    /// token, and for an id beyond the vocabulary, which a padded output head can give.
    pub fn push(&mut self, id: u32) -> Result<String> {
        if !self.is_text(id) {
            return Ok(String::new());
        }
        self.ids.push(id);
        let text = self.held_text()?;
        if text.ends_with(REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.shown_tokens);
        self.shown_tokens = self.ids.len();
        Ok(text)
    }

    /// The text still held back, with U+FFFD for an unfinished character.
    pub fn finish(&mut self) -> Result<String> {
        let text = self.held_text();
        self.shown_tokens = self.ids.len();
        text
    }

    /// How a special token is spelled, if it adds nothing to the text.
    pub fn hidden_text(&self, id: u32) -> Option<&str> {
        let added = self.vocabulary.get_added_vocabulary().get_added_tokens_decoder().get(&id)?;
        (added.special && !self.tags.contains(&id)).then_some(&added.content)
    }

    fn held_text(&self) -> Result<String> {
        let (shown, held) = self.ids.split_at(self.shown_tokens);
        match self.decode(&self.ids)?.strip_prefix(&self.decode(shown)?) {
            Some(text) => Ok(text.to_owned()),
            // One bad byte spoils a whole run of byte tokens, those already shown included.
            None => self.decode(held),
        }
    }

    fn is_text(&self, id: u32) -> bool {
        self.hidden_text(id).is_none() && self.vocabulary.id_to_token(id).is_some()
    }

    fn decode(&self, ids: &[u32]) -> Result<String> {
        let text = self.vocabulary.decode(ids, false);
        text.map_err(|cause| Error::InvalidInput(format!("the tokenizer cannot decode {ids:?}: {cause}")))
    }
}
