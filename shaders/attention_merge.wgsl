// Joins the splits that attention.wgsl left, normalizes, and with GATED multiplies by the sigmoid
// of a gate. A head's sink is one more score, with no value. A thread takes four values of one head.
// Workgroups: x over a row's quads, y over rows.

struct Parameters {
    heads: u32,
    quads: u32,
    splits: u32,
    sinks_at: u32,
}

const NO_SINKS = 0xffffffffu;

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> partials: array<vec4<f32>>; // [row, head, split, quads + 1]
@group(0) @binding(2) var<storage, read_write> y: array<vec4<f32>>;  // [row, head, quad]
@group(0) @binding(3) var<storage, read> vectors: array<f32>;
#if GATED
@group(0) @binding(4) var<storage, read> gates: array<vec4<f32>>;    // [row, head, query or gate, quad]
#include "common/activations.wgsl"
#endif

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>) {
    if at.x >= p.heads * p.quads {
        return;
    }
    let head = at.y * p.heads + at.x / p.quads;
    let quad = at.x % p.quads;
    let stride = p.quads + 1u;
    let first = head * p.splits * stride;
    var top = partials[first + p.quads].x;
    for (var split = 1u; split < p.splits; split++) {
        top = max(top, partials[first + split * stride + p.quads].x);
    }
    var output = vec4(0.0);
    var total = 0.0;
    for (var split = 0u; split < p.splits; split++) {
        let summary = partials[first + split * stride + p.quads];
        let weight = exp(max(summary.x - top, -100.0));
        output += partials[first + split * stride + quad] * weight;
        total += summary.y * weight;
    }
    if p.sinks_at != NO_SINKS {
        total += exp(clamp(vectors[p.sinks_at + at.x / p.quads] - top, -100.0, 80.0));
    }
    output /= total;
#if GATED
    let gate = gates[(head * 2u + 1u) * p.quads + quad];
    output *= vec4(sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w));
#endif
    y[head * p.quads + quad] = output;
}
