//! A whole program: its stages, and all that they name.

use super::{
    ids::{ActivationId, MatrixId},
    op::{AttentionShape, Op},
    rope::Rope,
    routed::Routed,
    weight::Weight,
};

#[derive(Clone, Debug)]
pub struct Activation {
    pub name: &'static str,
    /// Values in a row.
    pub width: u32,
    /// Each chunk has a buffer of its own, so the values outlive its turn.
    pub is_kept: bool,
}

/// What is done to a small weight once, as it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    None,
    PlusOne,
    NegatedExp,
}

impl Transform {
    pub fn apply(self, value: f32) -> f32 {
        match self {
            Self::None => value,
            Self::PlusOne => 1.0 + value,
            Self::NegatedExp => -value.exp(),
        }
    }
}

/// Operations whose weights must be on the device together while a long prompt passes through
/// them in chunks.
#[derive(Clone, Debug)]
pub struct Stage {
    pub layer: usize,
    pub ops: Vec<Op>,
    pub routed: Option<Routed>,
}

impl Stage {
    pub fn matrices(&self) -> impl Iterator<Item = MatrixId> {
        self.ops.iter().filter_map(|op| match op {
            Op::Linear { matrix, .. } => Some(*matrix),
            _ => None,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Program {
    pub embedding: Weight,
    /// What a pass is given: the residual stream, unless each embedding is followed by a hidden state.
    pub input: ActivationId,
    /// A vision tower's second input. A tower's rows see their whole sequence, which comes in one
    /// pass; it has no head, and its result is in place of the logits.
    pub pixels: Option<ActivationId>,
    pub activations: Vec<Activation>,
    pub matrices: Vec<Weight>,
    /// The experts' matrices, which a pass reads only if a row chooses them.
    pub experts: Vec<Weight>,
    /// Norms, biases and the like, which always stay on the device.
    pub vectors: Vec<(Weight, Transform)>,
    pub stages: Vec<Stage>,
    /// Runs only for the rows that need logits.
    pub head: Stage,
    pub logits: ActivationId,
    pub ropes: Vec<Rope>,
    pub max_context: u32,
}

impl Program {
    pub fn width(&self, activation: ActivationId) -> u32 {
        self.activations[activation.0].width
    }

    pub fn vocabulary(&self) -> u32 {
        self.width(self.logits)
    }

    /// The output head, which a pass reads last. Tied, it has the embedding's name.
    pub fn head_weight(&self) -> &Weight {
        &self.matrices[self.matrices.len() - 1]
    }

    pub fn stages_and_head(&self) -> impl Iterator<Item = &Stage> {
        self.stages.iter().chain([&self.head])
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.stages.iter().flat_map(|stage| &stage.ops)
    }

    pub fn mixtures(&self) -> impl Iterator<Item = &Routed> {
        self.stages.iter().filter_map(|stage| stage.routed.as_ref())
    }

    /// The share of the experts that one token uses.
    pub fn expert_share(&self) -> f64 {
        let chosen: u32 = self.mixtures().map(|routed| routed.chosen).sum();
        let count: u32 = self.mixtures().map(|routed| routed.count).sum();
        f64::from(chosen) / f64::from(count.max(1))
    }

    /// The most experts that a row chooses in one stage.
    pub fn most_chosen(&self) -> u32 {
        self.mixtures().map(|routed| routed.chosen).max().unwrap_or(0)
    }

    /// Each shape of attention, once.
    pub fn attention_shapes(&self) -> Vec<AttentionShape> {
        let mut shapes = Vec::new();
        for op in self.ops() {
            if let Op::Attention { shape, .. } = op
                && !shapes.contains(shape)
            {
                shapes.push(*shape);
            }
        }
        shapes
    }

    pub fn layers(&self) -> usize {
        self.head.layer
    }
}
