// Writes each row's key and value into its cache slot. A thread packs four values of each or, with Q8,
// a block of 32. With one of SIDES there are no values.
// Workgroups: x over a row's quads or blocks, y over rows.

struct Parameters {
    rows_at: u32,
    first_slot: u32,
    slots: u32,
    heads: u32,
    quads: u32, // a head's width, in fours
    slot_words: u32,
    first_word: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
#include "common/rows.wgsl"
@group(0) @binding(2) var<storage, read> keys: array<vec4<f32>>;   // [row, head, quad]
@group(0) @binding(3) var<storage, read> values: array<vec4<f32>>; // [row, head, quad]
@group(0) @binding(4) var<storage, read_write> cache: array<u32>;  // [slot, head, entry]

#if Q8
// The bits of a magnitude order like it, with NaN last.
fn largest(so_far: u32, quad: vec4<f32>) -> u32 {
    let bits = bitcast<vec4<u32>>(quad) & vec4(0x7fffffffu);
    return max(max(max(so_far, bits.x), bits.y), max(bits.z, bits.w));
}

// To bfloat16, and never so small that its reciprocal overflows.
fn rounded_up(bits: u32) -> u32 {
    return clamp(bits + 0xffffu, 0x01000000u, 0x7fff0000u) & 0xffff0000u;
}
#endif

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>) {
    // A slot before this buffer wraps around, and so fails the test too.
    let slot = row_field(at.y, ROW_SLOT) - p.first_slot;
    let parts = ${"(p.quads + 7u) / 8u" if Q8 else "p.quads"};
    if slot >= p.slots || at.x >= p.heads * parts {
        return;
    }
    let head = at.x / parts;
    let part = at.x % parts;
    let source = (at.y * p.heads + head) * p.quads;
#if Q8
    let entry = slot * p.slot_words + p.first_word + head * (${SIDES}u * p.quads + parts);
    let end = min(8u * part + 8u, p.quads);
    var sizes = vec2(0u);
    for (var quad = 8u * part; quad < end; quad++) {
        sizes = vec2(largest(sizes.x, keys[source + quad]), largest(sizes.y, values[source + quad]));
    }
    sizes = vec2(rounded_up(sizes.x), rounded_up(sizes.y));
    for (var quad = 8u * part; quad < end; quad++) {
        cache[entry + quad] = pack4x8snorm(keys[source + quad] / bitcast<f32>(sizes.x));
#if SIDES == 2
        cache[entry + p.quads + quad] = pack4x8snorm(values[source + quad] / bitcast<f32>(sizes.y));
#endif
    }
    cache[entry + ${SIDES}u * p.quads + part] = (sizes.x >> 16u) | sizes.y;
#else
    let key_at = slot * p.slot_words + p.first_word + head * ${2 * SIDES}u * p.quads + 2u * part;
    let key = keys[source + part];
    let value = values[source + part];
    cache[key_at] = pack2x16float(key.xy);
    cache[key_at + 1u] = pack2x16float(key.zw);
#if SIDES == 2
    cache[key_at + 2u * p.quads] = pack2x16float(value.xy);
    cache[key_at + 2u * p.quads + 1u] = pack2x16float(value.zw);
#endif
#endif
}
