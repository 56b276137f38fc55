//! The operations.

use super::ids::{ActivationId, MatrixId, RopeId, VectorId};

/// How a result meets what its output already holds. The numbers are the shaders'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    Replace = 0,
    Add = 1,
    /// Multiplies by the SiLU of it.
    Gate = 2,
}

/// Which two values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Value i with value i + half the turned width.
    Halves,
    Adjacent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    pub heads: u32,
    pub kv_heads: u32,
    pub head_width: u32,
    /// A token sees this many tokens, itself included.
    pub window: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    pub key_heads: u32,
    pub key_width: u32,
    pub value_heads: u32,
    pub value_width: u32,
    pub taps: u32,
    /// Value heads take the key heads in turn, as in GGUF files, and not in runs.
    pub is_tiled: bool,
}

impl DeltaShape {
    /// So many neighbouring value heads share a key head.
    pub fn head_run(&self) -> u32 {
        if self.is_tiled { 1 } else { self.value_heads / self.key_heads }
    }

    /// All queries, then all keys, then all values.
    pub fn channels(&self) -> u32 {
        2 * self.key_heads * self.key_width + self.value_heads * self.value_width
    }

    pub fn matrix_words(&self) -> u32 {
        self.value_heads * self.key_width * self.value_width
    }

    /// The heads' matrices, then the convolution's past inputs, padded to 256 bytes.
    pub fn state_words(&self) -> u32 {
        (self.matrix_words() + (self.taps - 1) * self.channels()).next_multiple_of(64)
    }
}

/// Which of attention's two steps an operation takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Steps {
    Both,
    Store,
    Attend,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// RMS normalization of each group of `width` values. The input may have other values after
    /// each group, which are passed over.
    Norm {
        input: ActivationId,
        output: ActivationId,
        weight: VectorId,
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
        keys: ActivationId,
        head_width: u32,
        pairing: Pairing,
        rope: RopeId,
    },
    /// Adds the keys and values to the stage's cache, and attends to what each row may see.
    Attention {
        queries: ActivationId,
        keys: ActivationId,
        values: ActivationId,
        /// For each head, a query and then a gate, whose sigmoid multiplies the output.
        gates: Option<ActivationId>,
        output: ActivationId,
        shape: AttentionShape,
        steps: Steps,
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
