//! Reads the weights of a tile: a range of a matrix's rows with its scales, in the stored bytes.

use super::{float::Float, format::Format};

/// Where a tile's parts lie, as shaders/common/tile.wgsl reads it. Places are in words from the
/// tile's start. Skips say how far into a byte, a block and a nested block its first weight lies.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct TileHeader {
    pub cols: u32,
    pub table_at: u32,
    pub scales_at: u32,
    pub nested_table_at: u32,
    pub nested_scales_at: u32,
    pub code_skip: u32,
    pub block_skip: u32,
    pub block_shift: u32,
    pub nested_skip: u32,
    pub nested_shift: u32,
    pub nested_offset: f32,
    /// The tile's start in its buffer, for a kernel that is given many tiles at once.
    pub start: u32,
    /// The rest is for blocks that are rectangles.
    pub row_skip: u32,
    pub row_shift: u32,
    pub row_blocks: u32,
    /// One of [`Float::ALL`], or else a byte of exponent.
    pub scale_type: u32,
}

#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub format: Format,
    pub header: &'a TileHeader,
    pub bytes: &'a [u8],
}

impl<'a> Tile<'a> {
    /// The bytes from a place that the header names.
    pub fn part(&self, word: u32) -> &'a [u8] {
        &self.bytes[4 * word as usize..]
    }

    fn float(&self, word: u32, index: usize) -> f32 {
        Float::F32.at(self.part(word), index)
    }

    /// The scale of a block of 4-bit codes, counted from the first that the tile touches.
    pub fn four_bit_scale(&self, block: usize) -> f32 {
        let header = self.header;
        if self.format != Format::Nf4Nested {
            return self.float(header.scales_at, block);
        }
        let value = self.float(header.nested_table_at, self.part(header.scales_at)[block].into());
        let outer_block = (header.nested_skip as usize + block) >> header.nested_shift;
        value * self.float(header.nested_scales_at, outer_block) + header.nested_offset
    }

    pub fn int8_scale(&self, row: usize) -> f32 {
        self.float(self.header.scales_at, row) / 127.0
    }

    #[inline(always)]
    pub fn fp8_scale(&self, row: usize, col: usize) -> f32 {
        let header = self.header;
        let block_row = (header.row_skip as usize + row) >> header.row_shift;
        let block = block_row * header.row_blocks as usize + (col >> header.block_shift);
        let scales = self.part(header.scales_at);
        match Float::ALL.get(header.scale_type as usize) {
            Some(float) => float.at(scales, block),
            None => f32::from_bits(u32::from(scales[block]) << 23),
        }
    }

    fn four_bit(&self, index: usize) -> f32 {
        let header = self.header;
        let place = index + header.code_skip as usize;
        let code = self.bytes[place / 2] >> if place.is_multiple_of(2) { 4 } else { 0 } & 15;
        let block = (header.block_skip as usize + index) >> header.block_shift;
        self.float(header.table_at, code.into()) * self.four_bit_scale(block)
    }

    /// Fills `weights` with one of the tile's rows.
    pub fn decode_row(&self, row: usize, weights: &mut [f32]) {
        self.decode_from(row, 0, weights)
    }

    /// With a row's weights from this column, at which a block must start.
    pub fn decode_from(&self, row: usize, first_col: usize, weights: &mut [f32]) {
        let first = row * self.header.cols as usize + first_col;
        let mut fill = |weight: &dyn Fn(usize) -> f32| {
            weights.iter_mut().enumerate().for_each(|(col, target)| *target = weight(col))
        };
        match self.format {
            Format::F32 => fill(&|col| Float::F32.at(self.bytes, first + col)),
            Format::F16 => fill(&|col| Float::F16.at(self.bytes, first + col)),
            Format::Bf16 => fill(&|col| Float::Bf16.at(self.bytes, first + col)),
            Format::Nf4 | Format::Nf4Nested => fill(&|col| self.four_bit(first + col)),
            Format::Int8 => fill(&|col| f32::from(self.bytes[first + col] as i8) * self.int8_scale(row)),
            Format::Fp8 => fill(&|col| e4m3(self.bytes[first + col]) * self.fp8_scale(row, first_col + col)),
            Format::Block(kind) => kind.decode(&self.bytes[first / kind.weights() * kind.bytes()..], weights),
        }
    }
}

fn e4m3(code: u8) -> f32 {
    let exponent = code >> 3 & 15;
    let mantissa = f32::from(exponent > 0) + f32::from(code & 7) / 8.0;
    (mantissa * f32::from(1u16 << exponent.max(1)) / 128.0).copysign(f32::from(code as i8))
}
