// IEEE half precision: eight weights a group.

fn prepare_decoder(thread: u32) {}

fn scale_at(row: u32, col: u32) -> f32 {
    return 1.0;
}

fn unpack_quad(bits: vec4<u32>, quad: u32) -> vec4<f32> {
    return vec4(unpack2x16float(bits[2u * quad]), unpack2x16float(bits[2u * quad + 1u]));
}

fn unpack_one(index: u32) -> f32 {
    return unpack2x16float(word_at(index / 2u) >> (index % 2u * 16u)).x;
}
