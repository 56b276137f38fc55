// Reads entries of QUADS quads a side; see common/rows.wgsl. With one of SIDES, an entry is a key alone.

#if Q8
alias CacheUnit = u32;
const UNIT_WORDS = 1u;
const ENTRY = ${SIDES}u * QUADS + (QUADS + 7u) / 8u;

// `side` is 0 for a key and 1 for a value.
fn cache_quad(entry: u32, side: u32, quad: u32) -> vec4<f32> {
    let sizes = cache[entry + ${SIDES}u * QUADS + quad / 8u];
    return unpack4x8snorm(cache[entry + side * QUADS + quad]) * bitcast<f32>((sizes >> (16u * side)) << 16u);
}
#else
alias CacheUnit = vec2<u32>;
const UNIT_WORDS = 2u;
const ENTRY = ${SIDES}u * QUADS;

fn cache_quad(entry: u32, side: u32, quad: u32) -> vec4<f32> {
    let bits = cache[entry + side * QUADS + quad];
    return vec4(unpack2x16float(bits.x), unpack2x16float(bits.y));
}
#endif
