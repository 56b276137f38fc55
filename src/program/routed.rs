//! A mixture of experts: each row goes through the few gated MLPs that its scores choose.

use super::{
    ids::{ActivationId, MatrixId, VectorId},
    op::Op,
};

/// How scores become the chosen experts' weights.
#[derive(Clone, Copy, Debug)]
pub struct Gating {
    /// Or else a softmax over all the scores.
    pub is_sigmoid: bool,
    /// The chosen experts' weights are scaled to add up to one.
    pub renormalize: bool,
    pub scale: f32,
    /// Experts are chosen only from the groups whose best two are best. This needs the sigmoid.
    pub groups: u32,
    pub chosen_groups: u32,
}

impl Gating {
    /// The router's workgroup has a thread for each group, and room for each sigmoid.
    pub const MAX_GROUPS: u32 = 64;
    pub const MAX_SIGMOID_EXPERTS: u32 = 2048;

    pub fn softmax(renormalize: bool) -> Self {
        Self { is_sigmoid: false, renormalize, scale: 1.0, groups: 1, chosen_groups: 1 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Router {
    /// It is kept.
    pub scores: ActivationId,
    pub count: u32,
    pub chosen: u32,
    pub gating: Gating,
    /// Added to the sigmoids for the choice, but not for the weights.
    pub choice_bias: Option<VectorId>,
    /// Each multiplies its expert's weight.
    pub factors: Option<VectorId>,
}

impl Router {
    /// Whether so few rows hardly share experts, so that grouping them by expert would gain little.
    pub fn is_sparse(&self, rows: u32) -> bool {
        u64::from(rows) * u64::from(self.chosen) <= 2 * u64::from(self.count)
    }
}

/// Ends a stage, once all its chunks have their scores, so that an expert serves every row that
/// chose it in one visit.
#[derive(Clone, Debug)]
pub struct Routed {
    pub router: Router,
    /// It is kept, and only products read it.
    pub input: ActivationId,
    /// The experts' weighted outputs are added to this, which is kept.
    pub sum: ActivationId,
    /// Products and mappings from `input` to `output`. They number an expert's own matrices from 0, and a bias
    /// holds one expert's after another's.
    pub ops: Vec<Op>,
    /// Among the program's expert matrices.
    pub first_matrix: usize,
    /// Scratch for one expert's rows.
    pub gathered: ActivationId,
    pub output: ActivationId,
    /// What the stage does once the sum is whole. None of it is a product.
    pub closing: Vec<Op>,
}

impl Routed {
    pub fn matrices_each(&self) -> usize {
        self.ops.iter().filter_map(Op::matrix).count()
    }

    /// Among the program's expert matrices.
    pub fn matrices(&self, expert: usize) -> impl Iterator<Item = MatrixId> + Clone + use<> {
        let each = self.matrices_each();
        (self.first_matrix + expert * each..).take(each).map(MatrixId)
    }

    pub fn matrix(&self, expert: usize, own: MatrixId) -> MatrixId {
        MatrixId(self.first_matrix + expert * self.matrices_each() + own.0)
    }
}
