// The gated delta rule. For each token, with q and k scaled to unit length and S [key, value]:
//   S *= exp(rate * softplus(a + bias));  d = sigmoid(b) * (v - S^T k);  S += k d^T;
//   y = S^T q / sqrt(key width)
// A thread keeps one column of one head's S in registers along a whole chain, so no sum crosses
// threads and the state moves once. Workgroups: x over value columns, y over heads, z over chains.

struct Parameters {
    chains_at: u32,
    first_unit: u32,
    units: u32,
    unit_words: u32,
    key_heads: u32,
    value_heads: u32,
    value_width: u32,
    rate_at: u32, // -exp(A_log), for each value head
    bias_at: u32,
    head_run: u32, // so many neighbouring value heads share a key head
}

const KEY_WIDTH = ${4 * KEY_QUADS}u;

@group(0) @binding(0) var<uniform> p: Parameters;
#include "common/chains.wgsl"
#include "common/activations.wgsl"
@group(0) @binding(2) var<storage, read> x: array<vec4<f32>>; // [row, (all q, all k, all v)]
@group(0) @binding(3) var<storage, read> a: array<f32>;       // [row, value head]
@group(0) @binding(4) var<storage, read> b: array<f32>;       // [row, value head]
@group(0) @binding(5) var<storage, read> vectors: array<f32>;
@group(0) @binding(6) var<storage, read_write> state: array<vec4<f32>>; // a unit starts with [head, key quad, value]
@group(0) @binding(7) var<storage, read_write> y: array<f32>; // [row, value head, value]

// The barriers between their uses keep a compiler from holding them in registers beside S.
var<workgroup> query: array<vec4<f32>, ${KEY_QUADS}>;
var<workgroup> key: array<vec4<f32>, ${KEY_QUADS}>;

fn softplus(value: f32) -> f32 {
    let small = exp(-abs(value));
    // log(1 + small) would round a tiny term away, and the rate can magnify it a hundredfold.
    return max(value, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.01);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let chain = chain_at(workgroup.z);
    let head = workgroup.y;
    let column = min(workgroup.x * 64u + thread, p.value_width - 1u);
    let is_own = column == workgroup.x * 64u + thread;
    if chain.unit >= p.units {
        return;
    }
    let stored = chain.unit * (p.unit_words / 4u) + head * ${KEY_QUADS}u * p.value_width + column;
#for i in range(KEY_QUADS)
    var s${i} = select(state[stored + ${i}u * p.value_width], vec4(0.0), chain.fresh);
#endfor
    let key_quads = p.key_heads * ${KEY_QUADS}u;
    let row_quads = 2u * key_quads + p.value_heads * p.value_width / 4u;
    let key_head = head / p.head_run % p.key_heads;

    for (var step = 0u; step < chain.length; step++) {
        let row = tables[chain.rows_at + step];
        if thread < ${KEY_QUADS}u {
            let at = row * row_quads + key_head * ${KEY_QUADS}u + thread;
            query[thread] = x[at];
            key[thread] = x[at + key_quads];
        }
        workgroupBarrier();
        let gate = row * p.value_heads + head;
        let decay = exp(vectors[p.rate_at + head] * softplus(a[gate] + vectors[p.bias_at + head]));
        var key_squares = vec4(0.0);
        var recalled = vec4(0.0);
#for i in range(KEY_QUADS)
        key_squares = fma(key[${i}], key[${i}], key_squares);
        recalled = fma(s${i}, key[${i}], recalled);
#endfor
        let key_scale = inverseSqrt(dot(key_squares, vec4(1.0)) + 1e-6);
        let place = head * p.value_width + column;
        let value = x[row * row_quads + 2u * key_quads + place / 4u][place % 4u];
        let delta = sigmoid(b[gate]) * (value - dot(recalled, vec4(decay * key_scale))) * key_scale;
        workgroupBarrier();
        var query_squares = vec4(0.0);
        var output = vec4(0.0);
#for i in range(KEY_QUADS)
        s${i} = fma(key[${i}], vec4(delta), s${i} * decay);
        query_squares = fma(query[${i}], query[${i}], query_squares);
        output = fma(s${i}, query[${i}], output);
#endfor
        let query_scale = inverseSqrt((dot(query_squares, vec4(1.0)) + 1e-6) * f32(KEY_WIDTH));
        if is_own {
            y[gate * p.value_width + column] = dot(output, vec4(query_scale));
        }
        workgroupBarrier();
    }
    if chain.commit && is_own {
#for i in range(KEY_QUADS)
        state[stored + ${i}u * p.value_width] = s${i};
#endfor
    }
}
