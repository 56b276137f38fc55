// bitsandbytes LLM.int8: sixteen signed bytes a group, and each row's largest magnitude.

fn prepare_decoder(thread: u32) {}

fn scale_at(row: u32, col: u32) -> f32 {
    return float_at(tile.scales_at + row) * (1.0 / 127.0);
}

fn unpack_quad(bits: vec4<u32>, quad: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(bits[quad]) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

fn unpack_one(index: u32) -> f32 {
    return f32(bitcast<i32>(byte_at(0u, index) << 24u) >> 24u);
}
