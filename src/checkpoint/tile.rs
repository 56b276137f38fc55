//! A tile: a range of a matrix's rows with its scales, packed as shaders/common/tile.wgsl reads it.

use std::{ops::Range, sync::OnceLock};

use super::{
    matrix::{Encoding, Matrix},
    reader::{Caching, FileReader, Span},
};
use crate::{
    error::Result,
    quant::{BlockType, Format, Tile, TileHeader},
};

#[derive(Clone, Debug)]
pub struct TileLayout {
    pub format: Format,
    pub rows: Range<u32>,
    pub cols: u32,
    /// The stored bytes, each with its offset in the tile.
    pub pieces: Vec<(u64, Span)>,
    /// The pieces and the padding between them.
    pub bytes: u64,
    pub header: TileHeader,
}

impl TileLayout {
    /// Appends a piece and gives its place in words.
    fn place(&mut self, span: Span) -> u32 {
        let offset = self.bytes;
        self.bytes = (offset + span.bytes).next_multiple_of(16);
        self.pieces.push((offset, span));
        (offset / 4) as u32
    }

    pub fn stored_bytes(&self) -> u64 {
        self.pieces.iter().map(|(_, span)| span.bytes).sum()
    }
}

/// The blocks that a range of values touches.
fn blocks_of(values: &Range<u64>, block_size: u32) -> Range<u64> {
    values.start / u64::from(block_size)..values.end.div_ceil(block_size.into())
}

fn scaled(range: &Range<u64>, factor: u64) -> Range<u64> {
    range.start * factor..range.end * factor
}

/// Each tile carries its type's grid, since shaders cannot index a constant table cheaply.
fn grid_of(kind: BlockType) -> Option<&'static Span> {
    static GRIDS: [OnceLock<Span>; BlockType::ALL.len()] = [const { OnceLock::new() }; _];
    let grid = kind.grid()?;
    let place = BlockType::ALL.iter().position(|&other| other == kind)?;
    Some(GRIDS[place].get_or_init(|| Span::in_memory(bytemuck::pod_collect_to_vec(&grid.words))))
}

impl Matrix {
    /// Reads some rows on the host.
    pub fn decode(&self, rows: Range<u32>, files: &mut FileReader) -> Result<Vec<f32>> {
        let mut values = vec![0.0; rows.len() * self.cols as usize];
        let layout = self.tile(rows);
        let mut bytes = vec![0; layout.bytes as usize];
        for (at, span) in &layout.pieces {
            files.read(span, &mut bytes[*at as usize..][..span.bytes as usize], Caching::Cached)?;
        }
        let tile = Tile { format: layout.format, header: &layout.header, bytes: &bytes };
        values
            .chunks_mut(self.cols as usize)
            .enumerate()
            .for_each(|(row, values)| tile.decode_row(row, values));
        Ok(values)
    }

    pub fn tile(&self, rows: Range<u32>) -> TileLayout {
        let stored_rows = u64::from(self.first_row + rows.start)..u64::from(self.first_row + rows.end);
        let weights = scaled(&stored_rows, self.cols.into());
        let mut header = TileHeader { cols: self.cols, ..TileHeader::default() };
        let mut tile =
            TileLayout { format: self.format(), rows, cols: self.cols, pieces: Vec::new(), bytes: 0, header };
        match &self.encoding {
            Encoding::Float(float) => _ = tile.place(self.data.slice(scaled(&weights, float.bytes()))),
            Encoding::Block(kind) => {
                tile.place(self.data.slice(scaled(&stored_rows, tile.format.row_bytes(self.cols))));
                if let Some(grid) = grid_of(*kind) {
                    header.table_at = tile.place(grid.clone());
                }
            }
            Encoding::Int8 { row_scales } => {
                tile.place(self.data.slice(weights));
                header.scales_at = tile.place(row_scales.slice(scaled(&stored_rows, 4)));
            }
            Encoding::Fp8(scales) => {
                let (span, row_skip) = scales.of_rows(&stored_rows, self.cols);
                let [high, wide] = scales.block;
                tile.place(self.data.slice(weights));
                header.scales_at = tile.place(span);
                header.block_shift = wide.ilog2();
                header.row_skip = row_skip;
                header.row_shift = high.ilog2();
                header.row_blocks = self.cols.div_ceil(wide);
                header.scale_type = scales.float.map_or(3, |float| float as u32);
            }
            Encoding::FourBit { blocks, nested } => {
                let touched = blocks_of(&weights, blocks.block_size);
                let scale_bytes = if nested.is_some() { 1 } else { 4 };
                tile.place(self.data.slice(blocks_of(&weights, 2)));
                header.table_at = tile.place(blocks.table.clone());
                header.scales_at = tile.place(blocks.scales.slice(scaled(&touched, scale_bytes)));
                header.code_skip = (weights.start % 2) as u32;
                header.block_skip = (weights.start % u64::from(blocks.block_size)) as u32;
                header.block_shift = blocks.block_size.ilog2();
                if let Some((outer, offset)) = nested {
                    let outer_scales = outer.scales.slice(scaled(&blocks_of(&touched, outer.block_size), 4));
                    header.nested_table_at = tile.place(outer.table.clone());
                    header.nested_scales_at = tile.place(outer_scales);
                    header.nested_skip = (touched.start % u64::from(outer.block_size)) as u32;
                    header.nested_shift = outer.block_size.ilog2();
                    header.nested_offset = *offset;
                }
            }
        }
        TileLayout { header, ..tile }
    }
}
