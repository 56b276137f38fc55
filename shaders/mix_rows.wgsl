// Moves rows to and from an expert. A thread takes one value. MODE is:
//   0  gather:   y[first + i] = x[row of route i]
//   1  scatter:  y[row of route i] += weight of route i * x[first + i]; no row comes twice
//   2  gated:    y[i] += sigmoid(table[i]) * x[i]
//   3  sum:      y[first + i] += weight of route r * x[r], for the i-th run of `chosen` routes
// Workgroups: x over a row's values, y over i.

struct Parameters {
    width: u32,
    table_at: u32,
    first: u32,
    chosen: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> table: array<u32>; // [route, (row, weight)], or gates
@group(0) @binding(2) var<storage, read> x: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

#include "common/activations.wgsl"

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>) {
    if at.x >= p.width {
        return;
    }
    let packed = (p.first + at.y) * p.width + at.x;
#if MODE == 2
    y[packed] += sigmoid(bitcast<f32>(table[p.table_at + at.y])) * x[packed];
#elif MODE == 3
    var sum = y[packed];
    for (var route = at.y * p.chosen; route < (at.y + 1u) * p.chosen; route++) {
        sum = fma(bitcast<f32>(table[p.table_at + 2u * route + 1u]), x[route * p.width + at.x], sum);
    }
    y[packed] = sum;
#else
    let route = p.table_at + 2u * at.y;
    let spread = table[route] * p.width + at.x;
#if MODE == 0
    y[packed] = x[spread];
#else
    y[spread] = fma(bitcast<f32>(table[route + 1u]), x[packed], y[spread]);
#endif
#endif
}
