// A tile of a weight matrix, in the bytes that the checkpoint holds, and its decoder.
//
// GROUP is the weights in one load, of up to 16 bytes. decode/blocks.wgsl has its own groups; any
// other decoder defines:
//   prepare_decoder(thread)   called once by every thread, before anything else
//   scale_at(row, col)        the factor shared by the group that holds this weight
//   unpack_quad(bits, quad)   four unscaled weights of a group; `quad` is always a constant
//   unpack_one(index)         one unscaled weight, by its row-major index in the tile

// Places are in words from the tile's start. Skips say how far into a byte, a block and a nested
// block the tile's first weight lies, since blocks ignore row ends.
struct Tile {
    cols: u32,
    table_at: u32,
    scales_at: u32,
    nested_table_at: u32,
    nested_scales_at: u32,
    code_skip: u32,
    block_skip: u32,
    block_shift: u32,
    nested_skip: u32,
    nested_shift: u32,
    nested_offset: f32,
    start: u32, // in the buffer, with ROUTED
    // For blocks that are rectangles.
    row_skip: u32,
    row_shift: u32,
    row_blocks: u32,
    scale_type: u32, // f32, f16, bf16, or a byte of exponent
}

// With LONG, sixteen bytes are loaded as two halves: a CPU gathers each part of a vector by itself.
#if LONG
alias Loaded = vec2<u64>;

fn words_of(loaded: Loaded) -> vec4<u32> {
    return vec4(u32(loaded.x), u32(loaded.x >> 32u), u32(loaded.y), u32(loaded.y >> 32u));
}
#else
alias Loaded = vec4<u32>;

fn words_of(loaded: Loaded) -> vec4<u32> {
    return loaded;
}
#endif

@group(0) @binding(1) var<storage, read> groups: array<Loaded>;
@group(0) @binding(2) var<storage, read> words: array<u32>; // the same bytes

// The entry point sets it before anything else.
var<private> tile: Tile;

fn cols() -> u32 {
    return ${"p.cols" if ROUTED else "p.tile.cols"};
}

fn word_at(index: u32) -> u32 {
    return words[${"tile.start + " if ROUTED else ""}index];
}

// The sixteen bytes from `16 * index`.
fn words_at(index: u32) -> vec4<u32> {
    return words_of(groups[${"tile.start / 4u + " if ROUTED else ""}index]);
}

fn float_at(word: u32) -> f32 {
    return bitcast<f32>(word_at(word));
}

fn byte_at(first_word: u32, index: u32) -> u32 {
    return (word_at(first_word + index / 4u) >> (index % 4u * 8u)) & 0xffu;
}

#if TYPE
#include "decode/blocks.wgsl"
#else
#include "decode/" ~ ["f32", "f16", "bf16", "four_bit", "int8", "fp8"][FORMAT] ~ ".wgsl"

fn weight_at(row: u32, col: u32) -> f32 {
    return unpack_one(row * cols() + col) * scale_at(row, col);
}
#endif
