//! The block types whose codes pick vectors from a grid.

use bytemuck::cast;

use super::{
    blocks::Blocks,
    rows::{Sink, at, half_at},
};
use crate::{backend::cpu::simd::Simd, quant::BlockType::*};

/// Four runs of seven signs, each with an eighth that makes its number of minuses even.
#[inline(always)]
fn with_parity(sevens: [u32; 4]) -> u32 {
    let bytes =
        (sevens[0] & 127) | (sevens[1] & 127) << 8 | (sevens[2] & 127) << 16 | (sevens[3] & 127) << 24;
    let mut parity = bytes ^ bytes << 4 & 0xf0f0_f0f0;
    parity ^= parity << 2 & 0xc0c0_c0c0;
    bytes | (parity ^ parity << 1) & 0x8080_8080
}

#[inline(always)]
fn word_at(block: &[u8], start: usize) -> u32 {
    u32::from_le_bytes(*at(block, start))
}

#[inline(always)]
fn short_at(block: &[u8], start: usize) -> u32 {
    u16::from_le_bytes(*at(block, start)).into()
}

#[inline(always)]
fn odd(number: u32) -> i16 {
    2 * number as i16 + 1
}

/// IQ2 and IQ3: magnitudes with signs.
#[inline(always)]
pub fn signed<V: Simd>(Blocks { v, kind, bytes, grid, .. }: Blocks<V>, sink: &mut impl Sink<V>) {
    let block = &bytes[..kind.bytes()];
    let is_of_fours = matches!(kind, IQ3_XXS | IQ3_S);
    let grid = &grid[..match kind {
        IQ2_XXS | IQ3_XXS => 256,
        IQ2_S => 1024,
        _ => 512,
    }];
    for group in 0..8 {
        let own = at::<8>(block, 2 + 8 * group);
        let mut eights = [[0u8; 8]; 4];
        let mut fours = [[0u8; 4]; 8];
        for i in 0..if is_of_fours { 8 } else { 4 } {
            let entry = match kind {
                IQ2_XS => short_at(own, 2 * i) as usize & 511,
                IQ2_S => {
                    usize::from(block[2 + 4 * group + i]) | usize::from(block[66 + group] >> (2 * i) & 3) << 8
                }
                IQ3_S => usize::from(own[i]) | usize::from(block[66 + group] >> i & 1) << 8,
                _ => own[i].into(),
            };
            if is_of_fours {
                fours[i] = *at(&grid[entry], 0);
            } else {
                eights[i] = grid[entry];
            }
        }
        let (signs, scales) = match kind {
            IQ2_XXS | IQ3_XXS => {
                let rest = if kind == IQ2_XXS { word_at(own, 4) } else { word_at(block, 66 + 4 * group) };
                (with_parity([rest, rest >> 7, rest >> 14, rest >> 21]), v.shorts(odd(rest >> 28)))
            }
            IQ3_S => {
                let scale = block[106 + group / 2] >> (group % 2 * 4) & 15;
                (word_at(block, 74 + 4 * group), v.shorts(odd(scale.into())))
            }
            _ => {
                let [low, high] = [word_at(own, 0), word_at(own, 4)];
                let signs = match kind {
                    IQ2_S => word_at(block, 34 + 4 * group),
                    _ => with_parity([low >> 9, low >> 25, high >> 9, high >> 25]),
                };
                let scales = u32::from(block[kind.bytes() - 8 + group]);
                (signs, v.halves(odd(scales & 15), odd(scales >> 4)))
            }
        };
        let magnitudes = v.multiply(v.widen(&if is_of_fours { cast(fours) } else { cast(eights) }), scales);
        let is_negative = v.spread_bits(signs);
        sink.group(group, v.subtract(v.xor(magnitudes, is_negative), is_negative));
    }
    let unit = match kind {
        IQ3_S => 1.0,
        IQ3_XXS => 0.25,
        _ => 0.125,
    };
    sink.scale(0, v.mul(half_at(v, block, 0), v.splat(unit)));
}

/// IQ1: in eighths, with each vector moved by one, up or down.
#[inline(always)]
pub fn ternary<V: Simd>(Blocks { v, kind, bytes, grid, .. }: Blocks<V>, sink: &mut impl Sink<V>) {
    const TWOS: u64 = 0x0202_0202_0202_0202;
    let block = &bytes[..kind.bytes()];
    let grid = &grid[..2048];
    let (codes_at, high_at, high_bits) = if kind == IQ1_S { (2, 34, 3) } else { (0, 32, 4) };
    for group in 0..8 {
        let high = short_at(block, high_at + 2 * group);
        let mut eights = [0u64; 4];
        for (i, eight) in eights.iter_mut().enumerate() {
            let own = high >> (high_bits * i);
            let entry = usize::from(block[codes_at + 4 * group + i]) | (own as usize & 7) << 8;
            let is_down = if kind == IQ1_S { high >> 15 } else { own >> 3 & 1 };
            *eight = u64::from_le_bytes(grid[entry]) + u64::from(1 - is_down) * TWOS;
        }
        let scales = if kind == IQ1_S {
            v.shorts(odd(high >> 12 & 7))
        } else {
            let own = short_at(block, 48 + group / 2 * 2) >> (group % 2 * 6);
            v.halves(odd(own & 7), odd(own >> 3 & 7))
        };
        sink.group(group, v.multiply(v.subtract(v.widen(&cast(eights)), v.shorts(9)), scales));
    }
    let scale = if kind == IQ1_S {
        short_at(block, 0)
    } else {
        (0..4).map(|i| short_at(block, 48 + 2 * i) >> 12 << (4 * i)).sum()
    };
    sink.scale(0, v.mul(v.splat_half(scale as u16), v.splat(0.125)));
}
