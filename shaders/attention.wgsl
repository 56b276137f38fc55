// Grouped-query attention with an online softmax, over part of the paged cache.
//
// A workgroup takes up to ROWS rows of one sequence and HEADS query heads that share a KV head, so
// each key and value is loaded once for all those queries. It walks its keys 64 at a time: a thread
// scores one key against every query, then takes four output values (in every 256) of some of the queries.
// With GROUP, a row sees only the groups of so many keys that its indexer selected.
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
    slot_words: u32,
    selection_stride: u32,
}

#set queries = ROWS * HEADS
#set lanes = [VALUE_QUADS, 64] | min
#set turns = (VALUE_QUADS + 63) // 64
#set parts = [64 // lanes, queries] | min
#set own_queries = (queries + parts - 1) // parts
const QUADS = ${QUADS}u; // a key's width, in fours
const VALUE_QUADS = ${VALUE_QUADS}u;
// Finite, because fast-math compilers may mishandle infinity.
const HIDDEN = -1e30;

@group(0) @binding(0) var<uniform> p: Parameters;
#include "common/rows.wgsl"
#include "common/cache.wgsl"
@group(0) @binding(2) var<storage, read> queries: array<vec4<f32>>; // [row, head, quad]
@group(0) @binding(3) var<storage, read> cache: array<CacheUnit>;   // [slot, KV head, entry]
// [row, head, split, quad], with one more quad for (largest score, sum of weights)
@group(0) @binding(4) var<storage, read_write> partials: array<vec4<f32>>;
#if GROUP
@group(0) @binding(5) var<storage, read> selection: array<u32>; // [row, group]
#endif

var<workgroup> scaled: array<vec4<f32>, ${queries * QUADS}>; // [query, quad]
var<workgroup> scores: array<f32, ${queries * 65}>;          // [query, key]; the odd stride spreads banks
var<workgroup> entries: array<u32, 64>;                      // where each key starts in `cache`
var<workgroup> largest: array<f32, ${queries}>;
var<workgroup> rescale: array<f32, ${queries}>;

// Whether the bound buffer has any of the 64 keys from `base`.
fn holds_any(pages_at: u32, base: u32, end: u32) -> bool {
    var found = false;
#for page in range(4)
    found |= tables[pages_at + min(base + ${16 * page}u, end - 1u) / PAGE_TOKENS] * PAGE_TOKENS - p.first_slot < p.slots;
#endfor
    return found;
}

fn sees(row: u32, key: u32) -> bool {
#if GROUP
    if selection[row * p.selection_stride + key / ${GROUP}u] == 0u {
        return false;
    }
#endif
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
    let quad = thread % ${lanes}u;
    let part = thread / ${lanes}u;
#for t in range(turns)
    let quad${t} = min(quad + ${64 * t}u, VALUE_QUADS - 1u);
#endfor
#for o in range(own_queries)
    let query${o} = min(part + ${o * parts}u, ${queries - 1}u);
    let row${o} = first_row + query${o} / ${HEADS}u;
    let owns${o} = part < ${parts}u && part + ${o * parts}u < ${queries}u && row${o} <= last_row;
    let partial${o} = ((row${o} * p.heads + first_head + query${o} % ${HEADS}u) * p.splits + workgroup.z) * (VALUE_QUADS + 1u);
#for t in range(turns)
    var output${o}_${t} = vec4(0.0);
#endfor
    var summary${o} = vec4(HIDDEN, 0.0, 0.0, 0.0);
    if p.resume != 0u && owns${o} {
#for t in range(turns)
        output${o}_${t} = partials[partial${o} + quad${t}];
#endfor
        summary${o} = partials[partial${o} + VALUE_QUADS];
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
        let entry = select(0u, slot, present) * (p.slot_words / UNIT_WORDS) + kv_head * ENTRY;
        entries[thread] = entry;
#for q in range(queries)
        var score${q} = 0.0;
#endfor
#for r in range(ROWS)
        let visible${r} = present && sees(min(first_row + ${r}u, last_row), key);
#endfor
        if visible0{% for r in range(1, ROWS) %} || visible${r}{% endfor %} {
            for (var i = 0u; i < QUADS; i++) {
                let key_quad = cache_quad(entry, 0u, i);
#for q in range(queries)
                score${q} += dot(key_quad, scaled[${q}u * QUADS + i]);
#endfor
            }
        }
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
#for t in range(turns)
            output${o}_${t} *= rescale[query${o}];
#endfor
            summary${o} = vec4(largest[query${o}], summary${o}.y * rescale[query${o}], 0.0, 0.0);
#endfor
            for (var i = 0u; i < count; i++) {
#if GROUP and ROWS == 1
                if selection[first_row * p.selection_stride + (base + i) / ${GROUP}u] == 0u {
                    continue;
                }
#endif
#for t in range(turns)
                let value${t} = cache_quad(entries[i], ${SIDES - 1}u, quad${t});
#endfor
#for o in range(own_queries)
                let weight${o} = scores[query${o} * 65u + i];
#for t in range(turns)
                output${o}_${t} = fma(vec4(weight${o}), value${t}, output${o}_${t});
#endfor
                summary${o}.y += weight${o};
#endfor
            }
        }
        workgroupBarrier();
    }

#for o in range(own_queries)
    if owns${o} {
#for t in range(turns)
        partials[partial${o} + quad${t}] = output${o}_${t};
#endfor
        if quad == 0u {
            partials[partial${o} + VALUE_QUADS] = summary${o};
        }
    }
#endfor
}
