//! What a pass is given for one sequence, and what it gives back.

use crate::{
    backend::kernel::{CANDIDATES, Candidate, Summary},
    kv::SequenceId,
};

/// Which of a run's rows need logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logits {
    None,
    Last,
    All,
}

/// What is read of each row of logits, beside its summary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail<'a> {
    None,
    Candidates,
    Whole,
    /// For each row, one token's logit.
    Targets(&'a [u32]),
}

/// The tokens of a picture are hashes of it, from here up. No real token comes near.
pub const FIRST_PICTURE_HASH: u32 = 1 << 31;

pub fn is_picture_hash(token: u32) -> bool {
    token >= FIRST_PICTURE_HASH
}

/// What a sequence has in place of tokens. Both take a row's index in the sequence.
pub trait Multimodal {
    /// In time, height and width.
    fn position(&self, index: u32) -> [u32; 3];
    fn embedding(&self, index: u32) -> Option<&[f32]>;
}

/// Rows of one sequence.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub sequence: SequenceId,
    pub tokens: &'a [u32],
    /// The sequence's tokens before these, for a model that looks n-grams up.
    pub earlier: &'a [u32],
    pub logits: Logits,
    pub detail: Detail<'a>,
    /// So many of the last rows give their final hidden states.
    pub hidden_rows: usize,
    /// With these the rows are drafts. Each names an earlier node of the sequence's tree, or none to
    /// follow the sequence's end.
    pub parents: Option<&'a [Option<u32>]>,
    /// For a program whose input is wider than its embedding: the rest of each row. For a tower: the pixels.
    pub extra_input: &'a [f32],
    pub multimodal: Option<&'a dyn Multimodal>,
}

impl<'a> Run<'a> {
    /// Tokens that lengthen the sequence.
    pub fn new(sequence: SequenceId, tokens: &'a [u32], logits: Logits) -> Self {
        Self {
            sequence,
            tokens,
            earlier: &[],
            logits,
            detail: Detail::None,
            hidden_rows: 0,
            parents: None,
            extra_input: &[],
            multimodal: None,
        }
    }

    /// A row's token, and then those before it, the latest first.
    pub fn tokens_back_from(&self, row: usize) -> impl Iterator<Item = u32> {
        let parent = |&row: &usize| match self.parents {
            Some(parents) => parents[row].map(|parent| parent as usize).filter(|&parent| parent < row),
            None => row.checked_sub(1),
        };
        std::iter::successors(Some(row), parent)
            .map(|row| self.tokens[row])
            .chain(self.earlier.iter().rev().copied())
    }

    /// They are its last.
    pub fn logit_rows(&self) -> usize {
        match self.logits {
            Logits::None => 0,
            Logits::Last => 1,
            Logits::All => self.tokens.len(),
        }
    }
}

/// For one run. Each list has what the run asked for, row after row.
#[derive(Default)]
pub struct Output {
    pub summaries: Vec<Summary>,
    pub candidates: Vec<Candidate>,
    pub logits: Vec<f32>,
    /// What the head's matrix is given; for a tower, its embeddings.
    pub hidden: Vec<f32>,
}

impl Output {
    /// Empty unless they were asked for.
    pub fn logits_of(&self, row: usize) -> &[f32] {
        let width = self.logits.len() / self.summaries.len();
        &self.logits[row * width..][..width]
    }

    pub fn candidates_of(&self, row: usize) -> &[Candidate] {
        &self.candidates[row * CANDIDATES..][..CANDIDATES]
    }
}
