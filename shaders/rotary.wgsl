// Rotary position embedding of queries and, with KEYS, of keys, in place. A thread turns one pair of one head.
// The host supplies each row's cosines and sines: a GPU's own are too coarse at large angles.
// Workgroups: x over a row's pairs, y over rows.

struct Parameters {
    query_heads: u32,
    key_heads: u32,
    head_width: u32,
    pairs: u32,
    pair_stride: u32, // from a pair's first value to the next pair's
    partner: u32,     // from a pair's first value to its second
    angles_at: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> tables: array<f32>;        // [row, pair, (cos, sin)] from angles_at
@group(0) @binding(2) var<storage, read_write> queries: array<f32>; // [row, head, head_width]
#if KEYS
@group(0) @binding(3) var<storage, read_write> keys: array<f32>;    // [row, head, head_width]
#endif

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>) {
    let row = at.y;
    let head = at.x / p.pairs;
    let pair = at.x % p.pairs;
    let angle = p.angles_at + (row * p.pairs + pair) * 2u;
    let turn = mat2x2(tables[angle], tables[angle + 1u], -tables[angle + 1u], tables[angle]);
    if head < p.query_heads {
        let first = (row * p.query_heads + head) * p.head_width + pair * p.pair_stride;
        let turned = turn * vec2(queries[first], queries[first + p.partner]);
        queries[first] = turned.x;
        queries[first + p.partner] = turned.y;
#if KEYS
    } else if head < p.query_heads + p.key_heads {
        let first = (row * p.key_heads + head - p.query_heads) * p.head_width + pair * p.pair_stride;
        let turned = turn * vec2(keys[first], keys[first + p.partner]);
        keys[first] = turned.x;
        keys[first + p.partner] = turned.y;
#endif
    }
}
