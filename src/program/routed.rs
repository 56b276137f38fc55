//! A mixture of experts: each row goes through the few gated MLPs that its scores choose.

use super::ids::{ActivationId, MatrixId};

/// Ends a stage, once all its chunks have their scores, so that an expert serves every row that
/// chose it in one visit. The experts' weighted outputs are added to the residual stream.
#[derive(Clone, Copy, Debug)]
pub struct Routed {
    pub input: ActivationId,
    pub scores: ActivationId,
    /// Among all the program's experts.
    pub first: usize,
    pub count: u32,
    pub chosen: u32,
    /// The chosen experts' weights are scaled to add up to one.
    pub renormalize: bool,
    /// Scratch for one expert's rows.
    pub gathered: ActivationId,
    pub inner: ActivationId,
    pub output: ActivationId,
}

impl Routed {
    /// Gate, up and down.
    pub const MATRICES: usize = 3;

    /// Among the program's expert matrices.
    pub fn matrices(&self, expert: usize) -> [MatrixId; Self::MATRICES] {
        std::array::from_fn(|part| MatrixId((self.first + expert) * Self::MATRICES + part))
    }

    /// Whether so few rows hardly share experts, so that grouping them by expert would gain little.
    pub fn is_sparse(&self, rows: u32) -> bool {
        u64::from(rows) * u64::from(self.chosen) <= 2 * u64::from(self.count)
    }
}
