// ggml's block types: 32 weights a group. TYPE is one of them, and src/quant/ggml has their layouts.
//
// A type's decoder defines unpack_group(at, group), for the block that starts at the byte `at`.

// A weight is (code * its half's step - its half's minimum) * scale. Decoders leave what they do
// not need at 1 and 0, which compilers fold away.
struct Group {
    halves: array<vec4<u32>, 2>, // a byte for each weight: a signed code or, with TABLE, an index
    scale: f32,
    steps: vec2<f32>,
    minimums: vec2<f32>,
}

fn scaled(first: vec4<u32>, second: vec4<u32>, scale: f32) -> Group {
    return Group(array(first, second), scale, vec2(1.0), vec2(0.0));
}

fn stepped(first: vec4<u32>, second: vec4<u32>, steps: vec2<f32>, minimums: vec2<f32>) -> Group {
    return Group(array(first, second), 1.0, steps, minimums);
}

// Most blocks are no whole number of words. These never read past a word that holds one of their bytes.
#if BLOCK_BYTES % 4 == 0
fn four_bytes(at: u32) -> u32 {
    return word_at(at / 4u);
}

fn sixteen_bytes(at: u32) -> vec4<u32> {
#if BLOCK_BYTES % 16 == 0
    return words_at(at / 16u);
#else
    let word = at / 4u;
    return vec4(word_at(word), word_at(word + 1u), word_at(word + 2u), word_at(word + 3u));
#endif
}
#else
fn four_bytes(at: u32) -> u32 {
    let shift = at % 4u * 8u;
    return (word_at(at / 4u) >> shift) | ((word_at((at + 3u) / 4u) << 1u) << (31u - shift));
}

fn sixteen_bytes(at: u32) -> vec4<u32> {
    let word = at / 4u;
    let low = vec4(word_at(word), word_at(word + 1u), word_at(word + 2u), word_at(word + 3u));
    let high = vec4(low.yzw, word_at((at + 15u) / 4u));
    let shift = at % 4u * 8u;
    return (low >> vec4(shift)) | ((high << vec4(1u)) << vec4(31u - shift));
}
#endif

// From an even byte.
fn two_bytes(at: u32) -> u32 {
    return (word_at(at / 4u) >> (at % 4u * 8u)) & 0xffffu;
}

fn half_at(at: u32) -> f32 {
    return unpack2x16float(two_bytes(at)).x;
}

const ONES = 0x01010101u;

// So many bits of each byte, from its bit `first`.
fn fields(bytes: vec4<u32>, first: u32, count: u32) -> vec4<u32> {
    return (bytes >> vec4(first)) & vec4(((1u << count) - 1u) * ONES);
}

// Subtracts from each byte, which must stay below 128.
fn minus(bytes: vec4<u32>, amount: u32) -> vec4<u32> {
    return (bytes + vec4((128u - amount) * ONES)) ^ vec4(128u * ONES);
}

// Sixteen bits, a byte for each.
fn spread(bits: u32) -> vec4<u32> {
    return (((vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u)) * vec4(0x00204081u)) & vec4(ONES);
}

fn signed_bytes(word: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

#include "decode/blocks/linear.wgsl"
#include "decode/blocks/tables.wgsl"
#include "decode/blocks/grids.wgsl"

#if TABLE
#include "decode/lookup.wgsl"
#else
fn prepare_decoder(thread: u32) {}
#endif

fn load_group(row: u32, group: u32) -> Group {
    let index = row * (cols() / 32u) + group;
    return unpack_group(index / ${BLOCK_GROUPS}u * ${BLOCK_BYTES}u, group % ${BLOCK_GROUPS}u);
}

fn group_quad(group: Group, quad: u32) -> vec4<f32> {
    let is_second = quad >= 4u;
    let word = select(group.halves[0], group.halves[1], is_second)[quad % 4u];
#if TABLE and LOOKUP == 0
    let codes = vec4(values[word & 255u], values[(word >> 8u) & 255u], values[(word >> 16u) & 255u], values[word >> 24u]);
#elif TABLE
    let codes = vec4(value_of(word, 0u), value_of(word, 8u), value_of(word, 16u), value_of(word, 24u));
#else
    let codes = signed_bytes(word);
#endif
    return codes * select(group.steps.x, group.steps.y, is_second) - select(group.minimums.x, group.minimums.y, is_second);
}

fn weight_at(row: u32, col: u32) -> f32 {
    let group = load_group(row, col / 32u);
    return group_quad(group, col % 32u / 4u)[col % 4u] * group.scale;
}
