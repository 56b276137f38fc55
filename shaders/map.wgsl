// A `Mapping` of src/program/mapping.rs: y (combined with) outer * function(inner * sum of x's terms).
// With IN_PLACE, x is y. A thread takes one value. Workgroups: x over a row's values, y over rows.

struct Columns {
    first: u32,
    group_stride: u32,
    stride: u32,
    row_stride: u32,
}

struct Parameters {
    source: Columns,
    goal: Columns,
    groups: u32,
    width: u32,
    terms: u32,
    term_stride: u32,
    inner: f32,
    curve: u32,
    outer: f32,
    combine: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
#if not IN_PLACE
@group(0) @binding(2) var<storage, read> x: array<f32>;
#endif

#include "common/combine.wgsl"

fn place(columns: Columns, at: vec3<u32>) -> u32 {
    return at.y * columns.row_stride + columns.first + at.x / p.width * columns.group_stride + at.x % p.width * columns.stride;
}

fn curve(value: f32) -> f32 {
    switch p.curve {
        case 1u: { return silu(value); }
        case 2u: { return sigmoid(value); }
        // Some drivers' tanh overflows.
        case 3u: { return 2.0 * sigmoid(2.0 * value) - 1.0; }
        case 4u: { return sigmoid(sign(value) * sqrt(max(abs(value), 1e-6))); }
        default: { return value; }
    }
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>) {
    if at.x >= p.groups * p.width {
        return;
    }
    let first = place(p.source, at);
    var sum = 0.0;
    for (var term = 0u; term < p.terms; term++) {
        sum += ${"y" if IN_PLACE else "x"}[first + term * p.term_stride];
    }
    let goal = place(p.goal, at);
    var value = p.outer * curve(p.inner * sum);
    if p.combine != 0u {
        value = combined(p.combine, y[goal], value);
    }
    y[goal] = value;
}
