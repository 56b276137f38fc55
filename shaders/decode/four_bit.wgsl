// bitsandbytes NF4 and FP4: 32 codes a group, the even one in a byte's high nibble. A code picks
// one of 16 values from the checkpoint's own table, and each block of codes has a scale.
// With NESTED, the scales are themselves bytes that pick from a table, in blocks with scales.

fn table_entry(index: u32) -> f32 {
    return float_at(tile.table_at + index);
}

#include "decode/lookup.wgsl"

fn scale_at(row: u32, col: u32) -> f32 {
    let block = (tile.block_skip + row * cols() + col) >> tile.block_shift;
#if NESTED
    let outer = float_at(tile.nested_scales_at + ((tile.nested_skip + block) >> tile.nested_shift));
    return float_at(tile.nested_table_at + byte_at(tile.scales_at, block)) * outer + tile.nested_offset;
#else
    return float_at(tile.scales_at + block);
#endif
}

fn unpack_quad(bits: vec4<u32>, quad: u32) -> vec4<f32> {
    let word = bits[quad / 2u];
    let shift = quad % 2u * 16u;
#if LOOKUP == 0
    // With a byte to each code, AMD's GPUs select one and scale it to an address in one instruction.
    let high = ((word >> 4u) & 0x0f0f0f0fu) >> shift;
    let low = (word & 0x0f0f0f0fu) >> shift;
    return vec4(values[high & 255u], values[low & 255u], values[(high >> 8u) & 255u], values[(low >> 8u) & 255u]);
#elif LOOKUP == 3
    return vec4(pairs[(word >> shift) & 255u], pairs[(word >> (shift + 8u)) & 255u]);
#else
    return vec4(value_of(word, shift + 4u), value_of(word, shift), value_of(word, shift + 12u), value_of(word, shift + 8u));
#endif
}

fn unpack_one(index: u32) -> f32 {
    let code = index + tile.code_skip;
    return value_of(word_at(code / 8u), ((code % 8u) ^ 1u) * 4u);
}
