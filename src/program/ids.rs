//! How operations name what they use.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActivationId(pub usize);

/// Matrices are numbered in the order in which a pass reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MatrixId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub usize);

pub const RESIDUAL: ActivationId = ActivationId(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RopeId(pub usize);
