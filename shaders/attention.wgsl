// Grouped-query attention with an online softmax, over part of the paged cache.
//
// A workgroup takes up to ROWS rows of one sequence and HEADS query heads that share a KV head, so
// each key and value is loaded once for all those queries. It walks its keys 64 at a time: a thread
// scores one key against every query, then takes four output values of some of the queries.
// It leaves each query's largest score, sum of weights and unnormalized output in `partials`, where
// a later dispatch can resume and attention_merge.wgsl finishes.
// Workgroups: x over blocks of rows, y over sets of heads, z over splits of the keys.

struct Parameters {
    rows_at: u32,
    first_slot: u32,
    slots: u32,
    blocks_at: u32, // for each block: its first row, row count, lowest position and end of keys
    heads: u32,
    kv_heads: u32,
    first_key: u32,
    split_keys: u32,
    splits: u32,
    window: u32,
    resume: u32,
    scale: f32,
}

#set queries = ROWS * HEADS
#set parts = [64 // QUADS, queries] | min
#set own_queries = (queries + parts - 1) // parts
const QUADS = ${QUADS}u; // a head's width, in fours
// Finite, because fast-math compilers may mishandle infinity.
const HIDDEN = -1e30;

@group(0) @binding(0) var<uniform> p: Parameters;
#include "common/rows.wgsl"
@group(0) @binding(2) var<storage, read> queries: array<vec4<f32>>; // [row, head, quad]
@group(0) @binding(3) var<storage, read> cache: array<${"u32" if Q8 else "vec2<u32>"}>; // [slot, KV head, entry]
// [row, head, split, quad], with one more quad for (largest score, sum of weights)
@group(0) @binding(4) var<storage, read_write> partials: array<vec4<f32>>;

var<workgroup> scaled: array<vec4<f32>, ${queries * QUADS}>; // [query, quad]
var<workgroup> scores: array<f32, ${queries * 65}>;          // [query, key]; the odd stride spreads banks
var<workgroup> entries: array<u32, 64>;                      // where each key starts in `cache`
var<workgroup> largest: array<f32, ${queries}>;
var<workgroup> rescale: array<f32, ${queries}>;

// `side` is 0 for a key and 1 for a value.
#if Q8
const ENTRY = 2u * QUADS + (QUADS + 7u) / 8u;

fn cache_quad(entry: u32, side: u32, quad: u32) -> vec4<f32> {
    let sizes = cache[entry + 2u * QUADS + quad / 8u];
    return unpack4x8snorm(cache[entry + side * QUADS + quad]) * bitcast<f32>((sizes >> (16u * side)) << 16u);
}
#else
const ENTRY = 2u * QUADS;

fn cache_quad(entry: u32, side: u32, quad: u32) -> vec4<f32> {
    let bits = cache[entry + side * QUADS + quad];
    return vec4(unpack2x16float(bits.x), unpack2x16float(bits.y));
}
#endif

// Whether the bound buffer has any of the 64 keys from `base`.
fn holds_any(pages_at: u32, base: u32, end: u32) -> bool {
    var found = false;
#for page in range(4)
    found |= tables[pages_at + min(base + ${16 * page}u, end - 1u) / PAGE_TOKENS] * PAGE_TOKENS - p.first_slot < p.slots;
#endfor
    return found;
}

fn sees(row: u32, key: u32) -> bool {
    let trunk = row_field(row, ROW_TRUNK);
    if key < trunk {
        return key + p.window > row_field(row, ROW_POSITION);
    }
    let bit = key - trunk;
    return bit < 128u && ((row_field(row, ROW_ANCESTORS + bit / 32u % 4u) >> (bit % 32u)) & 1u) != 0u;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let block = p.blocks_at + workgroup.x * 4u;
    let first_row = tables[block];
    let last_row = first_row + tables[block + 1u] - 1u;
    let first_head = workgroup.y * ${HEADS}u;
    let kv_head = first_head / (p.heads / p.kv_heads);
    let pages_at = row_field(first_row, ROW_PAGES);
    let split_start = p.first_key + workgroup.z * p.split_keys;
    let window_start = max(tables[block + 2u] + 1u, p.window) - p.window;
    let start = max(split_start, window_start / 64u * 64u);
    let end = min(split_start + p.split_keys, tables[block + 3u]);

    for (var i = thread; i < ${queries}u * QUADS; i += 64u) {
        let row = min(first_row + i / QUADS / ${HEADS}u, last_row);
        scaled[i] = queries[(row * p.heads + first_head + i / QUADS % ${HEADS}u) * QUADS + i % QUADS] * p.scale;
    }
    let quad = thread % QUADS;
    let part = thread / QUADS;
#for o in range(own_queries)
    let query${o} = min(part + ${o * parts}u, ${queries - 1}u);
    let row${o} = first_row + query${o} / ${HEADS}u;
    let owns${o} = part < ${parts}u && part + ${o * parts}u < ${queries}u && row${o} <= last_row;
    let partial${o} = ((row${o} * p.heads + first_head + query${o} % ${HEADS}u) * p.splits + workgroup.z) * (QUADS + 1u);
    var output${o} = vec4(0.0);
    var summary${o} = vec4(HIDDEN, 0.0, 0.0, 0.0);
    if p.resume != 0u && owns${o} {
        output${o} = partials[partial${o} + quad];
        summary${o} = partials[partial${o} + QUADS];
    }
    if quad == 0u && part < ${parts}u && part + ${o * parts}u < ${queries}u {
        largest[query${o}] = summary${o}.x;
    }
#endfor
    storageBarrier();
    workgroupBarrier();

    for (var base = start; base < end; base += 64u) {
        if !holds_any(pages_at, base, end) {
            continue;
        }
        let key = min(base + thread, end - 1u);
        let slot = tables[pages_at + key / PAGE_TOKENS] * PAGE_TOKENS + key % PAGE_TOKENS - p.first_slot;
        let present = base + thread < end && slot < p.slots;
        let entry = (select(0u, slot, present) * p.kv_heads + kv_head) * ENTRY;
        entries[thread] = entry;
#for q in range(queries)
        var score${q} = 0.0;
#endfor
        if present {
            for (var i = 0u; i < QUADS; i++) {
                let key_quad = cache_quad(entry, 0u, i);
#for q in range(queries)
                score${q} += dot(key_quad, scaled[${q}u * QUADS + i]);
#endfor
            }
        }
#for r in range(ROWS)
        let visible${r} = present && sees(min(first_row + ${r}u, last_row), key);
#endfor
#for q in range(queries)
        scores[${q * 65}u + thread] = select(HIDDEN, score${q}, visible${q // HEADS});
#endfor
        workgroupBarrier();

        let count = min(end - base, 64u);
        if thread < ${queries}u {
            var top = largest[thread];
            for (var i = 0u; i < count; i++) {
                top = max(top, scores[thread * 65u + i]);
            }
            rescale[thread] = exp(max(largest[thread] - top, -100.0));
            largest[thread] = top;
        }
        workgroupBarrier();
#for q in range(queries)
        scores[${q * 65}u + thread] = select(0.0, exp(score${q} - largest[${q}]), visible${q // HEADS});
#endfor
        workgroupBarrier();

        if part < ${parts}u {
#for o in range(own_queries)
            output${o} *= rescale[query${o}];
            summary${o} = vec4(largest[query${o}], summary${o}.y * rescale[query${o}], 0.0, 0.0);
#endfor
            for (var i = 0u; i < count; i++) {
                let value = cache_quad(entries[i], 1u, quad);
#for o in range(own_queries)
                let weight${o} = scores[query${o} * 65u + i];
                output${o} = fma(vec4(weight${o}), value, output${o});
                summary${o}.y += weight${o};
#endfor
            }
        }
        workgroupBarrier();
    }

#for o in range(own_queries)
    if owns${o} {
        partials[partial${o} + quad] = output${o};
        if quad == 0u {
            partials[partial${o} + QUADS] = summary${o};
        }
    }
#endfor
}
