//! One request on its way through the scheduler.

use std::{ops::Range, time::Instant};

use super::{
    answer::{Answer, Choice},
    pooling::{Pooler, Pooling},
};
use crate::{
    draft::RequestId,
    error::Result,
    kv::{SequenceId, disk::Digest},
    runtime::Output,
    text::Piece,
    trace::Counts,
    vision::Pictures,
};

/// A request's first plan has room for so much of the answer.
const EXPECTED_ANSWER_TOKENS: usize = 256;

/// The tokens to reserve for a prompt and the start of its answer.
pub fn expected_length(prompt_tokens: usize, max_tokens: usize) -> u32 {
    (prompt_tokens + max_tokens.min(EXPECTED_ANSWER_TOKENS)) as u32
}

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
    /// The same text, parted into thinking, content and calls.
    Pieces(Vec<Piece>),
    /// In place of an answer.
    Embedding(Vec<f32>),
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
    /// The length that other conversations with its system message will start with, if the disk is to keep that.
    pub shared_start: Option<usize>,
    /// For the disk, since the hashes among the tokens last only as long as the process.
    pub picture_digests: Vec<(Range<u32>, Digest)>,
    /// With one, the job draws no token.
    pub pooler: Option<Pooler>,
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
            shared_start: None,
            picture_digests: Vec::new(),
            pooler: None,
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
        let needs_every_row = self.pooler.as_ref().is_some_and(|pooler| pooler.pooling == Pooling::Mean);
        &self.tokens[..if needs_every_row { 0 } else { self.tokens.len() - 1 }]
    }

    pub(super) fn expected_length(&self) -> u32 {
        expected_length(self.tokens.len(), self.answer.tokens_left())
    }

    /// Says whether the grammar forced any tokens. The next pass takes them all, as it would a prompt's.
    pub fn add_forced(&mut self) -> Result<bool> {
        let forced = self.answer.add_forced()?;
        self.tokens.extend(forced);
        self.drawn += if self.drawn > 0 { forced.len() } else { 0 };
        Ok(!forced.is_empty())
    }

    pub(super) fn is_finished(&self) -> bool {
        self.answer.finish_reason.is_some()
    }

    /// Draws the next token from a row of logits. Gives it, unless forced ones follow it.
    pub(super) fn draw(&mut self, output: &Output, row: usize) -> Result<Option<u32>> {
        let token = self.answer.advance(&output.summaries[row], output.logits_of(row))?;
        self.tokens.push(token);
        self.drawn += 1;
        self.first_token.get_or_insert_with(Instant::now);
        Ok((!self.add_forced()?).then_some(token))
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
    /// The lengths at which its state goes to the disk.
    pub pauses: Vec<usize>,
}

impl Running {
    pub fn snapshots(&self) -> impl Iterator<Item = usize> {
        self.shared_snapshot.into_iter().chain(self.job.turn_snapshot)
    }

    /// How many tokens its next pass may take: all that are not computed, or those up to a snapshot.
    pub fn pending(&self) -> usize {
        let stop = self
            .snapshots()
            .chain(self.pauses.iter().copied())
            .filter(|&length| length > self.computed)
            .min();
        stop.unwrap_or(self.job.tokens.len()) - self.computed
    }

    pub fn is_decoding(&self) -> bool {
        self.job.drawn > 0 && self.computed + 1 == self.job.tokens.len()
    }
}
