//! Writes a program, one operation after another.

use super::{
    ids::{ActivationId, MatrixId, RESIDUAL, RopeId, VectorId},
    op::{Combine, Op},
    rope::Rope,
    routed::Routed,
    stages::{Activation, Program, Stage, Transform},
    weight::Weight,
};

pub struct Builder {
    embedding: Weight,
    activations: Vec<Activation>,
    matrices: Vec<Weight>,
    experts: Vec<Weight>,
    vectors: Vec<(Weight, Transform)>,
    ropes: Vec<Rope>,
    stages: Vec<Stage>,
    ops: Vec<Op>,
    routed: Option<Routed>,
}

impl Builder {
    /// The residual stream starts as rows of `embedding`.
    pub fn new(embedding: Weight) -> Self {
        let activations = vec![Activation { name: "residual", width: embedding.cols(), is_kept: true }];
        Self {
            embedding,
            activations,
            matrices: vec![],
            experts: vec![],
            vectors: vec![],
            ropes: vec![],
            stages: vec![],
            ops: vec![],
            routed: None,
        }
    }

    /// Every stage that uses a name and width gets the same buffer.
    pub fn activation(&mut self, name: &'static str, width: u32) -> ActivationId {
        let known = self.activations.iter().position(|known| (known.name, known.width) == (name, width));
        ActivationId(known.unwrap_or_else(|| {
            self.activations.push(Activation { name, width, is_kept: false });
            self.activations.len() - 1
        }))
    }

    /// An activation that is kept for every chunk.
    pub fn kept(&mut self, name: &'static str, width: u32) -> ActivationId {
        let activation = self.activation(name, width);
        self.activations[activation.0].is_kept = true;
        activation
    }

    pub fn width(&self, activation: ActivationId) -> u32 {
        self.activations[activation.0].width
    }

    pub fn hidden(&self) -> u32 {
        self.width(RESIDUAL)
    }

    pub fn embedding(&self) -> &Weight {
        &self.embedding
    }

    pub fn vector(&mut self, weight: Weight, transform: Transform) -> VectorId {
        self.vectors.push((weight, transform));
        VectorId(self.vectors.len() - 1)
    }

    /// Layers that rotate alike share their cosines and sines.
    pub fn rope(&mut self, rope: &Rope) -> RopeId {
        RopeId(self.ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
            self.ropes.push(rope.clone());
            self.ropes.len() - 1
        }))
    }

    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    pub fn linear(
        &mut self,
        input: ActivationId,
        matrix: Weight,
        bias: Option<Weight>,
        output: ActivationId,
        combine: Combine,
    ) {
        debug_assert_eq!(matrix.cols() / self.width(input) * self.width(output), matrix.row_count());
        let bias = bias.map(|bias| self.vector(bias, Transform::None));
        self.push(Op::Linear { input, output, matrix: MatrixId(self.matrices.len()), bias, combine });
        self.matrices.push(matrix);
    }

    /// Has the stage end with these experts. `input` and `scores` must be kept.
    pub fn route(
        &mut self,
        input: ActivationId,
        scores: ActivationId,
        experts: Vec<[Weight; Routed::MATRICES]>,
        chosen: u32,
        renormalize: bool,
    ) {
        self.routed = Some(Routed {
            input,
            scores,
            first: self.experts.len() / Routed::MATRICES,
            count: experts.len() as u32,
            chosen,
            renormalize,
            gathered: self.activation("normed", self.hidden()),
            inner: self.activation("inner", experts[0][0].row_count()),
            output: self.activation("expert", self.hidden()),
        });
        self.experts.extend(experts.into_iter().flatten());
    }

    pub fn end_stage(&mut self, layer: usize) {
        self.stages.push(Stage { layer, ops: std::mem::take(&mut self.ops), routed: self.routed.take() });
    }

    /// The operations since the last stage become the head.
    pub fn finish(self, logits: ActivationId, max_context: u32) -> Program {
        let head = Stage {
            layer: self.stages.last().map_or(0, |stage| stage.layer + 1),
            ops: self.ops,
            routed: None,
        };
        let Self { embedding, activations, matrices, experts, vectors, ropes, stages, .. } = self;
        Program {
            embedding,
            input: RESIDUAL,
            pixels: None,
            activations,
            matrices,
            experts,
            vectors,
            stages,
            head,
            logits,
            ropes,
            max_context,
        }
    }
}
