// Scores each whole group of GROUP keys that a row sees: the sum over HEADS of relu(query . key), where
// the key is the group's mean, normalized by the mean of its plain keys. A thread takes one group, which
// lies in one page. Workgroups: x over groups, y over rows.

struct Parameters {
    rows_at: u32,
    first_slot: u32,
    slots: u32,
    slot_words: u32,
    first_word: u32,
    first_row: u32,
    stride: u32,
    epsilon: f32,
}

const QUADS = ${QUADS}u;

@group(0) @binding(0) var<uniform> p: Parameters;
#include "common/rows.wgsl"
#include "common/cache.wgsl"
@group(0) @binding(2) var<storage, read> queries: array<vec4<f32>>; // [row, head, quad]
@group(0) @binding(3) var<storage, read> cache: array<CacheUnit>;
@group(0) @binding(4) var<storage, read_write> scores: array<f32>; // [row, stride]

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>) {
    let row = p.first_row + at.y;
    if at.x >= (row_field(row, ROW_POSITION) + 1u) / ${GROUP}u {
        return;
    }
    let key = at.x * ${GROUP}u;
    let slot = tables[row_field(row, ROW_PAGES) + key / PAGE_TOKENS] * PAGE_TOKENS + key % PAGE_TOKENS - p.first_slot;
    if slot >= p.slots {
        return;
    }
    var squares = 0.0;
#for head in range(HEADS)
    var product${head} = 0.0;
#endfor
    for (var quad = 0u; quad < QUADS; quad++) {
        var turned = vec4(0.0);
        var plain = vec4(0.0);
        for (var token = 0u; token < ${GROUP}u; token++) {
            let entry = ((slot + token) * p.slot_words + p.first_word) / UNIT_WORDS;
            turned += cache_quad(entry, 0u, quad) / ${GROUP}.0;
            plain += cache_quad(entry, 1u, quad) / ${GROUP}.0;
        }
        squares += dot(plain, plain);
#for head in range(HEADS)
        product${head} += dot(turned, queries[(row * ${HEADS}u + ${head}u) * QUADS + quad]);
#endfor
    }
    var score = 0.0;
#for head in range(HEADS)
    score += max(product${head}, 0.0);
#endfor
    scores[row * p.stride + at.x] = score * inverseSqrt(squares / f32(4u * QUADS) + p.epsilon);
}
