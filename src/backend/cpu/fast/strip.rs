//! A strip: 256 columns of one row, in the form in which they are multiplied.

use bytemuck::{Pod, Zeroable, cast, cast_mut, cast_ref};

use crate::{
    backend::cpu::simd::{LANES, Simd},
    quant::ggml::GROUP,
};

pub const STRIP: usize = 256;
pub const GROUPS: usize = STRIP / GROUP;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Number {
    Float,
    Short,
    Byte,
}

impl Number {
    /// In a word.
    pub const fn count(self) -> usize {
        match self {
            Self::Float => 1,
            Self::Short => 2,
            Self::Byte => 4,
        }
    }
}

/// How a format's strips stand for its weights: each is `number * scale - minimum`.
#[derive(Clone, Copy)]
pub struct Form {
    pub number: Number,
    /// So many groups share a scale.
    pub span: usize,
    /// In a strip, evenly spread.
    pub minimums: usize,
    /// No number is further from zero.
    pub largest: u32,
    /// A group holds its odd columns, and then its even ones.
    pub is_interleaved: bool,
}

impl Form {
    pub const FLOATS: Self = Self { number: Number::Float, ..Self::shorts(GROUPS, 0, 1) };
    pub const BYTES: Self = Self { number: Number::Byte, ..Self::shorts(GROUPS, 1, 255) };

    pub const fn shorts(span: usize, minimums: usize, largest: u32) -> Self {
        Self { number: Number::Short, span, minimums, largest, is_interleaved: false }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Strip {
    /// Shorts and bytes take only the first of them.
    pub words: [u32; STRIP],
    pub scales: [f32; LANES],
    /// For an input, the sums that the weights' minimums multiply.
    pub minimums: [f32; LANES],
}

impl Strip {
    #[inline(always)]
    pub fn floats<V: Simd>(&mut self) -> &mut [V::Floats; LANES] {
        cast_mut(&mut self.words)
    }

    #[inline(always)]
    pub fn ints<V: Simd>(&mut self) -> &mut [V::Ints; LANES] {
        cast_mut(&mut self.words)
    }

    /// From shorts in this form. The columns keep their order.
    #[inline(always)]
    pub fn expand_to_floats<V: Simd>(&mut self, v: V, form: Form, groups: usize) {
        let span_shift = form.span.ilog2() + 1;
        // From the end, since floats take more room.
        for vector in (0..2 * groups).rev() {
            let shorts: &[[u8; 32]; 32] = cast_ref(&self.words);
            let numbers = v.to_floats(v.load_shorts(&shorts[vector]));
            let minimum = if form.minimums > 0 { self.minimums[vector * form.minimums / LANES] } else { 0.0 };
            self.floats::<V>()[vector] =
                v.fma(numbers, v.splat(self.scales[vector >> span_shift]), v.splat(-minimum));
        }
        self.floats::<V>()[2 * groups..].fill(v.zero());
    }

    /// Rounds an input's floats to the numbers that weights of this form take.
    ///
    /// Their magnitudes are bounded in sum too, so that no word overflows however the weights fall.
    #[inline(always)]
    pub fn round_input<V: Simd>(&mut self, v: V, form: Form) {
        let mut largest = v.zero();
        let mut total = v.zero();
        for &values in self.floats::<V>().iter() {
            largest = v.max(largest, v.abs(values));
            total = v.add(total, v.abs(values));
        }
        let most = if form.number == Number::Byte { 127.0 } else { 32_766.0 };
        let most_in_sum = (i32::MAX as u32 / form.largest - STRIP as u32) as f32;
        let total = v.sum(total);
        // The last term hands on a NaN or an infinity.
        let scale = (v.largest(largest) / most).max(total / most_in_sum).max(f32::MIN_POSITIVE) + 0.0 * total;
        let numbers = self.pack(v, form.number, scale, 0);
        self.scales = [scale; LANES];
        if let Some(run) = LANES.checked_div(form.minimums) {
            let mut rounded = [v.zero(); LANES];
            for (rounded, &numbers) in rounded.iter_mut().zip(&numbers) {
                *rounded = v.to_floats(numbers);
            }
            let mut sums = v.zero();
            for column in v.transpose(&rounded) {
                sums = v.add(sums, column);
            }
            let sums: [f32; LANES] = cast(sums);
            self.minimums = [0.0; LANES];
            for (target, sums) in self.minimums.iter_mut().zip(sums.chunks(run)) {
                *target = -scale * sums.iter().sum::<f32>();
            }
        }
    }

    /// Rounds weights' floats to [`Form::BYTES`].
    #[inline(always)]
    pub fn round_weights<V: Simd>(&mut self, v: V) {
        let offset = V::BYTE_OFFSET.unwrap_or(0);
        let mut largest = [v.zero(); 2];
        let mut total = v.zero();
        for &[first, second] in self.floats::<V>().as_chunks().0 {
            largest = [v.max(largest[0], v.abs(first)), v.max(largest[1], v.abs(second))];
            total = v.add(total, v.add(first, second));
        }
        // The product hands on a NaN or an infinity.
        let largest = v.fma(total, v.zero(), v.max(largest[0], largest[1]));
        let scale = (v.largest(largest) / 127.0).max(f32::MIN_POSITIVE) + 0.0 * v.sum(largest);
        self.pack(v, Number::Byte, scale, offset);
        self.scales[0] = scale;
        self.minimums[0] = scale * f32::from(offset);
    }

    /// Also gives the numbers as words. `offset` is 0 or 128.
    #[inline(always)]
    fn pack<V: Simd>(&mut self, v: V, number: Number, scale: f32, offset: u8) -> [V::Ints; LANES] {
        let inverse = v.splat(1.0 / scale);
        let mut words = [v.shorts(0); LANES];
        for (words, &values) in words.iter_mut().zip(self.floats::<V>().iter()) {
            *words = v.round(v.mul(values, inverse));
        }
        for (index, &[a, b, c, d]) in words.as_chunks().0.iter().enumerate() {
            let shorts = [v.narrow_words(a, b), v.narrow_words(c, d)];
            if number == Number::Byte {
                let offsets = v.repeat(&[u32::from_ne_bytes([offset; 4])]);
                self.ints::<V>()[index] = v.xor(v.narrow_shorts(shorts[0], shorts[1]), offsets);
            } else {
                self.ints::<V>()[2 * index..][..2].copy_from_slice(&shorts);
            }
        }
        words
    }
}
