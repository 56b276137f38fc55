// The block types whose codes pick vectors from a grid, which the tile holds as its table.

#if TYPE in [IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S]
fn bytes_of(word: u32) -> vec4<u32> {
    return (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
}

// Four fields that follow one another in a word.
fn packed(word: u32, width: u32) -> vec4<u32> {
    return (vec4(word) >> (vec4(0u, 1u, 2u, 3u) * width)) & vec4((1u << width) - 1u);
}

fn grid_at(entry: u32) -> u32 {
    return word_at(tile.table_at + entry);
}

// Two vectors of eight, as the numbers of their weights' levels.
fn levels(entries: vec2<u32>) -> vec4<u32> {
    let words = vec2(grid_at(entries.x), grid_at(entries.y));
    return (words.xxyy >> vec4(0u, 4u, 0u, 4u)) & vec4(15u * ONES);
}

fn magnitudes(entries: vec2<u32>) -> vec4<u32> {
    let numbers = levels(entries);
    return vec4(8u * ONES) + 17u * numbers + fields(numbers, 1u, 1u);
}

// No magnitude is zero, so no byte carries.
fn with_signs(bytes: vec4<u32>, signs: vec2<u32>) -> vec4<u32> {
    let is_negative = spread(signs.x | (signs.y << 8u));
    return (bytes ^ (255u * is_negative)) + is_negative;
}

// Seven signs each, and an eighth that makes the number of minuses even.
fn with_parity(signs: vec4<u32>) -> vec4<u32> {
    return signs | ((countOneBits(signs) & vec4(1u)) << vec4(7u));
}

fn odd(number: u32) -> f32 {
    return f32(2u * number + 1u);
}

#if TYPE in [IQ1_S, IQ1_M]
// In eighths. Each vector is moved by one, up or down.
fn ternary(entries: vec2<u32>, is_down: vec2<u32>) -> vec4<u32> {
    return minus(8u * levels(entries) + (2u * ONES) * (vec4(1u) - is_down.xxyy), 9u);
}
#endif

fn unpack_group(at: u32, group: u32) -> Group {
#if TYPE == IQ1_S
    let high = two_bytes(at + 34u + 2u * group);
    let entries = bytes_of(four_bytes(at + 2u + 4u * group)) | (packed(high, 3u) << vec4(8u));
    let is_down = vec2(high >> 15u);
    let scale = half_at(at) * odd((high >> 12u) & 7u) / 8.0;
    return scaled(ternary(entries.xy, is_down), ternary(entries.zw, is_down), scale);
#elif TYPE == IQ1_M
    let high = packed(two_bytes(at + 32u + 2u * group), 4u);
    let entries = bytes_of(four_bytes(at + 4u * group)) | ((high & vec4(7u)) << vec4(8u));
    let is_down = high >> vec4(3u);
    let tops = (vec2(four_bytes(at + 48u), four_bytes(at + 52u)) >> vec2(12u)) & vec2(0x000f000fu);
    let bytes = (tops | (tops >> vec2(12u))) & vec2(255u);
    let own = packed(two_bytes(at + 48u + group / 2u * 2u) >> (group % 2u * 6u), 3u);
    let steps = unpack2x16float(bytes.x | (bytes.y << 8u)).x * vec2(odd(own.x), odd(own.y)) / 8.0;
    return stepped(ternary(entries.xy, is_down.xy), ternary(entries.zw, is_down.zw), steps, vec2(0.0));
#elif TYPE in [IQ2_XXS, IQ2_XS, IQ2_S]
#if TYPE == IQ2_XXS
    let entries = bytes_of(four_bytes(at + 2u + 8u * group));
    let rest = four_bytes(at + 6u + 8u * group);
    let signs = with_parity(packed(rest, 7u));
#elif TYPE == IQ2_XS
    let words = vec2(four_bytes(at + 2u + 8u * group), four_bytes(at + 6u + 8u * group));
    let codes = words.xxyy >> vec4(0u, 16u, 0u, 16u);
    let entries = codes & vec4(511u);
    let signs = with_parity((codes >> vec4(9u)) & vec4(127u));
#else
    let entries = bytes_of(four_bytes(at + 2u + 4u * group)) | (packed(byte_at(0u, at + 66u + group), 2u) << vec4(8u));
    let signs = bytes_of(four_bytes(at + 34u + 4u * group));
#endif
    let first = with_signs(magnitudes(entries.xy), signs.xy);
    let second = with_signs(magnitudes(entries.zw), signs.zw);
#if TYPE == IQ2_XXS
    return scaled(first, second, half_at(at) * odd(rest >> 28u) / 8.0);
#else
    let own = byte_at(0u, at + ${BLOCK_BYTES - 8}u + group);
    return stepped(first, second, half_at(at) * vec2(odd(own & 15u), odd(own >> 4u)) / 8.0, vec2(0.0));
#endif
#else
    var first = bytes_of(four_bytes(at + 2u + 8u * group));
    var second = bytes_of(four_bytes(at + 6u + 8u * group));
#if TYPE == IQ3_XXS
    let rest = four_bytes(at + 66u + 4u * group);
    let signs = with_parity(packed(rest, 7u));
    let scale = half_at(at) * odd(rest >> 28u) / 4.0;
#else
    let high = byte_at(0u, at + 66u + group);
    first |= packed(high, 1u) << vec4(8u);
    second |= packed(high >> 4u, 1u) << vec4(8u);
    let signs = bytes_of(four_bytes(at + 74u + 4u * group));
    let scale = half_at(at) * odd((byte_at(0u, at + 106u + group / 2u) >> (group % 2u * 4u)) & 15u);
#endif
#for half in ["first", "second"]
    ${half} = vec4(grid_at(${half}.x), grid_at(${half}.y), grid_at(${half}.z), grid_at(${half}.w));
#endfor
    return scaled(with_signs(first, signs.xy), with_signs(second, signs.zw), scale);
#endif
}
#endif
