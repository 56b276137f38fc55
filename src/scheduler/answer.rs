//! One answer as it grows: its tokens, its text, and whether it has ended.

use serde::Serialize;

use crate::{
    backend::kernel::Summary,
    error::{Error, Result},
    sampling::{Sampler, keep_best},
    text::{Ending, Grammar, Piece, PieceStream, Reply, ReplyReader},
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
    /// Parts the text that has passed the stop strings, for a stream that does not part it before them.
    pub follower: Option<ReplyReader>,
    pub grammar: Option<Grammar>,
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
    pub pieces: Vec<Piece>,
    pub reply: Reply,
    follower: Option<ReplyReader>,
    alternatives: Option<usize>,
    end_tokens: Vec<u32>,
    stream: PieceStream,
    shown_bytes: usize,
    grammar: Option<Grammar>,
    /// Up to the last that showed any thinking.
    pub thinking_tokens: usize,
    /// Why its grammar could not go on. That ends no other answer.
    pub failure: Option<Error>,
}

impl Answer {
    pub fn new(rules: Rules) -> Self {
        let Rules { sampler, stream, end_tokens, max_tokens, alternatives, follower, grammar } = rules;
        Self {
            token_ids: Vec::new(),
            logprobs: Vec::new(),
            text: String::new(),
            finish_reason: (max_tokens == 0).then_some(FinishReason::Length),
            max_tokens,
            sampler,
            choices: Vec::new(),
            alternatives,
            pieces: Vec::new(),
            reply: Reply::default(),
            follower,
            end_tokens,
            stream,
            shown_bytes: 0,
            grammar,
            thinking_tokens: 0,
            failure: None,
        }
    }

    pub fn tokens_left(&self) -> usize {
        self.max_tokens - self.token_ids.len()
    }

    /// Whether a row's summary is not enough to draw from.
    pub fn needs_logits(&self) -> bool {
        !self.sampler.is_plain_greedy() || self.alternatives.unwrap_or(0) > 0 || self.grammar.is_some()
    }

    /// Draws the next token. `logits` may be empty unless it [needs](Self::needs_logits) them.
    pub fn advance(&mut self, summary: &Summary, logits: &[f32]) -> Result<u32> {
        let token = match self.choose(summary, logits) {
            Ok(token) => token,
            Err(error) => return self.fail(error).map(|()| summary.best),
        };
        if self.end_tokens.contains(&token) {
            return self.finish(FinishReason::Stop).map(|()| token);
        }
        let mut alternatives = Vec::new();
        if let Some(count) = self.alternatives {
            alternatives.extend((0..).zip(logits.iter().map(|&logit| summary.logprob(logit))));
            keep_best(&mut alternatives, count);
        }
        let logit = logits.get(token as usize).copied().unwrap_or(summary.best_logit);
        self.push(Choice { drawn: (token, summary.logprob(logit)), alternatives }).map(|()| token)
    }

    fn choose(&mut self, summary: &Summary, logits: &[f32]) -> Result<u32> {
        if self.sampler.is_plain_greedy()
            && self.grammar.as_mut().is_none_or(|grammar| grammar.allows(summary.best))
        {
            return Ok(summary.best);
        }
        let mut scores = logits.to_vec();
        self.grammar.iter_mut().try_for_each(|grammar| grammar.mask(&mut scores))?;
        Ok(self.sampler.draw(scores))
    }

    /// Adds the tokens that the grammar leaves no choice about, and gives them. They are certain, so their
    /// log-probability is 0.
    pub fn add_forced(&mut self) -> Result<&[u32]> {
        let start = self.token_ids.len();
        let grammar = self.grammar.as_mut().filter(|_| self.finish_reason.is_none());
        for token in grammar.map(Grammar::forced).unwrap_or_default() {
            if self.finish_reason.is_none() {
                let alternatives = Vec::from_iter((self.alternatives > Some(0)).then_some((token, 0.0)));
                self.push(Choice { drawn: (token, 0.0), alternatives })?;
            }
        }
        Ok(&self.token_ids[start..])
    }

    fn fail(&mut self, error: Error) -> Result<()> {
        self.failure = Some(error);
        self.finish(FinishReason::Length)
    }

    fn push(&mut self, choice: Choice) -> Result<()> {
        let (token, logprob) = choice.drawn;
        if let Some(Err(error)) = self.grammar.as_mut().map(|grammar| grammar.accept(token)) {
            return self.fail(error);
        }
        self.sampler.accept(token);
        self.token_ids.push(token);
        self.logprobs.push(logprob);
        self.choices.extend(self.alternatives.map(|_| choice));
        let pieces = self.stream.push(token)?;
        self.add(pieces);
        if self.stream.scanner.has_stopped() {
            self.finish_reason = Some(FinishReason::Stop);
            self.finish_follower(Ending::Whole);
        } else if self.grammar.as_ref().is_some_and(Grammar::is_complete) {
            self.finish(FinishReason::Stop)?;
        } else if self.token_ids.len() == self.max_tokens {
            self.finish(FinishReason::Length)?;
        }
        Ok(())
    }

    pub fn stop_string(&self) -> Option<String> {
        self.stream.scanner.found().map(str::to_owned)
    }

    fn add(&mut self, pieces: Vec<Piece>) {
        self.text.extend(pieces.iter().map(Piece::text));
        let pieces = match &mut self.follower {
            Some(follower) => pieces.iter().flat_map(|piece| follower.push(piece.text())).collect(),
            None => pieces,
        };
        self.add_to_reply(pieces);
    }

    fn finish_follower(&mut self, ending: Ending) {
        let held = self.follower.as_mut().map_or(Vec::new(), |follower| follower.finish(ending));
        self.add_to_reply(held);
    }

    fn add_to_reply(&mut self, pieces: Vec<Piece>) {
        if pieces.iter().any(|piece| matches!(piece, Piece::Thinking(_))) {
            self.thinking_tokens = self.token_ids.len();
        }
        pieces.iter().for_each(|piece| self.reply.add(piece));
        self.pieces.extend(pieces);
    }

    pub fn finish(&mut self, reason: FinishReason) -> Result<()> {
        if self.finish_reason.is_none() {
            let ending = if reason == FinishReason::Stop { Ending::Whole } else { Ending::Cut };
            let pieces = self.stream.finish(ending)?;
            self.add(pieces);
            self.finish_follower(ending);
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
