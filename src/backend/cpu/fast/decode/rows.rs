//! What the products ask of a decoder, and how one that gives shorts answers.

use bytemuck::{cast, cast_ref};

use crate::{
    backend::cpu::{
        fast::strip::{Form, GROUPS, STRIP, Strip},
        simd::{LANES, PREFETCH_BYTES, Simd, prefetch},
    },
    quant::{Tile, ggml::GROUP},
};

/// A tile's rows.
pub trait Rows: Sync {
    fn form(&self) -> Form;
    /// Multiplies consecutive rows by an input that is rounded for this form.
    fn multiply(&self, first_row: usize, input: &[Strip], sums: &mut [f32]);
    /// The same strip of consecutive rows.
    fn unpack(&self, first_row: usize, strip: usize, targets: &mut [Strip]);
}

/// Takes a strip as it is decoded.
pub trait Sink<V: Simd> {
    fn group(&mut self, index: usize, shorts: V::Ints);
    /// Follows the groups of its span. All its lanes are alike.
    fn scale(&mut self, span: usize, scale: V::Floats);
    /// Lanes beyond the form's count must be finite.
    fn minimums(&mut self, minimums: V::Floats);
}

pub trait Decoder<V: Simd>: Sync {
    const FORM: Form;
    /// Of a whole strip's codes.
    const STRIP_BYTES: usize;

    /// `codes` start with the strip, which has so many groups.
    fn strip(&self, v: V, codes: &[u8], place: Place, sink: &mut impl Sink<V>);
}

#[derive(Clone, Copy)]
pub struct Place {
    pub row: usize,
    pub strip: usize,
    pub groups: usize,
}

pub struct ShortRows<'a, V, D> {
    pub v: V,
    pub tile: Tile<'a>,
    pub decoder: D,
}

impl<V: Simd, D: Decoder<V>> ShortRows<'_, V, D> {
    #[inline(always)]
    fn groups(&self) -> usize {
        self.tile.header.cols as usize / GROUP
    }

    #[inline(always)]
    fn codes(&self, row: usize, strip: usize) -> &[u8] {
        &self.tile.bytes[row * self.groups() * D::STRIP_BYTES / GROUPS + strip * D::STRIP_BYTES..]
    }

    #[inline(always)]
    fn multiply_strip(&self, place: Place, input: &Strip, total: V::Floats) -> V::Floats {
        let v = self.v;
        let codes = self.codes(place.row, place.strip);
        for line in 0..D::STRIP_BYTES.div_ceil(64) {
            prefetch(codes, PREFETCH_BYTES + 64 * line);
        }
        let mut sink = Product { v, input, words: v.shorts(0), scaled: v.zero(), total };
        self.decoder.strip(v, codes, place, &mut sink);
        v.fma(sink.scaled, v.splat(input.scales[0]), sink.total)
    }
}

impl<V: Simd, D: Decoder<V>> Rows for ShortRows<'_, V, D> {
    fn form(&self) -> Form {
        D::FORM
    }

    fn multiply(&self, first_row: usize, input: &[Strip], sums: &mut [f32]) {
        let v = self.v;
        v.enable(
            #[inline(always)]
            || {
                for (row, sum) in (first_row..).zip(sums) {
                    let mut total = v.zero();
                    for (strip, input) in input.iter().enumerate() {
                        let groups = GROUPS.min(self.groups() - strip * GROUPS);
                        total = self.multiply_strip(Place { row, strip, groups }, input, total);
                    }
                    *sum = v.sum(total);
                }
            },
        )
    }

    fn unpack(&self, first_row: usize, strip: usize, targets: &mut [Strip]) {
        let v = self.v;
        v.enable(
            #[inline(always)]
            || {
                let groups = GROUPS.min(self.groups() - strip * GROUPS);
                for (row, target) in (first_row..).zip(targets) {
                    self.decoder.strip(v, self.codes(row, strip), Place { row, strip, groups }, target);
                }
            },
        )
    }
}

struct Product<'a, V: Simd> {
    v: V,
    input: &'a Strip,
    /// The span's sums.
    words: V::Ints,
    /// The strip's, before the input's scale.
    scaled: V::Floats,
    /// The row's.
    total: V::Floats,
}

impl<V: Simd> Sink<V> for Product<'_, V> {
    #[inline(always)]
    fn group(&mut self, index: usize, shorts: V::Ints) {
        let input: &[V::Ints; STRIP / LANES] = cast_ref(&self.input.words);
        self.words = self.v.dot_shorts(self.words, shorts, input[index]);
    }

    #[inline(always)]
    fn scale(&mut self, _: usize, scale: V::Floats) {
        self.scaled = self.v.fma(self.v.to_floats(self.words), scale, self.scaled);
        self.words = self.v.shorts(0);
    }

    #[inline(always)]
    fn minimums(&mut self, minimums: V::Floats) {
        self.total = self.v.fma(minimums, cast(self.input.minimums), self.total);
    }
}

impl<V: Simd> Sink<V> for Strip {
    #[inline(always)]
    fn group(&mut self, index: usize, shorts: V::Ints) {
        self.ints::<V>()[index] = shorts;
    }

    #[inline(always)]
    fn scale(&mut self, span: usize, scale: V::Floats) {
        self.scales[span] = cast::<_, [f32; LANES]>(scale)[0];
    }

    #[inline(always)]
    fn minimums(&mut self, minimums: V::Floats) {
        self.minimums = cast(minimums);
    }
}

/// So many bytes from this one.
#[inline(always)]
pub fn at<const N: usize>(bytes: &[u8], start: usize) -> &[u8; N] {
    bytes[start..].first_chunk().expect("a tile holds whole rows")
}

#[inline(always)]
pub fn half_at<V: Simd>(v: V, bytes: &[u8], start: usize) -> V::Floats {
    v.splat_half(u16::from_le_bytes(*at(bytes, start)))
}
