// A table of 16 values, which 4-bit codes pick from. Its user defines table_entry(index).
//
// LOOKUP says where the values are kept:
//   0  workgroup memory
//   1  registers, picked by a tree of selects
//   2  registers, spread over eight lanes and picked by shuffles; every thread must stay active
//   3  workgroup memory, as all 256 pairs, so that one look-up decodes a byte

#if LOOKUP == 0
var<workgroup> values: array<f32, 16>;

fn prepare_decoder(thread: u32) {
    if thread < 16u {
        values[thread] = table_entry(thread);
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
    value${i} = table_entry(${i}u);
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
        pairs[byte] = vec2(table_entry(byte / 16u), table_entry(byte % 16u));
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
    low_value = table_entry(thread % 8u);
    high_value = table_entry(thread % 8u + 8u);
}

fn value_of(word: u32, shift: u32) -> f32 {
    let lane = (word >> shift) & 7u;
    return select(subgroupShuffle(low_value, lane), subgroupShuffle(high_value, lane), (word & (8u << shift)) != 0u);
}
#endif
