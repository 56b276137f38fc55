//! llguidance's view of a vocabulary, and one answer's place in its grammar.
//!
//! Grammars are about the text that an answer shows. The tags that part a reply are therefore plain bytes here, so a
//! grammar need not know which of them are tokens.

use std::sync::Arc;

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv},
};
use rayon::prelude::*;

use crate::{
    error::{Error, Result},
    text::tokenizer::Tokenizer,
};

struct Vocabulary {
    trie: TokTrie,
    tokenizer: Arc<tokenizers::Tokenizer>,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// As the tokenizer would within a text. SentencePiece puts a space before the start of one.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let encode_after = |start: &str| {
            let text = format!("{start}{}", str::from_utf8(bytes).ok()?);
            let encoding = self.tokenizer.encode_fast(text, false).ok()?;
            let ids = encoding.get_ids();
            let mut ends = (0..ids.len().min(3)).map(|skipped| &ids[skipped..]);
            ends.find(|ids| self.trie.decode_raw(ids) == bytes).map(<[u32]>::to_vec)
        };
        encode_after("").or_else(|| encode_after("\n")).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}

/// Compiles grammars for one vocabulary.
pub struct Grammars(ParserFactory);

impl Grammars {
    /// `tags` are the special tokens that an answer shows.
    pub fn new(tokenizer: &Tokenizer, tags: &[&str], end_tokens: &[u32]) -> Result<Self> {
        let count = tokenizer.pipeline().get_vocab(true).into_values().max().map_or(0, |last| last + 1);
        // One more stands for the end, since a model may name no end token.
        let ends = Vec::from_iter(end_tokens.iter().copied().filter(|&end| end < count).chain([count]));
        let shown = tokenizer.decoder(&[], tags);
        let word = |id| match shown.hidden_text(id).is_some() || ends.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<hidden{id}>").as_bytes()].concat(),
            false => tokenizer.token_bytes(id),
        };
        let words: Vec<_> = (0..=count).into_par_iter().map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(count + 1, count), &words).with_eos_tokens(&ends);
        let vocabulary: TokEnv = Arc::new(Vocabulary { trie, tokenizer: tokenizer.pipeline().clone() });
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(unusable)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, lark: String) -> Result<Grammar> {
        let parser = self.0.create_parser(TopLevelGrammar::from_lark(lark)).map_err(unusable)?;
        let matcher = Matcher::new(Ok(parser));
        // A grammar that is too costly mostly shows it at once.
        matcher.deep_clone().compute_mask().map_err(unusable)?;
        Ok(Grammar(matcher))
    }
}

/// llguidance goes on to quote the grammar, which the client never wrote.
fn unusable(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    let reason = line.split_once("JSON schema: ").map_or(line, |(_, reason)| reason);
    Error::InvalidInput(format!("the answer cannot be held to the schema: {reason:.300}"))
}

pub struct Grammar(Matcher);

impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Grammar {
    /// Far cheaper than [`Self::mask`].
    pub fn allows(&mut self, token: u32) -> bool {
        let is_known =
            self.0.tok_env().is_ok_and(|tokens| (token as usize) < tokens.tok_trie().vocab_size() - 1);
        is_known && self.0.validate_tokens(&[token]).is_ok_and(|count| count == 1)
    }

    /// Rules out each token that cannot come next.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.0.compute_mask().map_err(unusable)?;
        let (known, padding) = logits.split_at_mut(logits.len().min(allowed.len() - 1));
        padding.fill(f32::NEG_INFINITY);
        for (logits, &bits) in
            known.chunks_mut(32).zip(allowed.as_slice()).filter(|(_, bits)| **bits != u32::MAX)
        {
            for (place, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> place & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.0.consume_token(token).map_err(unusable)
    }

    /// The tokens that must come next. They are not accepted yet.
    pub fn forced(&mut self) -> Vec<u32> {
        self.0.compute_ff_tokens()
    }

    /// Nothing more can follow.
    pub fn is_complete(&self) -> bool {
        self.0.is_stopped() && !self.0.is_error()
    }
}
