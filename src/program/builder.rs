//! Writes a program, one operation after another.

use super::{
    ids::{ActivationId, MatrixId, RESIDUAL, RopeId, VectorId},
    lookup::{Lookup, Ngrams},
    mapping::{Combine, Mapping, Operand},
    op::Op,
    rope::Rope,
    routed::Routed,
    stages::{Activation, Life, Program, Stage, Transform},
    weight::Weight,
};

/// The stage that is being written stands in the place of the head.
pub struct Builder(Program);

impl Builder {
    /// The residual stream starts as rows of `embedding`.
    pub fn new(embedding: Weight) -> Self {
        Self(Program {
            activations: vec![Activation { name: "residual", width: embedding.cols(), life: Life::Carried }],
            embedding,
            embedding_scale: 1.0,
            lookups: Vec::new(),
            input: RESIDUAL,
            pixels: None,
            matrices: Vec::new(),
            experts: Vec::new(),
            vectors: Vec::new(),
            stages: Vec::new(),
            head: Stage { layer: 0, ops: Vec::new(), routed: None },
            logits: RESIDUAL,
            ropes: Vec::new(),
            max_context: 0,
            idle_modules: Vec::new(),
        })
    }

    pub fn scale_embedding(&mut self, scale: f32) {
        self.0.embedding_scale = scale;
    }

    /// Makes the residual so many streams, side by side, each of which starts as the embedding.
    pub fn split_residual(&mut self, streams: u32) {
        let hidden = self.hidden();
        self.0.activations[RESIDUAL.0].width = streams * hidden;
        self.0.input = self.kept("embedding", hidden);
        self.map(self.0.input, RESIDUAL, Mapping::repeat(streams, hidden));
    }

    /// Every stage that uses a name and width gets the same buffer.
    pub fn activation(&mut self, name: &'static str, width: u32) -> ActivationId {
        self.0.activation(name, width, Life::Chunk)
    }

    pub fn kept(&mut self, name: &'static str, width: u32) -> ActivationId {
        self.0.activation(name, width, Life::Kept)
    }

    /// With a buffer that no other stage shares, for what is written before the pass starts.
    pub fn kept_apart(&mut self, name: &'static str, width: u32) -> ActivationId {
        self.0.activations.push(Activation { name, width, life: Life::Kept });
        ActivationId(self.0.activations.len() - 1)
    }

    pub fn carried(&mut self, name: &'static str, width: u32) -> ActivationId {
        self.0.activation(name, width, Life::Carried)
    }

    pub fn width(&self, activation: ActivationId) -> u32 {
        self.0.width(activation)
    }

    pub fn hidden(&self) -> u32 {
        self.0.embedding.cols()
    }

    pub fn embedding(&self) -> &Weight {
        &self.0.embedding
    }

    pub fn vector(&mut self, weight: Weight, transform: Transform) -> VectorId {
        self.0.vectors.push((weight, transform));
        VectorId(self.0.vectors.len() - 1)
    }

    /// Layers that rotate alike share their cosines and sines.
    pub fn rope(&mut self, rope: &Rope) -> RopeId {
        let ropes = &mut self.0.ropes;
        RopeId(ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
            ropes.push(rope.clone());
            ropes.len() - 1
        }))
    }

    /// Has `output`, which must be kept, filled for this stage.
    pub fn look_up(&mut self, table: Weight, ngrams: Option<Ngrams>, scale: f32, output: ActivationId) {
        self.0.lookups.push(Lookup { table, ngrams, scale, output, stage: self.0.stages.len() });
    }

    pub fn leave_idle(&mut self, module: String) {
        self.0.idle_modules.push(module);
    }

    /// After a stage's experts, it closes the stage.
    pub fn push(&mut self, op: Op) {
        let Stage { ops, routed, .. } = &mut self.0.head;
        debug_assert!(routed.is_none() || op.matrix().is_none());
        routed.as_mut().map_or(ops, |routed| &mut routed.closing).push(op);
    }

    pub fn map(&mut self, input: ActivationId, output: ActivationId, mapping: Mapping) {
        let input = if input == output { Operand::Output } else { Operand::Rows(input) };
        self.push(Op::Map { input, output, mapping });
    }

    /// Into an activation that the mapping fills.
    pub fn mapped(&mut self, input: ActivationId, name: &'static str, mapping: Mapping) -> ActivationId {
        let output = self.activation(name, mapping.groups * mapping.width);
        self.map(input, output, mapping);
        output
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
        let matrix = self.matrix(matrix);
        self.push(Op::Linear { input, output, matrix, bias, combine, groups: 1 });
    }

    /// Multiplies each head by its own rows of the matrix.
    pub fn linear_by_head(
        &mut self,
        input: ActivationId,
        matrix: Weight,
        name: &'static str,
    ) -> ActivationId {
        let groups = self.width(input) / matrix.cols();
        let output = self.activation(name, matrix.row_count());
        let matrix = self.matrix(matrix);
        self.push(Op::Linear { input, output, matrix, bias: None, combine: Combine::Replace, groups });
        output
    }

    fn matrix(&mut self, matrix: Weight) -> MatrixId {
        self.0.matrices.push(matrix);
        MatrixId(self.0.matrices.len() - 1)
    }

    /// Gives the stage experts with these matrices, one expert's after another's.
    pub fn route(&mut self, routed: Routed, matrices: impl Iterator<Item = Weight>) {
        self.0.head.routed = Some(Routed { first_matrix: self.0.experts.len(), ..routed });
        self.0.experts.extend(matrices);
    }

    pub fn end_stage(&mut self, layer: usize) {
        let stage =
            std::mem::replace(&mut self.0.head, Stage { layer: layer + 1, ops: Vec::new(), routed: None });
        self.0.stages.push(Stage { layer, ..stage });
    }

    /// The operations since the last stage become the head.
    pub fn finish(self, logits: ActivationId, max_context: u32) -> Program {
        Program { logits, max_context, ..self.0 }
    }
}
