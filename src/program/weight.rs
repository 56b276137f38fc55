//! Names a stored tensor, or some of its rows.

use std::ops::Range;

/// Some rows of a stored tensor: all of them, unless it fuses several projections or experts.
#[derive(Clone, Debug)]
pub struct Weight {
    pub name: String,
    pub stored_shape: Vec<u32>,
    /// So many of the first axes number the rows.
    pub row_axes: usize,
    pub rows: Range<u32>,
    /// Small, and a slight error in it changes which experts run, so it is never compressed.
    pub is_sensitive: bool,
}

impl Weight {
    pub fn whole(name: String, shape: &[u32]) -> Self {
        Self { name, stored_shape: shape.to_vec(), row_axes: 1, rows: 0..shape[0], is_sensitive: false }
    }

    /// All the rows of a stack of matrices.
    pub fn stack(name: String, shape: [u32; 3]) -> Self {
        Self { row_axes: 2, rows: 0..shape[0] * shape[1], ..Self::whole(name, &shape) }
    }

    /// The `place`th run of so many rows.
    pub fn part(self, place: u32, rows: u32) -> Self {
        Self { rows: place * rows..(place + 1) * rows, ..self }
    }

    /// Values in a row.
    pub fn cols(&self) -> u32 {
        self.stored_shape[self.row_axes..].iter().product()
    }

    pub fn row_count(&self) -> u32 {
        self.rows.end - self.rows.start
    }
}
