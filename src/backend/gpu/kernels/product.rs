//! Products of a weight tile with rows of activations, and the stand-alone dequantizer.

use super::method::{Method, dequantizer};
use crate::{
    backend::{
        gpu::{
            buffer::{Bind, Binding},
            commands::{Commands, Dispatch},
        },
        kernel::{Dequantize, DeviceTile, Product},
    },
    error::Result,
};

const MAX_WORKGROUPS: u32 = 65_535;

fn binding(tile: DeviceTile<'_>) -> Binding<'_> {
    tile.buffer.on_gpu().read_range(tile.offset..tile.offset + tile.layout.bytes)
}

/// `method` must follow from the whole matrix, so that cutting it differently changes no bit.
pub fn multiply(commands: &mut Commands, method: Method, product: &Product) -> Result<()> {
    let Product { tile, tokens, output_width, bias, .. } = *product;
    let layout = tile.layout;
    let variant = method.variant(&commands.gpu.capabilities, layout.format, layout.cols);
    let variant = if product.groups > 1 { variant.with("GROUPED") } else { variant };
    let (block_rows, block_tokens) = method.block();
    let row_work = u64::from(layout.cols) * u64::from(tokens.next_multiple_of(block_tokens));
    let blocks = commands.gpu.capabilities.work_limit() / (row_work * u64::from(block_rows));
    let step = blocks.clamp(1, MAX_WORKGROUPS.into()) as u32 * block_rows;
    let rows = layout.rows.end - layout.rows.start;
    let bias_at = bias.map_or(u32::MAX, |bias| bias.at);
    let vectors = bias.map_or(product.input, |bias| bias.buffer);
    let mut parameters = [0; 25];
    parameters[..16].copy_from_slice(bytemuck::cast_slice(&[layout.header]));
    for first in (0..rows).step_by(step as usize) {
        let count = step.min(rows - first);
        let start = layout.rows.start + first;
        let groups = start / product.group_rows()..(start + count).div_ceil(product.group_rows());
        let own = [
            first,
            first + count,
            tokens,
            output_width,
            layout.rows.start,
            bias_at,
            product.combine as u32,
            product.groups,
            groups.start,
        ];
        parameters[16..].copy_from_slice(&own);
        commands.dispatch(Dispatch {
            variant: &variant,
            parameters: &parameters,
            bindings: &[
                binding(tile),
                binding(tile),
                product.input.read(),
                vectors.read(),
                product.output.write(),
            ],
            workgroups: [
                tokens.div_ceil(block_tokens),
                count.min(product.group_rows()).div_ceil(block_rows),
                groups.len() as u32,
            ],
            work: row_work * u64::from(count),
        })?;
    }
    Ok(())
}

pub fn dequantize(commands: &mut Commands, kernel: &Dequantize) -> Result<()> {
    let layout = kernel.tile.layout;
    let rows = layout.rows.end - layout.rows.start;
    commands.dispatch(Dispatch {
        variant: &dequantizer(layout.format),
        parameters: bytemuck::cast_slice(&[layout.header]),
        bindings: &[binding(kernel.tile), binding(kernel.tile), kernel.output.write()],
        workgroups: [layout.cols.div_ceil(64), rows, 1],
        work: u64::from(rows) * u64::from(layout.cols),
    })
}
