//! Choosing experts, multiplying by them, and mixing their rows.

use super::method::Method;
use crate::{
    backend::{
        gpu::{
            buffer::Bind,
            commands::{Commands, Dispatch},
            variant::Variant,
        },
        kernel::{Mix, MixRows, Route, RoutedProduct},
    },
    error::Result,
    program::Gating,
};

pub fn mix_variant(mix: Mix) -> Variant {
    let mode = match mix {
        Mix::Gather => 0,
        Mix::Scatter => 1,
        Mix::Gated => 2,
        Mix::Sum { .. } => 3,
    };
    Variant::new("mix_rows.wgsl", &[("MODE", mode)])
}

pub fn mix_rows(commands: &mut Commands, kernel: &MixRows) -> Result<()> {
    let chosen = if let Mix::Sum { chosen } = kernel.mix { chosen } else { 1 };
    commands.dispatch(Dispatch {
        variant: &mix_variant(kernel.mix),
        parameters: &[kernel.width, kernel.table.at, kernel.first, chosen],
        bindings: &[kernel.table.buffer.read(), kernel.input.read(), kernel.output.write()],
        workgroups: [kernel.width.div_ceil(64), kernel.rows, 1],
        work: u64::from(kernel.rows * chosen) * u64::from(kernel.width),
    })
}

pub fn route_variant(is_sigmoid: bool) -> Variant {
    Variant::new("route.wgsl", &[("SIGMOID", if is_sigmoid { Gating::MAX_SIGMOID_EXPERTS } else { 0 })])
}

pub fn route(commands: &mut Commands, route: &Route) -> Result<()> {
    let gating = route.gating;
    commands.dispatch(Dispatch {
        variant: &route_variant(gating.is_sigmoid),
        parameters: &[
            route.experts,
            route.chosen,
            gating.renormalize.into(),
            route.choices.at,
            gating.scale.to_bits(),
            route.factors_at.unwrap_or(u32::MAX),
            route.choice_bias_at.unwrap_or(u32::MAX),
            gating.groups,
            gating.chosen_groups,
        ],
        bindings: &[route.scores.read(), route.choices.buffer.write(), route.vectors.read()],
        workgroups: [route.rows, 1, 1],
        work: u64::from(route.rows * route.chosen) * u64::from(route.experts),
    })
}

/// `method` must be one for a single token. A dispatch sees one slab, and passes over the routes
/// whose experts lie in another.
pub fn multiply(commands: &mut Commands, method: Method, product: &RoutedProduct) -> Result<()> {
    let matrices = product.matrices;
    let variant = method.routed_variant(&commands.gpu.capabilities, matrices.format, matrices.cols);
    let route_work = u64::from(matrices.rows) * u64::from(matrices.cols);
    let step = (commands.gpu.capabilities.work_limit() / route_work).clamp(1, product.routes.into()) as u32;
    let row_blocks = matrices.most_tile_rows.div_ceil(method.block().0);
    for first_route in (0..product.routes).step_by(step as usize) {
        let routes = step.min(product.routes - first_route);
        for (slab, number) in matrices.slabs.iter().zip(0..) {
            commands.dispatch(Dispatch {
                variant: &variant,
                parameters: &[
                    matrices.cols,
                    matrices.rows,
                    product.combine as u32,
                    number,
                    matrices.directory_at,
                    matrices.tiles_each,
                    product.choices.at,
                    first_route,
                    product.first_input,
                    product.routes_per_input,
                    product.bias.map_or(u32::MAX, |bias| bias.at),
                ],
                bindings: &[
                    slab.read(),
                    slab.read(),
                    product.input.read(),
                    product.choices.buffer.read(),
                    product.output.write(),
                    product.directory.read(),
                    product.bias.map_or(product.input, |bias| bias.buffer).read(),
                ],
                workgroups: [routes, row_blocks, matrices.tiles_each],
                work: u64::from(routes) * route_work / matrices.slabs.len() as u64,
            })?;
        }
    }
    Ok(())
}
