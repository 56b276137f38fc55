//! The two small matrices that adapt one module.

use std::{collections::BTreeMap, ops::Range};

use safetensors::Dtype;

use crate::{
    checkpoint::{FileReader, Span, Tensor},
    error::{Error, Result},
};

/// The module's output gains `scale * up * down * input`.
#[derive(Clone)]
pub struct Factors {
    /// PEFT's A and B.
    pub down: Tensor,
    pub up: Tensor,
    /// With DoRA, a column of the lengths that the rows are scaled to.
    pub magnitudes: Option<Tensor>,
    /// Of each expert, where the factors hold those of several.
    pub rank: u32,
    pub scale: f32,
}

/// By the module's [`key`].
pub type FactorsByModule = BTreeMap<String, Factors>;

/// A name without what depends on the class that the model was loaded as.
pub fn key(name: &str) -> String {
    let parts = name.split('.').skip_while(|part| ["base_model", "model", "language_model"].contains(part));
    Vec::from_iter(parts.map(|part| if part == "block_sparse_moe" { "mlp" } else { part })).join(".")
}

pub fn misfit(tensor: &Tensor, problem: impl std::fmt::Display) -> Error {
    tensor.fault(format_args!(
        "{problem}, so the adapter does not fit this model; use the base model that it was trained on, or if this is that one, merge the adapter with PEFT"
    ))
}

pub fn expect_shape(tensor: &Tensor, shape: [u32; 2]) -> Result<()> {
    if tensor.shape == shape.map(u64::from) {
        return Ok(());
    }
    Err(misfit(tensor, format_args!("has shape {:?} where {shape:?} belongs", tensor.shape)))
}

/// Some rows of a factor, where they lie.
pub fn rows_of(tensor: &Tensor, rows: Range<u32>) -> Tensor {
    let row_bytes = tensor.span.bytes / tensor.shape[0];
    let span = tensor.span.slice(u64::from(rows.start) * row_bytes..u64::from(rows.end) * row_bytes);
    Tensor { shape: vec![rows.len() as u64, tensor.shape[1]], span, ..tensor.clone() }
}

/// A factor in memory, to be rearranged.
pub struct Loaded<'a> {
    tensor: &'a Tensor,
    pub values: Vec<f32>,
}

impl<'a> Loaded<'a> {
    pub fn read(tensor: &'a Tensor) -> Result<Self> {
        let mut values = Vec::new();
        tensor.float()?.decode(&FileReader::default().read_all(&tensor.span)?, &mut values);
        Ok(Self { tensor, values })
    }

    pub fn shape(&self) -> [u32; 2] {
        [0, 1].map(|axis| self.tensor.shape[axis] as u32)
    }

    /// `source` gives the row and column that each of the new matrix's values comes from.
    pub fn pick(&self, [rows, cols]: [u32; 2], source: impl Fn(u32, u32) -> [u32; 2]) -> Tensor {
        let width = self.tensor.shape[1] as usize;
        let places = (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col)));
        let values = places
            .map(|(row, col)| source(row, col))
            .map(|[row, col]| self.values[row as usize * width + col as usize]);
        in_memory(self.tensor.name.clone(), vec![rows.into(), cols.into()], values)
    }
}

pub fn in_memory(name: String, shape: Vec<u64>, values: impl Iterator<Item = f32>) -> Tensor {
    let span = Span::in_memory(values.flat_map(f32::to_le_bytes).collect());
    Tensor { name, dtype: Dtype::F32, block: None, shape, span }
}
