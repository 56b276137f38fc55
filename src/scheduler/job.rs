//! One request on its way through the scheduler.

use std::time::Instant;

use super::answer::{Answer, Choice};
use crate::{
    draft::RequestId, error::Result, kv::SequenceId, runtime::Output, text::Piece, trace::Counts,
    vision::Pictures,
};

/// What a caller hears while an answer is computed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// More of the answer. It never ends inside a character or a possible stop string.
    Text(&'a str),
    /// The share of the images and video frames that has been through the vision tower, from 0 to 1.
    Pictures(f32),
    /// The share of the prompt that is computed, from 0 to 1.
    Prompt(f32),
    /// The share of a decoding pass that is done, from 0 to 1.
    Pass(f32),
}

pub enum Notice<'a> {
    Event(Event<'a>),
    /// For a request that asked for alternatives. They come before their text.
    Choices(Vec<Choice>),
    /// For a request that asked for its reply in parts.
    Pieces(Vec<Piece>),
}

pub type Listener<'a> = &'a mut dyn FnMut(RequestId, Notice);

pub struct Job {
    pub id: RequestId,
    /// The prompt, with hashes in place of its pictures' tokens, then the answer.
    pub tokens: Vec<u32>,
    pub pictures: Pictures,
    pub prompt_tokens: usize,
    pub answer: Answer,
    /// Of the prompt, those that another request had computed.
    pub reused: usize,
    /// The length that the conversation's next turn will start with, if a recurrent state is to be kept there.
    pub turn_snapshot: Option<usize>,
    /// When its first pass began, and the totals then.
    pub started: Option<(Instant, Counts)>,
    pub first_token: Option<Instant>,
    /// Tokens drawn, an end token included.
    pub drawn: usize,
    /// The passes after the prefill's.
    pub passes: usize,
    pub drafted: usize,
    pub accepted: usize,
}

impl Job {
    pub fn new(id: RequestId, mut prompt: Vec<u32>, pictures: Pictures, answer: Answer) -> Self {
        pictures.hash_placeholders(&mut prompt);
        Self {
            id,
            prompt_tokens: prompt.len(),
            tokens: prompt,
            pictures,
            answer,
            reused: 0,
            turn_snapshot: None,
            started: None,
            first_token: None,
            drawn: 0,
            passes: 0,
            drafted: 0,
            accepted: 0,
        }
    }

    /// Those that may come from the prefix cache. The last must be computed, for its logits.
    pub(super) fn reusable_tokens(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }

    pub(super) fn is_finished(&self) -> bool {
        self.answer.finish_reason.is_some()
    }

    /// Draws the next token from a row of logits.
    pub(super) fn draw(&mut self, output: &Output, row: usize) -> Result<u32> {
        let token = self.answer.advance(&output.summaries[row], output.logits_of(row))?;
        self.tokens.push(token);
        self.drawn += 1;
        self.first_token.get_or_insert_with(Instant::now);
        Ok(token)
    }
}

/// A job that has its place in the cache.
pub struct Running {
    pub job: Job,
    pub sequence: SequenceId,
    /// The tokens that the sequence holds.
    pub computed: usize,
    /// A length at which other requests will want to go on from this one.
    pub shared_snapshot: Option<usize>,
}

impl Running {
    pub fn snapshots(&self) -> impl Iterator<Item = usize> {
        self.shared_snapshot.into_iter().chain(self.job.turn_snapshot)
    }

    /// How many tokens its next pass may take: all that are not computed, or those up to a snapshot.
    pub fn pending(&self) -> usize {
        let stop = self.snapshots().filter(|&length| length > self.computed).min();
        stop.unwrap_or(self.job.tokens.len()) - self.computed
    }

    pub fn is_decoding(&self) -> bool {
        self.job.drawn > 0 && self.computed + 1 == self.job.tokens.len()
    }
}
