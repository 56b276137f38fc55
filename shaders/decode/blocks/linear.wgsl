// The block types whose codes are evenly spaced.

#if TYPE in [Q4_0, Q4_1, Q5_0, Q5_1]
fn unpack_group(at: u32, group: u32) -> Group {
    let nibbles = sixteen_bytes(at + ${BLOCK_BYTES - 16}u);
    var first = fields(nibbles, 0u, 4u);
    var second = fields(nibbles, 4u, 4u);
#if TYPE in [Q5_0, Q5_1]
    let fifth_bits = four_bytes(at + ${BLOCK_BYTES - 20}u);
    first |= spread(fifth_bits) << vec4(4u);
    second |= spread(fifth_bits >> 16u) << vec4(4u);
#endif
#if TYPE in [Q4_1, Q5_1]
    let factors = unpack2x16float(four_bytes(at));
    return stepped(first, second, factors.xx, -factors.yy);
#else
    let middle = ${8 if TYPE == Q4_0 else 16}u;
    return scaled(minus(first, middle), minus(second, middle), half_at(at));
#endif
}
#elif TYPE == Q8_0
fn unpack_group(at: u32, group: u32) -> Group {
    return scaled(sixteen_bytes(at + 2u), sixteen_bytes(at + 18u), half_at(at));
}
#elif TYPE == Q2_0
fn sixteen_codes(word: u32) -> vec4<u32> {
    let bytes = (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    let pairs = bytes | (bytes << vec4(12u));
    return minus((pairs | (pairs << vec4(6u))) & vec4(3u * ONES), 1u);
}

fn unpack_group(at: u32, group: u32) -> Group {
    let codes_at = at + 2u + 8u * group;
    return scaled(sixteen_codes(four_bytes(codes_at)), sixteen_codes(four_bytes(codes_at + 4u)), half_at(at));
}
#elif TYPE in [Q4_K, Q5_K]
fn sixteen_codes(at: u32, group: u32) -> vec4<u32> {
    let low = fields(sixteen_bytes(at + ${BLOCK_BYTES - 128}u + group / 2u * 32u), group % 2u * 4u, 4u);
#if TYPE == Q5_K
    return low | (fields(sixteen_bytes(at + 16u), group, 1u) << vec4(4u));
#else
    return low;
#endif
}

fn unpack_group(at: u32, group: u32) -> Group {
    let head = sixteen_bytes(at);
    let own = head.yzw >> vec3(group % 4u * 8u);
    let later = (vec2(own.z, own.z >> 4u) & vec2(15u)) | ((own.xy >> vec2(2u)) & vec2(48u));
    let factors = unpack2x16float(head.x) * vec2<f32>(select(own.xy & vec2(63u), later, group >= 4u));
    return stepped(sixteen_codes(at, group), sixteen_codes(at + 16u, group), factors.xx, factors.yy);
}
#elif TYPE in [Q2_K, Q3_K, Q6_K]
fn two_bits(at: u32, group: u32) -> vec4<u32> {
    return fields(sixteen_bytes(at + group / 4u * 32u), group % 4u * 2u, 2u);
}

fn byte_pair(at: u32) -> vec2<u32> {
    let both = two_bytes(at);
    return vec2(both & 255u, both >> 8u);
}

#if TYPE == Q2_K
fn unpack_group(at: u32, group: u32) -> Group {
    let factors = unpack2x16float(four_bytes(at + 80u));
    let own = byte_pair(at + 2u * group);
    let steps = factors.x * vec2<f32>(own & vec2(15u));
    return stepped(two_bits(at + 16u, group), two_bits(at + 32u, group), steps, factors.y * vec2<f32>(own >> vec2(4u)));
}
#elif TYPE == Q3_K
fn sixteen_codes(at: u32, group: u32) -> vec4<u32> {
    return minus(two_bits(at + 32u, group) | (fields(sixteen_bytes(at), group, 1u) << vec4(2u)), 4u);
}

fn unpack_group(at: u32, group: u32) -> Group {
    let low = (byte_pair(at + 96u + group % 4u * 2u) >> vec2(group / 4u * 4u)) & vec2(15u);
    let high = (byte_pair(at + 104u + group % 2u * 2u) >> vec2(group / 2u * 2u)) & vec2(3u);
    let steps = half_at(at + 108u) * (vec2<f32>(low | (high << vec2(4u))) - 32.0);
    return stepped(sixteen_codes(at, group), sixteen_codes(at + 16u, group), steps, vec2(0.0));
}
#else
fn sixteen_codes(at: u32, group: u32) -> vec4<u32> {
    let low = fields(sixteen_bytes(at + group / 4u * 64u + group % 2u * 32u), (group & 2u) * 2u, 4u);
    return minus(low | (two_bits(at + 128u, group) << vec4(4u)), 32u);
}

fn unpack_group(at: u32, group: u32) -> Group {
    let steps = half_at(at + 208u) * signed_bytes(two_bytes(at + 192u + 2u * group)).xy;
    return stepped(sixteen_codes(at, group), sixteen_codes(at + 16u, group), steps, vec2(0.0));
}
#endif
#endif
