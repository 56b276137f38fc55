//! What the products ask of a decoder, and how one that gives shorts answers.

use bytemuck::{cast, cast_ref};
use std::ops::Range;

use crate::{
    backend::cpu::{
        fast::strip::{Form, GROUPS, STRIP, Strip},
        simd::{LANES, READING, Simd, prefetch},
    },
    quant::{Tile, ggml::GROUP},
};

/// The most places from which a core reads in turn.
pub const STREAMS: usize = 4;

/// So many tokens can take a quantized weight straight from its decoder.
pub const FEW_TOKENS: usize = 4;

/// For each stream, its rows' sums with one token.
pub type Sums = [[f32; LANES]; STREAMS];

/// What it reads from each in its turn, at most.
const TURN_BYTES: usize = 640;

/// A tile's rows.
pub trait Rows: Sync {
    fn form(&self) -> Form;
    /// Multiplies runs of up to sixteen rows, the first the longest, by inputs that are rounded for this form.
    /// They are `[strip, token]`, for one token or, with shorts on a wide level, [`FEW_TOKENS`].
    fn multiply(&self, rows: &[Range<usize>; STREAMS], inputs: &[Strip], sums: &mut [Sums]);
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
    /// Every strip is then whole.
    const IS_ONE_BLOCK: bool = false;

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
}

impl<V: Simd, D: Decoder<V>, const TOKENS: usize> StripProduct<V, TOKENS> for ShortRows<'_, V, D> {
    const STRIP_BYTES: usize = D::STRIP_BYTES;

    #[inline(always)]
    fn add_strips(
        &self,
        row: usize,
        first: usize,
        inputs: &[[Strip; TOKENS]],
        totals: &mut [V::Floats; TOKENS],
    ) {
        let v = self.v;
        let all_groups = self.groups();
        let mut codes = self.codes(row, first);
        let mut running = *totals;
        let ahead = READING.prefetch_bytes;
        for (strip, inputs) in (first..).zip(inputs) {
            for line in 0..D::STRIP_BYTES.div_ceil(64) {
                prefetch::<true>(codes, ahead + 64 * line);
            }
            let groups = all_groups - strip * GROUPS;
            let mut sink = Product {
                v,
                inputs,
                words: [v.shorts(0); TOKENS],
                scaled: [v.zero(); TOKENS],
                totals: running,
            };
            // A whole strip's loops unroll.
            if groups >= GROUPS || D::IS_ONE_BLOCK {
                let own;
                (own, codes) = codes.split_at(D::STRIP_BYTES);
                self.decoder.strip(v, own, Place { row, strip, groups: GROUPS }, &mut sink);
            } else {
                self.decoder.strip(v, codes, Place { row, strip, groups }, &mut sink);
            }
            for (token, total) in running.iter_mut().enumerate() {
                *total = v.fma(sink.scaled[token], v.splat(inputs[token].scales[0]), sink.totals[token]);
            }
        }
        *totals = running;
    }
}

pub trait StripProduct<V: Simd, const TOKENS: usize> {
    const STRIP_BYTES: usize;

    /// Adds a row's strips from the `first`, times these inputs, to totals that are still in lanes.
    fn add_strips(
        &self,
        row: usize,
        first: usize,
        inputs: &[[Strip; TOKENS]],
        totals: &mut [V::Floats; TOKENS],
    );

    #[inline(always)]
    fn multiply_streams(&self, v: V, rows: &[Range<usize>; STREAMS], inputs: &[Strip], sums: &mut [Sums]) {
        v.enable(
            #[inline(always)]
            || {
                let turn_strips = (TURN_BYTES / Self::STRIP_BYTES.max(1)).max(1);
                for offset in 0..rows[0].len().min(LANES) {
                    let streams = rows.iter().take_while(|rows| offset < rows.len()).count();
                    let mut totals = [[v.zero(); TOKENS]; STREAMS];
                    for (turn, inputs) in inputs.as_chunks().0.chunks(turn_strips).enumerate() {
                        for (totals, rows) in totals.iter_mut().zip(&rows[..streams]) {
                            self.add_strips(rows.start + offset, turn * turn_strips, inputs, totals);
                        }
                    }
                    for (token, sums) in sums[..TOKENS].iter_mut().enumerate() {
                        for (sums, totals) in sums.iter_mut().zip(&totals) {
                            sums[offset] = v.sum(totals[token]);
                        }
                    }
                }
            },
        )
    }
}

impl<V: Simd, D: Decoder<V>> Rows for ShortRows<'_, V, D> {
    fn form(&self) -> Form {
        D::FORM
    }

    fn multiply(&self, rows: &[Range<usize>; STREAMS], inputs: &[Strip], sums: &mut [Sums]) {
        if V::IS_WIDE && sums.len() == FEW_TOKENS {
            StripProduct::<V, FEW_TOKENS>::multiply_streams(self, self.v, rows, inputs, sums)
        } else {
            StripProduct::<V, 1>::multiply_streams(self, self.v, rows, inputs, sums)
        }
    }

    fn unpack(&self, first_row: usize, strip: usize, targets: &mut [Strip]) {
        let v = self.v;
        v.enable(
            #[inline(always)]
            || {
                let groups = GROUPS.min(self.groups() - strip * GROUPS);
                for (row, target) in (first_row..).zip(targets) {
                    let codes = self.codes(row, strip);
                    if groups == GROUPS || D::IS_ONE_BLOCK {
                        self.decoder.strip(v, codes, Place { row, strip, groups: GROUPS }, target);
                    } else {
                        self.decoder.strip(v, codes, Place { row, strip, groups }, target);
                    }
                }
            },
        )
    }
}

struct Product<'a, V: Simd, const TOKENS: usize> {
    v: V,
    inputs: &'a [Strip; TOKENS],
    /// The span's sums.
    words: [V::Ints; TOKENS],
    /// The strip's, before the input's scale.
    scaled: [V::Floats; TOKENS],
    /// The row's.
    totals: [V::Floats; TOKENS],
}

impl<V: Simd, const TOKENS: usize> Sink<V> for Product<'_, V, TOKENS> {
    #[inline(always)]
    fn group(&mut self, index: usize, shorts: V::Ints) {
        for token in 0..TOKENS {
            let input: &[V::Ints; STRIP / LANES] = cast_ref(&self.inputs[token].words);
            self.words[token] = self.v.dot_shorts(self.words[token], shorts, input[index]);
        }
    }

    #[inline(always)]
    fn scale(&mut self, _: usize, scale: V::Floats) {
        for token in 0..TOKENS {
            self.scaled[token] = self.v.fma(self.v.to_floats(self.words[token]), scale, self.scaled[token]);
            self.words[token] = self.v.shorts(0);
        }
    }

    #[inline(always)]
    fn minimums(&mut self, minimums: V::Floats) {
        for token in 0..TOKENS {
            self.totals[token] = self.v.fma(minimums, cast(self.inputs[token].minimums), self.totals[token]);
        }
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
