//! The formats that are multiplied as floats. Columns that make no whole group take the plain decoder.

use bytemuck::{cast, cast_mut, cast_ref};
use std::ops::Range;

use super::rows::{Rows, STREAMS, StripProduct, Sums, at};
use crate::{
    backend::cpu::{
        fast::strip::{Form, GROUPS, STRIP, Strip},
        simd::{LANES, READING, Simd, prefetch},
    },
    quant::{
        BlockType, Tile,
        ggml::{FP4_VALUES, GROUP, fp4_block_scale},
    },
};

pub trait FloatDecoder: Sync {
    /// For a group; 0 leaves all to the plain decoder.
    const GROUP_BYTES: usize;

    /// `codes` start with the strip.
    fn group<V: Simd>(
        v: V,
        tile: &Tile,
        codes: &[u8],
        row: usize,
        strip: usize,
        group: usize,
    ) -> [V::Floats; 2];
}

macro_rules! plain_floats {
    ($($name:ident: $bytes:literal, |$v:ident, $codes:ident| $decode:expr;)*) => {$(
        pub struct $name;

        impl FloatDecoder for $name {
            const GROUP_BYTES: usize = $bytes * GROUP;

            #[inline(always)]
            fn group<V: Simd>($v: V, _: &Tile, codes: &[u8], _: usize, _: usize, group: usize) -> [V::Floats; 2] {
                let mut halves = [$v.zero(); 2];
                for (half, target) in halves.iter_mut().enumerate() {
                    let $codes = at::<{ $bytes * LANES }>(codes, (2 * group + half) * $bytes * LANES);
                    *target = $decode;
                }
                halves
            }
        }
    )*};
}

plain_floats! {
    F32: 4, |v, codes| cast(*codes);
    F16: 2, |v, codes| v.load_halves(codes);
    Bf16: 2, |v, codes| cast(v.to_high_shorts(v.load_shorts(codes)));
    Plain: 0, |v, _codes| v.zero();
}

pub struct Fp8;

impl FloatDecoder for Fp8 {
    const GROUP_BYTES: usize = GROUP;

    #[inline(always)]
    fn group<V: Simd>(
        v: V,
        tile: &Tile,
        codes: &[u8],
        row: usize,
        strip: usize,
        group: usize,
    ) -> [V::Floats; 2] {
        // With a zero after the sign, the bits are those of a half-precision float 256 times smaller.
        let bits = v.and(v.shift_left(v.widen_signed(at(codes, group * GROUP)), 7), v.shorts(!0x4000));
        let [first, second]: [[u8; 32]; 2] = cast(bits);
        let col = strip * STRIP + group * GROUP;
        let scale = tile.fp8_scale(row, col);
        let next_scale = if tile.header.block_shift > 4 { scale } else { tile.fp8_scale(row, col + LANES) };
        [
            v.mul(v.load_halves(&first), v.splat(256.0 * scale)),
            v.mul(v.load_halves(&second), v.splat(256.0 * next_scale)),
        ]
    }
}

/// Its scales are too far apart to go into shorts.
pub struct Nvfp4;

impl FloatDecoder for Nvfp4 {
    const GROUP_BYTES: usize = 18;

    #[inline(always)]
    fn group<V: Simd>(v: V, _: &Tile, codes: &[u8], _: usize, _: usize, group: usize) -> [V::Floats; 2] {
        let block = at::<36>(codes, group / 2 * 36);
        let values = v.look_up(v.table(FP4_VALUES.map(i16::from)), at(block, 4 + group % 2 * 16));
        let [a, b, c, d]: [[u8; 16]; 4] = cast(values);
        let mut halves = [v.zero(); 2];
        for (half, shorts) in [[a, c], [b, d]].into_iter().enumerate() {
            let scale = fp4_block_scale(BlockType::NVFP4, block[group % 2 * 2 + half]);
            halves[half] = v.mul(v.to_floats(v.load_shorts(&cast(shorts))), v.splat(scale));
        }
        halves
    }
}

pub struct FloatRows<'a, V, D> {
    pub v: V,
    pub tile: Tile<'a>,
    pub decoder: std::marker::PhantomData<D>,
}

impl<V: Simd, D: FloatDecoder> FloatRows<'_, V, D> {
    /// The strip's codes, and the number of its whole groups.
    #[inline(always)]
    fn codes(&self, row: usize, strip: usize) -> (&[u8], usize) {
        let cols = self.tile.header.cols as usize;
        let groups = if D::GROUP_BYTES == 0 { 0 } else { GROUPS.min(cols / GROUP - strip * GROUPS) };
        (&self.tile.bytes[(row * cols + strip * STRIP) * D::GROUP_BYTES / GROUP..], groups)
    }

    #[inline(always)]
    fn unpack_strip(&self, row: usize, strip: usize, target: &mut Strip) {
        let (codes, groups) = self.codes(row, strip);
        for group in 0..groups {
            target.floats::<V>()[2 * group..][..2]
                .copy_from_slice(&D::group(self.v, &self.tile, codes, row, strip, group));
        }
        if groups < GROUPS {
            let first = strip * STRIP + groups * GROUP;
            let rest = &mut cast_mut::<_, [f32; STRIP]>(&mut target.words)[groups * GROUP..];
            let (stored, padding) = rest.split_at_mut(rest.len().min(self.tile.header.cols as usize - first));
            self.tile.decode_from(row, first, stored);
            padding.fill(0.0);
        }
    }
}

impl<V: Simd, D: FloatDecoder> StripProduct<V, 1> for FloatRows<'_, V, D> {
    const STRIP_BYTES: usize = GROUPS * D::GROUP_BYTES;

    #[inline(always)]
    fn add_strips(&self, row: usize, first: usize, inputs: &[[Strip; 1]], [total]: &mut [V::Floats; 1]) {
        for (strip, [input]) in (first..).zip(inputs) {
            *total = self.add_strip(row, strip, input, *total);
        }
    }
}

impl<V: Simd, D: FloatDecoder> FloatRows<'_, V, D> {
    #[inline(always)]
    fn add_strip(&self, row: usize, strip: usize, input: &Strip, total: V::Floats) -> V::Floats {
        let v = self.v;
        let input: &[[V::Floats; 2]; GROUPS] = cast_ref(&input.words);
        let (codes, groups) = self.codes(row, strip);
        let mut totals = [total, v.zero()];
        let ahead = READING.prefetch_bytes;
        for (group, input) in input.iter().enumerate().take(groups) {
            for line in 0..D::GROUP_BYTES.div_ceil(64) {
                prefetch::<true>(codes, ahead + group * D::GROUP_BYTES + 64 * line);
            }
            let [first, second] = D::group(v, &self.tile, codes, row, strip, group);
            totals = [v.fma(first, input[0], totals[0]), v.fma(second, input[1], totals[1])];
        }
        let first = strip * STRIP + groups * GROUP;
        let ragged = (self.tile.header.cols as usize).min((strip + 1) * STRIP) - first;
        if ragged > 0 {
            let mut weights = [0.0; STRIP];
            self.tile.decode_from(row, first, &mut weights[..ragged]);
            for (&weights, &input) in
                weights.as_chunks::<LANES>().0.iter().zip(input[groups..].as_flattened())
            {
                totals[0] = v.fma(cast(weights), input, totals[0]);
            }
        }
        v.add(totals[0], totals[1])
    }
}

impl<V: Simd, D: FloatDecoder> Rows for FloatRows<'_, V, D> {
    fn form(&self) -> Form {
        Form::FLOATS
    }

    fn multiply(&self, rows: &[Range<usize>; STREAMS], inputs: &[Strip], sums: &mut [Sums]) {
        self.multiply_streams(self.v, rows, inputs, sums)
    }

    fn unpack(&self, first_row: usize, strip: usize, targets: &mut [Strip]) {
        self.v.enable(
            #[inline(always)]
            || {
                for (row, target) in (first_row..).zip(targets) {
                    self.unpack_strip(row, strip, target);
                }
            },
        )
    }
}
