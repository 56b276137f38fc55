//! What every drafter does.

use super::tree::Tree;
use crate::{error::Result, sampling::Sampler};

/// Names a request among those of one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// A request that is decoding.
pub struct Query<'a> {
    pub id: RequestId,
    /// The model has not seen its last token yet.
    pub history: &'a [u32],
    pub sampler: &'a Sampler,
    /// Of the deepest node that is of any use.
    pub depth: u32,
}

/// What is worth drafting for the coming pass.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For each request.
    pub nodes: usize,
    /// A less probable node would not pay for its row.
    pub least_probability: f32,
    /// What a token is worth, to set against the drafter's own time.
    pub token_seconds: f64,
}

pub trait Drafter: Send {
    /// A tree for each query.
    fn propose(&mut self, queries: &[Query], limits: Limits) -> Result<Vec<Tree>>;

    /// Of how many of a request's latest tokens it wants the model's hidden states.
    fn hidden_rows(&self) -> usize {
        0
    }

    /// Hears the hidden states of the rows that have just joined a request's sequence.
    fn observe(&mut self, _id: RequestId, _hidden: &[f32]) {}

    /// The request has stopped running.
    fn forget(&mut self, id: RequestId);
}
