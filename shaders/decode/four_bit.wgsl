// bitsandbytes NF4 and FP4: 32 codes a group, the even one in a byte's high nibble. A code picks
// one of 16 values from the checkpoint's own table, and each block of codes has a scale.
// With NESTED, the scales are themselves bytes that pick from a table, in blocks with scales.
//
// LOOKUP says where the 16 values are kept:
//   0  workgroup memory
//   1  registers, picked by a tree of selects
//   2  registers, spread over eight lanes and picked by shuffles; every thread must stay active
//   3  workgroup memory, as all 256 pairs, so that one look-up decodes a byte

#if LOOKUP == 0
var<workgroup> values: array<f32, 16>;

fn prepare_decoder(thread: u32) {
    if thread < 16u {
        values[thread] = float_at(tile.table_at + thread);
    }
    workgroupBarrier();
}

fn value_of(word: u32, shift: u32) -> f32 {
    return values[(word >> shift) & 15u];
}
#elif LOOKUP == 1
#for i in range(16)
var<private> value${i}: f32;
#endfor

fn prepare_decoder(thread: u32) {
#for i in range(16)
    value${i} = float_at(tile.table_at + ${i}u);
#endfor
}

fn value_of(word: u32, shift: u32) -> f32 {
#for bit in range(4)
    let bit${bit} = (word & (${2 ** bit}u << shift)) != 0u;
#endfor
#for i in range(0, 16, 4)
    let among${i} = select(select(value${i}, value${i + 1}, bit0), select(value${i + 2}, value${i + 3}, bit0), bit1);
#endfor
    return select(select(among0, among4, bit2), select(among8, among12, bit2), bit3);
}
#elif LOOKUP == 3
var<workgroup> pairs: array<vec2<f32>, 256>;

fn prepare_decoder(thread: u32) {
    for (var byte = thread; byte < 256u; byte += ${THREADS}u) {
        pairs[byte] = vec2(float_at(tile.table_at + byte / 16u), float_at(tile.table_at + byte % 16u));
    }
    workgroupBarrier();
}

fn value_of(word: u32, shift: u32) -> f32 {
    return pairs[(word >> shift) & 15u].y;
}
#else
var<private> low_value: f32;
var<private> high_value: f32;

fn prepare_decoder(thread: u32) {
    low_value = float_at(tile.table_at + thread % 8u);
    high_value = float_at(tile.table_at + thread % 8u + 8u);
}

fn value_of(word: u32, shift: u32) -> f32 {
    let lane = (word >> shift) & 7u;
    return select(subgroupShuffle(low_value, lane), subgroupShuffle(high_value, lane), (word & (8u << shift)) != 0u);
}
#endif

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
