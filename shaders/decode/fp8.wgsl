// FP8 (e4m3): sixteen bytes a group, and a scale for each rectangle of weights.

fn prepare_decoder(thread: u32) {}

fn scale_at(row: u32, col: u32) -> f32 {
    let block = ((tile.row_skip + row) >> tile.row_shift) * tile.row_blocks + (col >> tile.block_shift);
    if tile.scale_type == 0u {
        return float_at(tile.scales_at + block);
    }
    if tile.scale_type == 3u {
        return bitcast<f32>(byte_at(tile.scales_at, block) << 23u);
    }
    let bits = word_at(tile.scales_at + block / 2u) >> (block % 2u * 16u);
    return select(bitcast<f32>(bits << 16u), unpack2x16float(bits).x, tile.scale_type == 1u);
}

// Each code is the top byte of a word. No step makes a subnormal float, which a GPU may flush.
fn values_of(codes: vec4<u32>) -> vec4<f32> {
    let normal = bitcast<vec4<f32>>(((codes >> vec4(4u)) & vec4(0x07f00000u)) + vec4(120u << 23u));
    // Only for an exponent of zero is the second smaller, and then it is the value.
    let magnitude = min(normal, 2.0 * normal - 1.0 / 64.0);
    return bitcast<vec4<f32>>(bitcast<vec4<u32>>(magnitude) | (codes & vec4(0x80000000u)));
}

fn unpack_quad(bits: vec4<u32>, quad: u32) -> vec4<f32> {
    return values_of(vec4(bits[quad]) << vec4(24u, 16u, 8u, 0u));
}

fn unpack_one(index: u32) -> f32 {
    return values_of(vec4(byte_at(0u, index) << 24u)).x;
}
