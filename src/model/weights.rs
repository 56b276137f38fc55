//! A program's weights, found in a checkpoint and checked against their shapes.

use rayon::prelude::*;

use crate::{
    checkpoint::{FileReader, Matrix, Span, Tensors},
    error::{Error, Result},
    program::{Program, Transform, VectorId, Weight},
    quant::Float,
};

/// A vector, which the host reads and decodes itself.
#[derive(Clone)]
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

/// A matrix whose rows are looked up in the file, and never uploaded whole.
#[derive(Clone)]
struct Table {
    matrix: Matrix,
    scale: f32,
}

impl Table {
    fn find(tensors: &Tensors, weight: &Weight, scale: f32) -> Result<Self> {
        Ok(Self {
            matrix: tensors.matrix(&weight.name, &weight.stored_shape, 1, &mut FileReader::default())?,
            scale,
        })
    }

    fn row(&self, row: u32, files: &mut FileReader) -> Result<Vec<f32>> {
        if row >= self.matrix.rows {
            return Err(unknown_token(row, self.matrix.rows.into()));
        }
        Ok(self.matrix.decode(row..row + 1, files)?.into_iter().map(|value| value * self.scale).collect())
    }
}

#[derive(Clone)]
pub struct Weights {
    pub matrices: Vec<Matrix>,
    pub experts: Vec<Matrix>,
    /// Of both.
    pub stored_bytes: u64,
    embedding: Table,
    lookups: Vec<Table>,
    /// Each with its place among all the vectors' values.
    vectors: Vec<(StoredVector, Transform, u32)>,
}

impl Weights {
    pub fn find(program: &Program, tensors: &Tensors) -> Result<Self> {
        let embedding = Table::find(tensors, &program.embedding, program.embedding_scale)?;
        let lookups = program.lookups.iter().map(|lookup| Table::find(tensors, &lookup.table, lookup.scale));
        let lookups = lookups.collect::<Result<_>>()?;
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
        let mut weights = Self { matrices, experts, stored_bytes: 0, embedding, lookups, vectors };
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

    /// Appends a token's row of the embedding.
    pub fn embed(&self, token: u32, files: &mut FileReader, values: &mut Vec<f32>) -> Result<()> {
        values.extend(self.embedding.row(token, files)?);
        Ok(())
    }

    /// These rows of one of the program's lookups. They lie far apart, so many are read at once.
    pub fn look_up(&self, lookup: usize, rows: &[u32]) -> Result<Vec<f32>> {
        let rows =
            rows.par_iter().map_init(FileReader::default, |files, &row| self.lookups[lookup].row(row, files));
        Ok(rows.collect::<Result<Vec<_>>>()?.concat())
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
