//! Matrix products.

use super::math::{combine_into, dot, nth, nth_mut};
use crate::{
    backend::{
        cpu::memory::{view, view_mut, view_range, with_tile},
        kernel::{Dequantize, ExpertTile, Product, RoutedProduct},
    },
    quant::Tile,
};

pub fn multiply(product: &Product) {
    let layout = product.tile.layout;
    let input = view::<f32>(product.input);
    let mut output = view_mut::<f32>(product.output);
    let mut weights = vec![0.0; layout.cols as usize];
    for (row, column) in layout.rows.clone().enumerate() {
        with_tile(product.tile, |tile| tile.decode_row(row, &mut weights));
        let bias = product.bias.map_or(0.0, |bias| view::<f32>(bias.buffer)[(bias.at + column) as usize]);
        for token in 0..product.tokens {
            let own_input = token * product.groups + column / product.group_rows();
            let sum = dot(&weights, nth(&input, own_input, layout.cols)) + f64::from(bias);
            combine_into(
                &mut nth_mut(&mut output, token, product.output_width)[column as usize],
                product.combine,
                sum,
            );
        }
    }
}

pub fn dequantize(kernel: &Dequantize) {
    let layout = kernel.tile.layout;
    let mut output = view_mut::<f32>(kernel.output);
    for (row, weights) in output.chunks_mut(layout.cols as usize).take(layout.rows.len()).enumerate() {
        with_tile(kernel.tile, |tile| tile.decode_row(row, weights));
    }
}

pub fn multiply_routed(product: &RoutedProduct) {
    let matrices = product.matrices;
    let choices = view::<u32>(product.choices.buffer);
    let directory = view::<u32>(product.directory);
    let input = view::<f32>(product.input);
    let mut output = view_mut::<f32>(product.output);
    let mut weights = vec![0.0; matrices.cols as usize];
    let expert_words = matrices.tiles_each * size_of::<ExpertTile>() as u32 / 4;
    for route in 0..product.routes {
        let expert = choices[(product.choices.at + 2 * route) as usize];
        let input = nth(&input, product.first_input + route / product.routes_per_input, matrices.cols);
        let output = nth_mut(&mut output, route, matrices.rows);
        let entries: &[ExpertTile] =
            bytemuck::cast_slice(nth(&directory[matrices.directory_at as usize..], expert, expert_words));
        for entry in entries {
            let start = 4 * u64::from(entry.header.start);
            let bytes =
                view_range(&matrices.slabs[entry.slab as usize], start..start + u64::from(entry.bytes));
            let tile = Tile { format: matrices.format, header: &entry.header, bytes: &bytes };
            for (row, target) in
                output[entry.first_row as usize..][..entry.rows as usize].iter_mut().enumerate()
            {
                tile.decode_row(row, &mut weights);
                let place = (expert * matrices.rows + entry.first_row) as usize + row;
                let bias =
                    product.bias.map_or(0.0, |bias| view::<f32>(bias.buffer)[bias.at as usize + place]);
                combine_into(target, product.combine, dot(&weights, input) + f64::from(bias));
            }
        }
    }
}
