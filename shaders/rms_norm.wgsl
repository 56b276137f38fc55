// RMS normalization of each group of `width` values in each row:
//   y = x / sqrt(mean(x^2) + epsilon) * weight, combined with what y held.
// A workgroup a group. Workgroups: x over a row's groups, y over rows.

struct Parameters {
    width: u32,
    groups: u32,
    x_stride: u32, // from one group of x to the next; y's groups are adjacent
    weight_at: u32,
    weight_stride: u32,
    epsilon: f32,
    combine: u32,
}

const NO_WEIGHT = 0xffffffffu;

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> x: array<f32>;       // [row, group, x_stride]
@group(0) @binding(2) var<storage, read> vectors: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>; // [row, group, width]

#include "common/combine.wgsl"
#include "common/reduce.wgsl"

fn run(workgroup: vec3<u32>, thread: u32) {
    let group = workgroup.y * p.groups + workgroup.x;
    var squares = 0.0;
    for (var i = thread; i < p.width; i += ${THREADS}u) {
        let value = x[group * p.x_stride + i];
        squares = fma(value, value, squares);
    }
    let scale = inverseSqrt(team_sum(squares, thread) / f32(p.width) + p.epsilon);
    for (var i = thread; i < p.width; i += ${THREADS}u) {
        var value = x[group * p.x_stride + i] * scale;
        if p.weight_at != NO_WEIGHT {
            value *= vectors[p.weight_at + workgroup.x * p.weight_stride + i];
        }
        if p.combine != 0u {
            value = combined(p.combine, y[group * p.width + i], value);
        }
        y[group * p.width + i] = value;
    }
}
