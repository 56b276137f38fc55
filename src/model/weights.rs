//! A program's weights, found in a checkpoint and checked against their shapes.

use rayon::prelude::*;

use crate::{
    checkpoint::{FileReader, Matrix, Span, Tensors, TileLayout},
    error::{Error, Result},
    program::{Program, Transform, VectorId, Weight},
    quant::{Float, Tile},
};

/// A vector, which the host reads and decodes itself.
struct StoredVector {
    span: Span,
    float: Float,
}

impl StoredVector {
    fn find(tensors: &Tensors, weight: &Weight) -> Result<Self> {
        let (span, float) = tensors.floats(&weight.name, &weight.stored_shape)?;
        let row_bytes = u64::from(weight.cols()) * float.bytes();
        let rows = u64::from(weight.rows.start) * row_bytes..u64::from(weight.rows.end) * row_bytes;
        Ok(Self { span: span.slice(rows), float })
    }

    fn values(&self) -> u64 {
        self.span.bytes / self.float.bytes()
    }
}

pub struct Weights {
    pub matrices: Vec<Matrix>,
    pub experts: Vec<Matrix>,
    /// Of both.
    pub stored_bytes: u64,
    embedding: Matrix,
    /// Each with its place among all the vectors' values.
    vectors: Vec<(StoredVector, Transform, u32)>,
}

impl Weights {
    pub fn find(program: &Program, tensors: &Tensors) -> Result<Self> {
        let Weight { name, stored_shape, .. } = &program.embedding;
        if tensors.get(name)?.block.is_none() {
            tensors.floats(name, stored_shape)?;
        }
        let embedding = tensors.matrix(name, stored_shape, 1, &mut FileReader::default())?;
        let matrices = find_matrices(&program.matrices, tensors)?;
        let experts = find_matrices(&program.experts, tensors)?;
        let mut vectors = Vec::new();
        let mut at = 0;
        for (weight, transform) in &program.vectors {
            let rows = StoredVector::find(tensors, weight)?;
            let values = rows.values() as u32;
            vectors.push((rows, *transform, at));
            at += values;
        }
        let mut weights = Self { matrices, experts, stored_bytes: 0, embedding, vectors };
        weights.count_bytes();
        Ok(weights)
    }

    /// To be called after any change of the matrices.
    pub fn count_bytes(&mut self) {
        let matrices = self.matrices.iter().chain(&self.experts);
        self.stored_bytes = matrices.map(|matrix| matrix.tile(0..matrix.rows).stored_bytes()).sum();
    }

    pub fn vector_at(&self, vector: VectorId) -> u32 {
        self.vectors[vector.0].2
    }

    pub fn vector_bytes(&self) -> u64 {
        self.vectors.iter().map(|(rows, ..)| 4 * rows.values()).sum()
    }

    pub fn read_vector(&self, vector: VectorId, files: &mut FileReader) -> Result<Vec<f32>> {
        let (rows, transform, _) = &self.vectors[vector.0];
        let mut values = Vec::new();
        rows.float.decode(&files.read_all(&rows.span)?, &mut values);
        Ok(values.into_iter().map(|value| transform.apply(value)).collect())
    }

    /// Every vector, one after another.
    pub fn read_vectors(&self, files: &mut FileReader) -> Result<Vec<f32>> {
        let vectors = (0..self.vectors.len()).map(|vector| self.read_vector(VectorId(vector), files));
        Ok(vectors.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Appends a token's row of the embedding, which is looked up in the file and never uploaded whole.
    pub fn embed(&self, token: u32, files: &mut FileReader, values: &mut Vec<f32>) -> Result<()> {
        if token >= self.embedding.rows {
            return Err(unknown_token(token, self.embedding.rows.into()));
        }
        let TileLayout { format, header, pieces, cols, .. } = self.embedding.tile(token..token + 1);
        let start = values.len();
        values.resize(start + cols as usize, 0.0);
        Tile { format, header: &header, bytes: &files.read_all(&pieces[0].1)? }
            .decode_row(0, &mut values[start..]);
        Ok(())
    }
}

/// Each quantized matrix costs a small read, and experts come in tens of thousands.
fn find_matrices(weights: &[Weight], tensors: &Tensors) -> Result<Vec<Matrix>> {
    let found = weights.par_iter().with_min_len(1024).map_init(FileReader::default, |files, weight| {
        let stored = tensors.matrix(&weight.name, &weight.stored_shape, weight.row_axes, files)?;
        Ok(Matrix { rows: weight.row_count(), first_row: weight.rows.start, ..stored })
    });
    // In order, so that of several faults the same one is always named.
    found.collect::<Vec<_>>().into_iter().collect()
}

pub fn unknown_token(token: u32, vocabulary: u64) -> Error {
    Error::InvalidInput(format!(
        "token {token} is beyond the model's {vocabulary}; use the tokenizer that came with the weights"
    ))
}
