//! The kernels that take each row by itself.

use crate::{
    backend::{
        gpu::{
            buffer::Bind,
            capabilities::Capabilities,
            commands::{Commands, Dispatch},
            variant::Variant,
        },
        kernel::{Gelu, LayerNorm, Map, RmsNorm, Rotary, Summarize},
    },
    error::Result,
    program::Columns,
};

pub fn norm_variant(shader: &'static str, capabilities: &Capabilities, width: u32) -> Variant {
    let threads = match width {
        // One subgroup of a CPU needs no barrier.
        _ if capabilities.is_software() => 8,
        1024.. => 256,
        _ => 64,
    };
    let parameters =
        vec![("THREADS", threads), ("LANES", threads), ("SUBGROUPS", capabilities.sure_subgroup_size())];
    Variant { shader, parameters, baseline: &[("SUBGROUPS", 0)] }
}

pub fn rms_norm(commands: &mut Commands, norm: &RmsNorm) -> Result<()> {
    let variant = norm_variant("rms_norm.wgsl", &commands.gpu.capabilities, norm.width);
    let weight_stride = if norm.weight_per_group { norm.width } else { 0 };
    commands.dispatch(Dispatch {
        variant: &variant,
        parameters: &[
            norm.width,
            norm.groups,
            norm.input_stride,
            norm.weight.map_or(u32::MAX, |weight| weight.at),
            weight_stride,
            norm.epsilon.to_bits(),
            norm.combine as u32,
        ],
        bindings: &[
            norm.input.read(),
            norm.weight.map_or(norm.input, |weight| weight.buffer).read(),
            norm.output.write(),
        ],
        workgroups: [norm.groups, norm.rows, 1],
        work: u64::from(norm.rows) * u64::from(norm.groups * norm.width),
    })
}

pub fn layer_norm(commands: &mut Commands, norm: &LayerNorm) -> Result<()> {
    let variant = norm_variant("layer_norm.wgsl", &commands.gpu.capabilities, norm.width);
    commands.dispatch(Dispatch {
        variant: &variant,
        parameters: &[norm.width, norm.weight.at, norm.bias_at, norm.epsilon.to_bits()],
        bindings: &[norm.input.read(), norm.weight.buffer.read(), norm.output.write()],
        workgroups: [norm.rows, 1, 1],
        work: u64::from(norm.rows) * u64::from(norm.width),
    })
}

pub fn gelu_variant(is_exact: bool) -> Variant {
    Variant::new("gelu.wgsl", &[("EXACT", is_exact.into())])
}

pub fn gelu(commands: &mut Commands, gelu: &Gelu) -> Result<()> {
    commands.dispatch(Dispatch {
        variant: &gelu_variant(gelu.is_exact),
        parameters: &[gelu.width],
        bindings: &[gelu.values.write()],
        workgroups: [gelu.width.div_ceil(64), gelu.rows, 1],
        work: 16 * u64::from(gelu.rows) * u64::from(gelu.width),
    })
}

pub fn map_variant(is_in_place: bool) -> Variant {
    Variant::new("map.wgsl", &[("IN_PLACE", is_in_place.into())])
}

pub fn map(commands: &mut Commands, kernel: &Map) -> Result<()> {
    let mapping = kernel.mapping;
    let columns =
        |columns: Columns, at, width| [at + columns.first, columns.group_stride, columns.stride, width];
    let source = columns(mapping.from, kernel.input.map_or(0, |input| input.at), kernel.input_width);
    let goal = columns(mapping.to, 0, kernel.output_width);
    let sizes = [mapping.groups, mapping.width, mapping.terms, mapping.term_stride];
    let steps =
        [mapping.inner.to_bits(), mapping.function as u32, mapping.outer.to_bits(), mapping.combine as u32];
    let values = mapping.groups * mapping.width;
    commands.dispatch(Dispatch {
        variant: &map_variant(kernel.input.is_none()),
        parameters: [source, goal, sizes, steps].as_flattened(),
        bindings: &Vec::from_iter(
            [kernel.output.write()].into_iter().chain(kernel.input.map(|input| input.buffer.read())),
        ),
        workgroups: [values.div_ceil(64), kernel.rows, 1],
        work: u64::from(kernel.rows) * u64::from(values) * u64::from(8 + mapping.terms),
    })
}

pub fn rotary_variant(has_keys: bool) -> Variant {
    Variant::new("rotary.wgsl", &[("KEYS", has_keys.into())])
}

pub fn rotate(commands: &mut Commands, rotary: &Rotary) -> Result<()> {
    let Rotary { query_heads, key_heads, head_width, pairs, rows, cos_sin, .. } = *rotary;
    let [pair_stride, partner] = rotary.strides();
    let threads = (query_heads + key_heads) * pairs;
    commands.dispatch(Dispatch {
        variant: &rotary_variant(rotary.keys.is_some()),
        parameters: &[query_heads, key_heads, head_width, pairs, pair_stride, partner, cos_sin.at],
        bindings: &Vec::from_iter(
            [cos_sin.buffer.read()].into_iter().chain(rotary.turned().map(|(buffer, _)| buffer.write())),
        ),
        workgroups: [threads.div_ceil(64), rows, 1],
        work: 4 * u64::from(rows) * u64::from(threads),
    })
}

pub fn summarize(commands: &mut Commands, kernel: &Summarize) -> Result<()> {
    commands.dispatch(Dispatch {
        variant: &Variant::new("logit_summary.wgsl", &[]),
        parameters: &[kernel.width],
        bindings: &[kernel.logits.read(), kernel.summaries.write(), kernel.candidates.write()],
        workgroups: [kernel.rows, 1, 1],
        work: 8 * u64::from(kernel.rows) * u64::from(kernel.width),
    })
}
