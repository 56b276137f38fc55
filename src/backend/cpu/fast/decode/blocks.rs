//! ggml's block types, but for the grids. Where a block's scales are whole numbers, they go into the shorts.

use bytemuck::cast;

use super::rows::{Place, Sink, at, half_at};
use crate::{
    backend::cpu::simd::{LANES, Simd},
    quant::{
        BlockType::{self, *},
        ggml::fp4_block_scale,
    },
};

/// What a block type's decoder is given: the bytes from a strip's start, and its tables or grid.
#[derive(Clone, Copy)]
pub struct Blocks<'a, V: Simd> {
    pub v: V,
    pub kind: BlockType,
    pub bytes: &'a [u8],
    pub place: Place,
    pub tables: &'a [V::Ints],
    pub grid: &'a [[u8; 8]],
}

/// So many bits of each short, from its bit `from`, at its bit `to`.
#[inline(always)]
fn field<V: Simd>(v: V, shorts: V::Ints, from: usize, count: usize, to: usize) -> V::Ints {
    let moved = if from >= to { v.shift_right(shorts, from - to) } else { v.shift_left(shorts, to - from) };
    v.and(moved, v.shorts(((1 << count) - 1) << to))
}

/// The types with a block for each group.
#[inline(always)]
pub fn small<V: Simd>(blocks: Blocks<V>, sink: &mut impl Sink<V>) {
    let Blocks { v, kind, bytes, place, tables, .. } = blocks;
    let table = tables[0];
    let mut minimums = [0u16; LANES];
    let blocks = bytes[..place.groups * kind.bytes()].chunks_exact(kind.bytes());
    for (group, block) in blocks.enumerate().take(8) {
        let nibbles = at(block, kind.bytes() - 16);
        let mut shorts = match kind {
            Q8_0 => v.widen_signed(at(block, 2)),
            IQ4_NL | MXFP4 | Q4_0 => v.look_up(table, nibbles),
            _ => v.nibbles(nibbles),
        };
        if matches!(kind, Q5_0 | Q5_1) {
            let fifth_bits = u32::from_le_bytes(*at(block, kind.bytes() - 20));
            // Q5_0 takes 16 off, which sets all the high bits where the fifth is clear.
            let (bits, high) = if kind == Q5_0 { (!fifth_bits, -16) } else { (fifth_bits, 16) };
            shorts = v.xor(shorts, v.and(v.spread_bits(bits), v.shorts(high)));
        }
        sink.group(group, shorts);
        sink.scale(
            group,
            if kind == MXFP4 { v.splat(fp4_block_scale(kind, block[0])) } else { half_at(v, block, 0) },
        );
        minimums[group] = u16::from_le_bytes(*at(block, 2));
    }
    if matches!(kind, Q4_1 | Q5_1) {
        sink.minimums(v.sub(v.zero(), v.load_halves(&cast(minimums))));
    }
}

#[inline(always)]
pub fn q2_0<V: Simd>(Blocks { v, bytes, place, .. }: Blocks<V>, sink: &mut impl Sink<V>) {
    // Brings each of a byte's four codes to the top of a short.
    let lifts: V::Ints = cast([[1i16 << 14, 1 << 12, 1 << 10, 1 << 8]; 8]);
    for (span, block) in bytes.as_chunks::<18>().0[..place.groups / 2].iter().enumerate() {
        for half in 0..2 {
            let mut repeated = [0u32; 8];
            for (word, &byte) in repeated.iter_mut().zip(at::<8>(block, 2 + 8 * half)) {
                *word = u32::from(byte) * 0x0101_0101;
            }
            let codes = v.shift_right(v.multiply(v.widen(&cast(repeated)), lifts), 14);
            sink.group(2 * span + half, v.subtract(codes, v.shorts(1)));
        }
        sink.scale(span, half_at(v, block, 0));
    }
}

/// Q4_K and Q5_K.
#[inline(always)]
pub fn with_minimums<V: Simd>(Blocks { v, kind, bytes, .. }: Blocks<V>, sink: &mut impl Sink<V>) {
    let block = &bytes[..kind.bytes()];
    let [first, second, third]: [u32; 3] = cast(*at::<12>(block, 4));
    let later = |low: u32, top: u32| low & 0x0f0f_0f0f | top >> 2 & 0x3030_3030;
    let scales: [u8; 8] = cast([first & 0x3f3f_3f3f, later(third, first)]);
    let minimums = u64::from(second & 0x3f3f_3f3f) | u64::from(later(third >> 4, second)) << 32;
    let minimums = v.to_floats(v.load_bytes(&cast([minimums, 0])));
    let fifth_bits = v.widen(at(block, 16));
    let wide_scales = v.scales(&cast([scales; 2]));
    for pair in 0..4 {
        let both = v.widen(at(block, kind.bytes() - 128 + 32 * pair));
        for (half, codes) in [both, v.shift_right(both, 4)].into_iter().enumerate() {
            let group = 2 * pair + half;
            let shorts = if kind == Q5_K {
                v.multiply(
                    v.xor(field(v, codes, 0, 4, 0), field(v, fifth_bits, group, 1, 4)),
                    v.pick(wide_scales, group, group),
                )
            } else {
                v.scale_nibbles(codes, scales[group])
            };
            sink.group(group, shorts);
        }
    }
    sink.scale(0, half_at(v, block, 0));
    sink.minimums(v.mul(minimums, half_at(v, block, 2)));
}

#[inline(always)]
pub fn q6_k<V: Simd>(Blocks { v, bytes, .. }: Blocks<V>, sink: &mut impl Sink<V>) {
    let block = at::<210>(bytes, 0);
    let scales = v.scales(at(block, 192));
    for half in 0..2 {
        let low = [v.widen(at(block, 64 * half)), v.widen(at(block, 64 * half + 32))];
        let high = v.widen(at(block, 128 + 32 * half));
        for quarter in 0..4 {
            let group = 4 * half + quarter;
            let codes =
                v.xor(field(v, low[quarter % 2], quarter / 2 * 4, 4, 0), field(v, high, 2 * quarter, 2, 4));
            let scales = v.pick(scales, 2 * group, 2 * group + 1);
            sink.group(group, v.multiply(v.subtract(codes, v.shorts(32)), scales));
        }
    }
    sink.scale(0, half_at(v, block, 208));
}

#[inline(always)]
pub fn q3_k<V: Simd>(Blocks { v, bytes, .. }: Blocks<V>, sink: &mut impl Sink<V>) {
    let block = at::<110>(bytes, 0);
    let high = v.widen(at(block, 0));
    let [first, second, tops]: [u32; 3] = cast(*at::<12>(block, 96));
    let joined = |low: u32, top: u32| low & 0x0f0f_0f0f | top & 0x3030_3030;
    let scales = [
        joined(first, tops << 4),
        joined(second, tops << 2),
        joined(first >> 4, tops),
        joined(second >> 4, tops >> 2),
    ];
    let scales = v.subtract(v.scales(&cast(scales)), v.shorts(32));
    for half in 0..2 {
        let low = v.widen(at(block, 32 + 32 * half));
        for quarter in 0..4 {
            let group = 4 * half + quarter;
            let codes = v.xor(field(v, low, 2 * quarter, 2, 0), field(v, high, group, 1, 2));
            sink.group(
                group,
                v.multiply(v.subtract(codes, v.shorts(4)), v.pick(scales, 2 * group, 2 * group + 1)),
            );
        }
    }
    sink.scale(0, half_at(v, block, 108));
}

#[inline(always)]
pub fn q2_k<V: Simd>(Blocks { v, bytes, .. }: Blocks<V>, sink: &mut impl Sink<V>) {
    let block = at::<84>(bytes, 0);
    let scales = v.and(v.scales(at(block, 0)), v.shorts(15));
    for half in 0..2 {
        let codes = v.widen(at(block, 16 + 32 * half));
        for quarter in 0..4 {
            let group = 4 * half + quarter;
            let scales = v.pick(scales, 2 * group, 2 * group + 1);
            sink.group(group, v.multiply(field(v, codes, 2 * quarter, 2, 0), scales));
        }
    }
    sink.scale(0, half_at(v, block, 80));
    let sixteenfold = v.and(v.load_bytes(at(block, 0)), v.repeat(&[0xf0]));
    sink.minimums(v.mul(v.to_floats(sixteenfold), v.mul(half_at(v, block, 82), v.splat(1.0 / 16.0))));
}

#[inline(always)]
pub fn iq4_xs<V: Simd>(Blocks { v, bytes, tables, .. }: Blocks<V>, sink: &mut impl Sink<V>) {
    let block = at::<136>(bytes, 0);
    let low = u32::from_le_bytes(*at(block, 4));
    // A nibble of high bits for each byte of low ones.
    let high = u32::from(block[2]) | u32::from(block[3]) << 16;
    let high = (high | high << 4) & 0x0f0f_0f0f;
    let [even, odd] =
        [low & 0x0f0f_0f0f | high << 4 & 0x3030_3030, low >> 4 & 0x0f0f_0f0f | high << 2 & 0x3030_3030];
    let tables = &tables[..64];
    for group in 0..8 {
        let scale = [even, odd][group % 2] >> (group / 2 * 8) & 63;
        sink.group(group, v.look_up(tables[scale as usize], at(block, 8 + 16 * group)));
    }
    sink.scale(0, half_at(v, block, 0));
}
