//! Cuts a program's matrices into tiles, and packs those into buckets.
//!
//! A bucket is a run of tiles that shares one buffer and one tier, and is uploaded as one.

use std::{ops::Range, sync::Arc};

use crate::{
    backend::Buffer,
    checkpoint::{Matrix, TileLayout},
    model::Weights,
    program::{MatrixId, Program},
};

/// Tiles end on whole workgroups where they can.
const ROW_MULTIPLE: u32 = 64;

pub struct Tile {
    pub bucket: usize,
    pub offset: u64,
    pub layout: TileLayout,
}

pub struct Bucket {
    pub tiles: Range<usize>,
    pub bytes: u64,
    /// Without padding.
    pub stored_bytes: u64,
}

#[derive(Default)]
pub struct Buckets {
    pub buckets: Vec<Bucket>,
    pub tiles: Vec<Tile>,
    matrix_tiles: Vec<Range<usize>>,
    /// The most buckets of one group of matrices.
    pub most_in_a_group: usize,
    pub most_tiles_of_a_matrix: usize,
    largest_bytes: u64,
    total_bytes: u64,
}

/// A program's weights in buckets: those that every pass reads, and the experts, which may be none.
#[derive(Clone)]
pub struct Partition {
    pub dense: Arc<Buckets>,
    pub experts: Arc<Buckets>,
}

impl Partition {
    pub fn new(program: &Program, weights: &Weights, limit: u64) -> Self {
        Self {
            dense: Arc::new(Buckets::cut(&weights.matrices, limit)),
            experts: Self::experts(program, weights, limit),
        }
    }

    /// No bucket holds rows of two stages, so each stage can go to another processor.
    pub fn by_stage(program: &Program, weights: &Weights, limit: u64) -> Self {
        let mut rest = &weights.matrices[..];
        let stages = program.stages_and_head().filter_map(|stage| rest.split_off(..stage.matrices().count()));
        Self {
            dense: Arc::new(Buckets::cut_apart(stages, limit)),
            experts: Self::experts(program, weights, limit),
        }
    }

    fn experts(program: &Program, weights: &Weights, limit: u64) -> Arc<Buckets> {
        let experts = program.mixtures().flat_map(|routed| {
            weights.experts[routed.first_matrix..]
                .chunks(routed.matrices_each())
                .take(routed.router.count as usize)
        });
        Arc::new(Buckets::cut_apart(experts, limit))
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.dense, &other.dense)
    }
}

impl Buckets {
    /// The least that holds any one row.
    pub fn smallest_limit(matrices: &[Matrix]) -> u64 {
        // A later row may touch one more block of scales than the first.
        matrices.iter().map(|matrix| Buffer::padded(matrix.tile(0..1).bytes + 64)).max().unwrap_or(0)
    }

    /// No bucket exceeds `limit`, which is at least the smallest.
    pub fn cut(matrices: &[Matrix], limit: u64) -> Self {
        Self::cut_apart([matrices], limit)
    }

    /// No bucket holds rows of two groups.
    pub fn cut_apart<'a>(groups: impl IntoIterator<Item = &'a [Matrix]>, limit: u64) -> Self {
        let mut cut = Self::default();
        for group in groups {
            let first_bucket = cut.buckets.len();
            group.iter().for_each(|matrix| cut.add(matrix, first_bucket, limit));
            cut.most_in_a_group = cut.most_in_a_group.max(cut.buckets.len() - first_bucket);
        }
        cut
    }

    fn add(&mut self, matrix: &Matrix, first_bucket: usize, limit: u64) {
        let first_tile = self.tiles.len();
        let mut row = 0;
        while row < matrix.rows {
            let room = self.buckets[first_bucket..].last().map_or(0, |bucket| limit - bucket.bytes);
            let mut rows = if room == 0 { 0 } else { rows_that_fit(matrix, row, room) };
            // A sliver would cost a dispatch that keeps little of the GPU busy.
            if rows == 0 || (row + rows < matrix.rows && room < limit / 4) {
                self.buckets.push(Bucket {
                    tiles: self.tiles.len()..self.tiles.len(),
                    bytes: 0,
                    stored_bytes: 0,
                });
                rows = rows_that_fit(matrix, row, limit).max(1);
            }
            self.push(matrix.tile(row..row + rows));
            row += rows;
        }
        self.most_tiles_of_a_matrix = self.most_tiles_of_a_matrix.max(self.tiles.len() - first_tile);
        self.matrix_tiles.push(first_tile..self.tiles.len());
    }

    fn push(&mut self, layout: TileLayout) {
        let index = self.buckets.len() - 1;
        let bucket = &mut self.buckets[index];
        let offset = bucket.bytes;
        bucket.tiles.end += 1;
        bucket.bytes += Buffer::padded(layout.bytes);
        bucket.stored_bytes += layout.stored_bytes();
        self.largest_bytes = self.largest_bytes.max(bucket.bytes);
        self.total_bytes += Buffer::padded(layout.bytes);
        self.tiles.push(Tile { bucket: index, offset, layout });
    }

    pub fn tiles_of(&self, matrix: MatrixId) -> &[Tile] {
        &self.tiles[self.matrix_tiles[matrix.0].clone()]
    }

    /// The buckets from the first of these matrices to the last.
    pub fn spanning(&self, matrices: impl Iterator<Item = MatrixId>) -> Range<usize> {
        let mut buckets = matrices.flat_map(|matrix| self.tiles_of(matrix)).map(|tile| tile.bucket);
        buckets.next().map_or(0..0, |first| first..buckets.last().unwrap_or(first) + 1)
    }

    pub fn largest_bytes(&self) -> u64 {
        self.largest_bytes
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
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
