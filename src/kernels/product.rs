//! Products of a weight tile with rows of activations, and the stand-alone dequantizer.

use super::method::{Lookup, Method, decoder};
use crate::{
    checkpoint::TileLayout,
    error::Result,
    gpu::{Binding, Buffer, Commands, Dispatch, Variant},
    program::Combine,
};

const MAX_WORKGROUPS: u32 = 65_535;

/// A tile that is on the device.
#[derive(Clone, Copy)]
pub struct DeviceTile<'a> {
    pub buffer: &'a Buffer,
    pub offset: u64,
    pub layout: &'a TileLayout,
}

impl<'a> DeviceTile<'a> {
    fn binding(&self) -> Binding<'a> {
        self.buffer.read_range(self.offset..self.offset + self.layout.bytes)
    }
}

pub struct Product<'a> {
    pub input: &'a Buffer,
    pub tokens: u32,
    pub output: &'a Buffer,
    /// The whole matrix's rows. A tile fills its own columns of the output.
    pub output_width: u32,
    pub vectors: &'a Buffer,
    pub bias_at: Option<u32>,
    pub combine: Combine,
}

impl Product<'_> {
    /// `method` must follow from the whole matrix, so that cutting it differently changes no bit.
    pub fn record(&self, commands: &mut Commands, method: Method, tile: DeviceTile) -> Result<()> {
        let layout = tile.layout;
        let variant = method.variant(&commands.gpu.capabilities, layout.format, layout.cols);
        let (block_rows, block_tokens) = method.block();
        let row_work = u64::from(layout.cols) * u64::from(self.tokens.next_multiple_of(block_tokens));
        let blocks = commands.gpu.capabilities.work_limit() / (row_work * u64::from(block_rows));
        let step = blocks.clamp(1, MAX_WORKGROUPS.into()) as u32 * block_rows;
        let rows = layout.rows.end - layout.rows.start;
        let mut parameters = [0; 23];
        parameters[..16].copy_from_slice(&layout.header);
        for first in (0..rows).step_by(step as usize) {
            let count = step.min(rows - first);
            let bias_at = self.bias_at.unwrap_or(u32::MAX);
            let combine = self.combine as u32;
            let own =
                [first, first + count, self.tokens, self.output_width, layout.rows.start, bias_at, combine];
            parameters[16..].copy_from_slice(&own);
            commands.dispatch(Dispatch {
                variant: &variant,
                parameters: &parameters,
                bindings: &[
                    tile.binding(),
                    tile.binding(),
                    self.input.read(),
                    self.vectors.read(),
                    self.output.write(),
                ],
                workgroups: [self.tokens.div_ceil(block_tokens), count.div_ceil(block_rows), 1],
                work: row_work * u64::from(count),
            })?;
        }
        Ok(())
    }
}

/// Expands a tile of at most 65,535 rows into single-precision rows at the start of `output`.
pub fn dequantize(commands: &mut Commands, tile: DeviceTile, output: &Buffer) -> Result<()> {
    let rows = tile.layout.rows.end - tile.layout.rows.start;
    let cols = tile.layout.cols;
    commands.dispatch(Dispatch {
        variant: &Variant::new("dequantize.wgsl", &decoder(tile.layout.format, Lookup::Table, false)),
        parameters: &tile.layout.header,
        bindings: &[tile.binding(), tile.binding(), output.write()],
        workgroups: [cols.div_ceil(64), rows, 1],
        work: u64::from(rows) * u64::from(cols),
    })
}
