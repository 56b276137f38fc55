//! Mappings of single values.

use bytemuck::cast;

use super::{rowwise::for_rows, workers::Workers};
use crate::{
    backend::{
        cpu::{
            memory::{view, view_mut},
            simd::{LANES, Simd},
        },
        kernel::Map,
    },
    program::{Function, Mapping},
};

pub fn map<V: Simd>(Workers { v, pool, .. }: Workers<V>, kernel: &Map) {
    let mapping @ Mapping { from, to, .. } = kernel.mapping;
    let input = kernel.input.map(|input| view::<f32>(input.buffer));
    let input = input.as_deref().zip(kernel.input).map(|(values, input)| &values[input.at as usize..]);
    let input_width = kernel.input_width as usize;
    for_rows(pool, &mut view_mut(kernel.output), kernel.rows, kernel.output_width, &|row, output| {
        v.enable(
            #[inline(always)]
            || {
                for group in 0..mapping.groups {
                    for place in (0..mapping.width).step_by(LANES) {
                        let count = LANES.min((mapping.width - place) as usize);
                        let source = input.map_or(&*output, |input| &input[row * input_width..]);
                        let mut sum = v.zero();
                        for term in 0..mapping.terms {
                            let first = from.at(group, place) + (term * mapping.term_stride) as usize;
                            sum = v.add(sum, gather(v, &source[first..], from.stride as usize, count));
                        }
                        let value = curve(v, mapping.function, v.mul(sum, v.splat(mapping.inner)));
                        let target = &mut output[to.at(group, place)..];
                        let held = gather(v, target, to.stride as usize, count);
                        let value = v.combine(mapping.combine, held, v.mul(value, v.splat(mapping.outer)));
                        scatter(v, value, target, to.stride as usize, count);
                    }
                }
            },
        )
    });
}

#[inline(always)]
fn gather<V: Simd>(v: V, values: &[f32], stride: usize, count: usize) -> V::Floats {
    if stride == 1 {
        return v.load(&values[..count]);
    }
    let mut lanes = [0.0; LANES];
    for (place, lane) in lanes[..count].iter_mut().enumerate() {
        *lane = values[place * stride];
    }
    cast(lanes)
}

#[inline(always)]
fn scatter<V: Simd>(v: V, values: V::Floats, target: &mut [f32], stride: usize, count: usize) {
    if stride == 1 {
        return v.store(values, &mut target[..count]);
    }
    for (place, &lane) in cast::<_, [f32; LANES]>(values)[..count].iter().enumerate() {
        target[place * stride] = lane;
    }
}

#[inline(always)]
fn curve<V: Simd>(v: V, function: Function, x: V::Floats) -> V::Floats {
    let one = v.splat(1.0);
    match function {
        Function::Identity => x,
        Function::Silu => v.gate(x, x),
        Function::Sigmoid => v.gate(one, x),
        Function::Tanh => v.sub(v.gate(v.splat(2.0), v.add(x, x)), one),
        Function::SigmoidOfRoot => {
            let root = |x: f32| if x == 0.0 { x } else { x.abs().max(1e-6).sqrt() * x.signum() };
            v.gate(one, cast(cast::<_, [f32; LANES]>(x).map(root)))
        }
    }
}
