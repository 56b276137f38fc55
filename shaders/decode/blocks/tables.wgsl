// The block types whose 4-bit codes pick from a fixed table.

#if TABLE
fn table_entry(index: u32) -> f32 {
    // Sixteen signed bytes.
#if TYPE in [IQ4_NL, IQ4_XS]
    let table = vec4(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);
#else
    let table = vec4(0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu);
#endif
    return signed_bytes(table[index / 4u] >> (index % 4u * 8u)).x;
}

fn from_nibbles(at: u32, scale: f32) -> Group {
    let nibbles = sixteen_bytes(at);
    return scaled(fields(nibbles, 0u, 4u), fields(nibbles, 4u, 4u), scale);
}

fn unpack_group(at: u32, group: u32) -> Group {
#if TYPE == IQ4_NL
    return from_nibbles(at + 2u, half_at(at));
#elif TYPE == IQ4_XS
    let head = four_bytes(at);
    let low = (four_bytes(at + 4u) >> (4u * group)) & 15u;
    let high = (head >> (12u + 2u * group)) & 48u;
    return from_nibbles(at + 8u + 16u * group, unpack2x16float(head).x * (f32(low | high) - 32.0));
#elif TYPE == MXFP4
    // The table's values are doubled.
    return from_nibbles(at + 1u, 0.5 * bitcast<f32>(byte_at(0u, at) << 23u));
#elif TYPE == NVFP4
    let nibbles = sixteen_bytes(at + 4u + 16u * group);
    let low = fields(nibbles, 0u, 4u);
    let high = fields(nibbles, 4u, 4u);
    // Two E4M3 scales, without making a subnormal float, which a GPU may flush. 0x7f stands for 0.
    let both = two_bytes(at + 2u * group);
    let codes = vec2(both, both >> 8u) & vec2(127u);
    let normal = bitcast<vec2<f32>>((codes << vec2(20u)) + vec2(120u << 23u));
    let steps = select(0.5 * min(normal, 2.0 * normal - 1.0 / 64.0), vec2(0.0), codes == vec2(127u));
    return stepped(vec4(low.xy, high.xy), vec4(low.zw, high.zw), steps, vec2(0.0));
#endif
}
#endif
