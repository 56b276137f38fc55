//! One answer as it grows: its tokens, its text, and whether it has ended.

use serde::Serialize;

use crate::{
    backend::kernel::Summary,
    error::Result,
    sampling::{Sampler, keep_best},
    text::{Ending, Piece, PieceStream},
};

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// At an end token or a stop string.
    Stop,
    /// At the token limit, or with the context or the memory full.
    Length,
}

/// How an answer is drawn, read and ended.
pub struct Rules {
    pub sampler: Sampler,
    pub stream: PieceStream,
    pub end_tokens: Vec<u32>,
    pub max_tokens: usize,
    /// Each token is reported with so many of the most probable ones.
    pub alternatives: Option<usize>,
    /// The reply is reported in pieces.
    pub parts_reply: bool,
}

/// A token that was drawn and the most probable ones, each with its log-probability.
pub struct Choice {
    pub drawn: (u32, f32),
    pub alternatives: Vec<(u32, f32)>,
}

pub struct Answer {
    pub token_ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub text: String,
    pub finish_reason: Option<FinishReason>,
    max_tokens: usize,
    pub sampler: Sampler,
    /// Those that the caller asked for and has not heard yet.
    pub choices: Vec<Choice>,
    /// Likewise.
    pub pieces: Option<Vec<Piece>>,
    alternatives: Option<usize>,
    end_tokens: Vec<u32>,
    stream: PieceStream,
    shown_bytes: usize,
}

impl Answer {
    pub fn new(rules: Rules) -> Self {
        let Rules { sampler, stream, end_tokens, max_tokens, alternatives, parts_reply } = rules;
        Self {
            token_ids: Vec::new(),
            logprobs: Vec::new(),
            text: String::new(),
            finish_reason: (max_tokens == 0).then_some(FinishReason::Length),
            max_tokens,
            sampler,
            choices: Vec::new(),
            alternatives,
            pieces: parts_reply.then(Vec::new),
            end_tokens,
            stream,
            shown_bytes: 0,
        }
    }

    pub fn tokens_left(&self) -> usize {
        self.max_tokens - self.token_ids.len()
    }

    /// Whether a row's summary is not enough to draw from.
    pub fn needs_logits(&self) -> bool {
        !self.sampler.is_plain_greedy() || self.alternatives.unwrap_or(0) > 0
    }

    /// Draws the next token. `logits` may be empty unless it [needs](Self::needs_logits) them.
    pub fn advance(&mut self, summary: &Summary, logits: &[f32]) -> Result<u32> {
        let token = if self.needs_logits() { self.sampler.draw(logits) } else { summary.best };
        let logit = logits.get(token as usize).copied().unwrap_or(summary.best_logit);
        if self.end_tokens.contains(&token) {
            return self.finish(FinishReason::Stop).map(|()| token);
        }
        self.sampler.accept(token);
        self.token_ids.push(token);
        self.logprobs.push(summary.logprob(logit));
        if let Some(count) = self.alternatives {
            let mut alternatives =
                Vec::from_iter((0..).zip(logits.iter().map(|&logit| summary.logprob(logit))));
            keep_best(&mut alternatives, count);
            self.choices.push(Choice { drawn: (token, summary.logprob(logit)), alternatives });
        }
        let pieces = self.stream.push(token)?;
        self.add(pieces);
        if self.stream.scanner.has_stopped() {
            self.finish_reason = Some(FinishReason::Stop);
        } else if self.token_ids.len() == self.max_tokens {
            self.finish(FinishReason::Length)?;
        }
        Ok(token)
    }

    fn add(&mut self, pieces: Vec<Piece>) {
        self.text.extend(pieces.iter().map(Piece::text));
        if let Some(unheard) = &mut self.pieces {
            unheard.extend(pieces);
        }
    }

    pub fn finish(&mut self, reason: FinishReason) -> Result<()> {
        if self.finish_reason.is_none() {
            let pieces =
                self.stream.finish(if reason == FinishReason::Stop { Ending::Whole } else { Ending::Cut })?;
            self.add(pieces);
            self.finish_reason =
                Some(if self.stream.scanner.has_stopped() { FinishReason::Stop } else { reason });
        }
        Ok(())
    }

    /// The text since the last call, if there is any.
    pub fn new_text(&mut self) -> Option<&str> {
        let start = std::mem::replace(&mut self.shown_bytes, self.text.len());
        (start < self.text.len()).then(|| &self.text[start..])
    }
}
