//! The operations.

use super::{
    ids::{ActivationId, MatrixId, RopeId, VectorId},
    mapping::{Combine, Mapping, Operand},
    shapes::{AttentionShape, ConvolutionShape, DeltaShape},
};

/// Which two values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Value i with value i + half the turned width.
    Halves,
    Adjacent,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// RMS normalization of each group of `width` values. The input may have other values after
    /// each group, which are passed over.
    Norm {
        input: ActivationId,
        output: ActivationId,
        weight: Option<VectorId>,
        width: u32,
        epsilon: f32,
        /// Each group has a weight of its own: `weight` and the vectors after it.
        weight_per_group: bool,
        combine: Combine,
    },
    LayerNorm {
        input: ActivationId,
        output: ActivationId,
        weight: VectorId,
        bias: VectorId,
        epsilon: f32,
    },
    /// In place.
    Gelu {
        values: ActivationId,
        is_exact: bool,
    },
    /// A matrix that is wider than its input takes several consecutive rows as one.
    Linear {
        input: ActivationId,
        output: ActivationId,
        matrix: MatrixId,
        bias: Option<VectorId>,
        combine: Combine,
        /// The input and the matrix's rows are cut into so many parts, each of which meets only its own.
        groups: u32,
    },
    Map {
        input: Operand,
        output: ActivationId,
        mapping: Mapping,
    },
    /// Adds each row, times the sigmoid of its one gate.
    AddGated {
        input: ActivationId,
        gate: ActivationId,
        output: ActivationId,
    },
    /// Turns queries and keys in place.
    Rotate {
        queries: ActivationId,
        keys: Option<ActivationId>,
        head_width: u32,
        pairing: Pairing,
        rope: RopeId,
    },
    /// Adds keys and values to the stage's cache. Latent attention has no values of its own.
    Store {
        keys: ActivationId,
        values: Option<ActivationId>,
        shape: AttentionShape,
    },
    /// Adds an indexer's keys to the cache, and chooses what the stage's attention sees. A group's key is the
    /// mean of its `keys`, normalized by the mean of its `plain_keys`.
    Select {
        queries: ActivationId,
        keys: ActivationId,
        plain_keys: ActivationId,
        epsilon: f32,
        shape: AttentionShape,
    },
    /// Attends to what each row may see. A stage that stores nothing reads the latest cache of this shape.
    Attend {
        queries: ActivationId,
        /// For each head, a query and then a gate, whose sigmoid multiplies the output.
        gates: Option<ActivationId>,
        /// For each head, a score that joins the softmax and has no value.
        sinks: Option<VectorId>,
        /// Of the scores.
        scale: f32,
        output: ActivationId,
        shape: AttentionShape,
    },
    /// A causal convolution, then SiLU. `spare` is as wide as the output.
    Convolve {
        input: ActivationId,
        output: ActivationId,
        spare: ActivationId,
        taps: VectorId,
        shape: ConvolutionShape,
    },
    /// Gated DeltaNet: a causal convolution from `input` into `convolved`, then the delta rule.
    DeltaNet {
        input: ActivationId,
        convolved: ActivationId,
        decay: ActivationId,
        strength: ActivationId,
        output: ActivationId,
        taps: VectorId,
        decay_rate: VectorId,
        decay_bias: VectorId,
        shape: DeltaShape,
    },
}

impl Op {
    /// A product with all of the input.
    pub fn linear(input: ActivationId, matrix: MatrixId, output: ActivationId, combine: Combine) -> Self {
        Self::Linear { input, output, matrix, bias: None, combine, groups: 1 }
    }

    pub fn matrix(&self) -> Option<MatrixId> {
        if let Self::Linear { matrix, .. } = self { Some(*matrix) } else { None }
    }

    /// What moves its state on; nothing unless it is recurrent.
    pub fn recurrent_inputs(&self) -> Vec<ActivationId> {
        match *self {
            Self::DeltaNet { input, decay, strength, .. } => vec![input, decay, strength],
            Self::Convolve { input, .. } => vec![input],
            _ => Vec::new(),
        }
    }

    pub fn state_words(&self) -> Option<u32> {
        match self {
            Self::DeltaNet { shape, .. } => Some(shape.state_words()),
            Self::Convolve { shape, .. } => Some(shape.state_words()),
            _ => None,
        }
    }
}
