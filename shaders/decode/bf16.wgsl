// bfloat16, the top half of a single-precision float: eight weights a group.

fn prepare_decoder(thread: u32) {}

fn scale_at(row: u32, col: u32) -> f32 {
    return 1.0;
}

fn unpack_quad(bits: vec4<u32>, quad: u32) -> vec4<f32> {
    let a = bits[2u * quad];
    let b = bits[2u * quad + 1u];
    return bitcast<vec4<f32>>(vec4(a << 16u, a & 0xffff0000u, b << 16u, b & 0xffff0000u));
}

fn unpack_one(index: u32) -> f32 {
    return bitcast<f32>(word_at(index / 2u) >> (index % 2u * 16u) << 16u);
}
