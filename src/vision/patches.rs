//! A picture as the tower's rows: patches in the order of the tokens that they merge into.

use super::{pictures::Picture, preprocess::Preprocessor};
use crate::{
    model::{MERGE, PATCH_FRAMES},
    runtime::Multimodal,
};

pub struct Patches {
    /// Each one's row and column.
    places: Vec<[u32; 2]>,
    /// For each: channel, time, y, x.
    pub pixels: Vec<f32>,
    embeddings: Vec<f32>,
}

impl Patches {
    /// `table` has a row for each point of a square of `table_side`, which is stretched over the picture.
    pub fn of(picture: &Picture, preprocessor: &Preprocessor, table: &[Vec<f32>], table_side: u32) -> Self {
        let [across, down] = picture.grid;
        let side = picture.frame(0).width() / (across * MERGE);
        let places = Vec::from_iter((0..across * down * MERGE * MERGE).map(|patch| {
            let token = patch / (MERGE * MERGE);
            let within = patch % (MERGE * MERGE);
            [token / across * MERGE + within / MERGE, token % across * MERGE + within % MERGE]
        }));
        let mut pixels = Vec::new();
        let mut embeddings = vec![0.0; places.len() * table[0].len()];
        for (&[row, column], embedding) in places.iter().zip(embeddings.chunks_mut(table[0].len())) {
            for (channel, values) in preprocessor.values.iter().enumerate() {
                for frame in (0..PATCH_FRAMES).map(|time| picture.frame(time)) {
                    let byte = |at| frame[(column * side + at % side, row * side + at / side)][channel];
                    pixels.extend((0..side * side).map(|at| values[usize::from(byte(at))]));
                }
            }
            for (y, y_weight) in neighbours(row, down * MERGE, table_side) {
                for (x, x_weight) in neighbours(column, across * MERGE, table_side) {
                    let corner = embedding.iter_mut().zip(&table[(y * table_side + x) as usize]);
                    corner.for_each(|(sum, value)| *sum += y_weight * x_weight * value);
                }
            }
        }
        Self { places, pixels, embeddings }
    }

    pub fn count(&self) -> usize {
        self.places.len()
    }
}

/// Linear interpolation, with the first and last of `count` places on the table's edges.
fn neighbours(place: u32, count: u32, table_side: u32) -> [(u32, f32); 2] {
    let at = (place * (table_side - 1)) as f32 / (count - 1) as f32;
    [(at as u32, 1.0 - at.fract()), ((at as u32 + 1).min(table_side - 1), at.fract())]
}

impl Multimodal for Patches {
    fn position(&self, index: u32) -> [u32; 3] {
        let [row, column] = self.places[index as usize];
        [0, row, column]
    }

    fn embedding(&self, index: u32) -> Option<&[f32]> {
        self.embeddings.chunks(self.embeddings.len() / self.count()).nth(index as usize)
    }
}
