//! Cuts the sweep over a program's matrices into tiles, and packs those into parcels.
//!
//! A parcel is a run of tiles that shares one buffer and one home, and travels as one.

use std::ops::Range;

use crate::{
    checkpoint::{Matrix, TileLayout},
    gpu::Buffer,
    program::MatrixId,
};

/// Tiles end on whole workgroups where they can.
const ROW_MULTIPLE: u32 = 64;

pub struct Tile {
    pub parcel: usize,
    pub offset: u64,
    pub layout: TileLayout,
}

pub struct Parcel {
    pub tiles: Range<usize>,
    pub bytes: u64,
    /// Without padding.
    pub stored_bytes: u64,
}

#[derive(Default)]
pub struct Parcels {
    pub parcels: Vec<Parcel>,
    pub tiles: Vec<Tile>,
    matrix_tiles: Vec<Range<usize>>,
    /// The most parcels of one group of matrices.
    pub most_in_a_group: usize,
}

impl Parcels {
    /// The least that holds any one row.
    pub fn smallest_limit(matrices: &[Matrix]) -> u64 {
        // A later row may touch one more block of scales than the first.
        matrices.iter().map(|matrix| Buffer::padded(matrix.tile(0..1).bytes + 64)).max().unwrap_or(0)
    }

    /// No parcel exceeds `limit`, which is at least the smallest.
    pub fn cut(matrices: &[Matrix], limit: u64) -> Self {
        Self::cut_apart([matrices], limit)
    }

    /// No parcel holds rows of two groups.
    pub fn cut_apart<'a>(groups: impl IntoIterator<Item = &'a [Matrix]>, limit: u64) -> Self {
        let mut cut = Self::default();
        for group in groups {
            let first_parcel = cut.parcels.len();
            group.iter().for_each(|matrix| cut.add(matrix, first_parcel, limit));
            cut.most_in_a_group = cut.most_in_a_group.max(cut.parcels.len() - first_parcel);
        }
        cut
    }

    fn add(&mut self, matrix: &Matrix, first_parcel: usize, limit: u64) {
        let first_tile = self.tiles.len();
        let mut row = 0;
        while row < matrix.rows {
            let room = self.parcels[first_parcel..].last().map_or(0, |parcel| limit - parcel.bytes);
            let mut rows = if room == 0 { 0 } else { rows_that_fit(matrix, row, room) };
            // A sliver would cost a dispatch that keeps little of the GPU busy.
            if rows == 0 || (row + rows < matrix.rows && room < limit / 4) {
                self.parcels.push(Parcel {
                    tiles: self.tiles.len()..self.tiles.len(),
                    bytes: 0,
                    stored_bytes: 0,
                });
                rows = rows_that_fit(matrix, row, limit).max(1);
            }
            self.push(matrix.tile(row..row + rows));
            row += rows;
        }
        self.matrix_tiles.push(first_tile..self.tiles.len());
    }

    fn push(&mut self, layout: TileLayout) {
        let index = self.parcels.len() - 1;
        let parcel = &mut self.parcels[index];
        let offset = parcel.bytes;
        parcel.tiles.end += 1;
        parcel.bytes += Buffer::padded(layout.bytes);
        parcel.stored_bytes += layout.stored_bytes();
        self.tiles.push(Tile { parcel: index, offset, layout });
    }

    pub fn tiles_of(&self, matrix: MatrixId) -> &[Tile] {
        &self.tiles[self.matrix_tiles[matrix.0].clone()]
    }

    /// The parcels from the first of these matrices to the last.
    pub fn spanning(&self, matrices: impl Iterator<Item = MatrixId>) -> Range<usize> {
        let mut parcels = matrices.flat_map(|matrix| self.tiles_of(matrix)).map(|tile| tile.parcel);
        parcels.next().map_or(0..0, |first| first..parcels.last().unwrap_or(first) + 1)
    }

    pub fn largest_bytes(&self) -> u64 {
        self.parcels.iter().map(|parcel| parcel.bytes).max().unwrap_or(0)
    }

    pub fn total_bytes(&self) -> u64 {
        self.parcels.iter().map(|parcel| parcel.bytes).sum()
    }
}

fn rows_that_fit(matrix: &Matrix, first: u32, room: u64) -> u32 {
    let fits = |rows| Buffer::padded(matrix.tile(first..first + rows).bytes) <= room;
    let mut fitting = 0;
    let mut too_many = matrix.rows - first;
    if fits(too_many) {
        return too_many;
    }
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        *(if fits(middle) { &mut fitting } else { &mut too_many }) = middle;
    }
    if fitting >= 8 * ROW_MULTIPLE { fitting / ROW_MULTIPLE * ROW_MULTIPLE } else { fitting }
}
