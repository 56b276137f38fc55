//! A whole program: its stages, and all that they name.

use super::{
    ids::{ActivationId, MatrixId},
    lookup::Lookup,
    op::Op,
    rope::Rope,
    routed::Routed,
    shapes::AttentionShape,
    weight::Weight,
};

#[derive(Clone, Debug)]
pub struct Activation {
    pub name: &'static str,
    /// Values in a row.
    pub width: u32,
    pub life: Life,
}

/// How long an activation's values last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Life {
    /// Until the next chunk's turn.
    Chunk,
    /// Each chunk has a buffer of its own.
    Kept,
    /// Likewise, and the values follow a pass from one processor to the other.
    Carried,
}

/// What is done to a small weight once, as it is loaded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transform {
    None,
    PlusOne,
    NegatedExp,
    Times(f32),
}

impl Transform {
    pub fn apply(self, value: f32) -> f32 {
        match self {
            Self::None => value,
            Self::PlusOne => 1.0 + value,
            Self::NegatedExp => -value.exp(),
            Self::Times(factor) => factor * value,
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
    pub fn writes_cache(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Store { .. }) || op.state_words().is_some())
    }

    pub fn matrices(&self) -> impl Iterator<Item = MatrixId> {
        self.ops.iter().filter_map(Op::matrix)
    }
}

#[derive(Clone, Debug)]
pub struct Program {
    pub embedding: Weight,
    pub embedding_scale: f32,
    pub lookups: Vec<Lookup>,
    /// Where the embeddings go: the residual stream, unless that is wider or each is followed by a hidden state.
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
    /// Modules that a checkpoint may hold, though the model never uses them.
    pub idle_modules: Vec<String>,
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
        let chosen: u32 = self.mixtures().map(|routed| routed.router.chosen).sum();
        let count: u32 = self.mixtures().map(|routed| routed.router.count).sum();
        f64::from(chosen) / f64::from(count.max(1))
    }

    /// The most experts that a row chooses in one stage.
    pub fn most_chosen(&self) -> u32 {
        self.mixtures().map(|routed| routed.router.chosen).max().unwrap_or(0)
    }

    /// Each shape of attention, once.
    pub fn attention_shapes(&self) -> Vec<AttentionShape> {
        let mut shapes = Vec::new();
        for op in self.ops() {
            if let Op::Attend { shape, .. } = op
                && !shapes.contains(shape)
            {
                shapes.push(*shape);
            }
        }
        shapes
    }

    /// What one stage leaves to later ones.
    pub fn carried(&self) -> impl Iterator<Item = ActivationId> {
        (0..self.activations.len()).filter(|&id| self.activations[id].life == Life::Carried).map(ActivationId)
    }

    /// The length beyond which all of a sequence is rotated in another way.
    pub fn most_short_tokens(&self) -> Option<u32> {
        self.ropes.iter().find_map(|rope| Some(rope.long.as_ref()?.most_short_tokens))
    }

    /// An indexer finds a group by its position, so each drafted token must lie at its own.
    pub fn needs_drafts_in_a_chain(&self) -> bool {
        self.ops().any(|op| matches!(op, Op::Select { .. }))
    }

    /// Every stage that uses a name and width gets the same buffer.
    pub fn activation(&mut self, name: &'static str, width: u32, life: Life) -> ActivationId {
        let known = self.activations.iter().position(|known| (known.name, known.width) == (name, width));
        let id = known.unwrap_or_else(|| {
            self.activations.push(Activation { name, width, life });
            self.activations.len() - 1
        });
        self.activations[id].life = self.activations[id].life.max(life);
        ActivationId(id)
    }

    pub fn layers(&self) -> usize {
        self.head.layer
    }
}
