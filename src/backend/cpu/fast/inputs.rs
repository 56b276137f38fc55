//! Rounds the tokens of a product, and deals them out to the lanes of vectors.

use bytemuck::{Zeroable, cast, cast_mut};

use super::strip::{Form, Number, STRIP, Strip};
use crate::{
    backend::cpu::{
        parts::Parts,
        pool::Pool,
        simd::{LANES, Simd, Vector},
    },
    quant::ggml::GROUP,
};

/// One strip of a token's values, for weights of this form.
pub fn prepare<V: Simd>(v: V, values: &[f32], strip: usize, form: Form, target: &mut Strip) {
    v.enable(
        #[inline(always)]
        || round_strip(v, values, strip, form, target),
    )
}

#[inline(always)]
fn round_strip<V: Simd>(v: V, values: &[f32], strip: usize, form: Form, target: &mut Strip) {
    let values = &values[strip * STRIP..];
    let floats: &mut [f32; STRIP] = cast_mut(&mut target.words);
    match values.first_chunk() {
        Some(whole) => *floats = *whole,
        None => {
            floats.fill(0.0);
            floats[..values.len()].copy_from_slice(values);
        }
    }
    if form.is_interleaved {
        for group in floats.as_chunks_mut::<GROUP>().0 {
            let pairs: [[f32; 2]; LANES] = cast(*group);
            for (index, [even, odd]) in pairs.into_iter().enumerate() {
                group[index] = odd;
                group[LANES + index] = even;
            }
        }
    }
    if form.number != Number::Float {
        target.round_input(v, form);
    }
}

/// Several tokens share each vector, a few consecutive words of each. So a weight is multiplied by them all at
/// once, and nothing is summed across lanes until the end.
#[derive(Clone, Copy)]
pub struct Layout {
    pub form: Form,
    pub tokens: usize,
    /// For each token: 1, 2, 4 or 8.
    pub lanes: usize,
}

impl Layout {
    pub fn new(form: Form, tokens: usize) -> Self {
        Self { form, tokens, lanes: (LANES / tokens.next_power_of_two()).clamp(1, 8) }
    }

    /// A set is the tokens that share vectors.
    pub fn sets(self) -> usize {
        self.tokens.div_ceil(LANES / self.lanes)
    }

    /// The vectors of a set's strip start with so many of numbers. Their scales follow, and then their sums.
    pub fn number_vectors(self) -> usize {
        STRIP / self.form.number.count() / self.lanes
    }

    pub fn sum_vectors(self) -> usize {
        self.form.minimums.div_ceil(self.lanes)
    }

    pub fn vectors(self) -> usize {
        self.number_vectors() + 1 + self.sum_vectors()
    }

    /// Fills `[strip, set, vector]`.
    pub fn fill<V: Simd>(self, v: V, pool: &Pool, input: &[f32], cols: usize, target: &mut [Vector]) {
        // Few tokens are too little work to share out strip by strip.
        let each = 2 * LANES / self.tokens.min(LANES);
        let parts = Parts::chunks(target, each * self.vectors());
        pool.run(parts.count(), &|task| {
            for (index, target) in (task * each..).zip(parts.chunk(task).chunks_mut(self.vectors())) {
                let first = index % self.sets() * LANES / self.lanes;
                let tokens = &input[first * cols..self.tokens.min(first + LANES / self.lanes) * cols];
                let strip = index / self.sets();
                match self.lanes {
                    1 => self.fill_set::<V, 1>(v, tokens, cols, strip, target),
                    2 => self.fill_set::<V, 2>(v, tokens, cols, strip, target),
                    4 => self.fill_set::<V, 4>(v, tokens, cols, strip, target),
                    _ => self.fill_set::<V, 8>(v, tokens, cols, strip, target),
                }
            }
        });
    }

    fn fill_set<V: Simd, const N: usize>(
        self,
        v: V,
        tokens: &[f32],
        cols: usize,
        strip: usize,
        target: &mut [Vector],
    ) {
        if tokens.len() < cols * LANES / N {
            target.fill(Vector::zeroed());
        }
        let mut own = Strip::zeroed();
        for (token, values) in tokens.chunks(cols).enumerate() {
            prepare(v, values, strip, self.form, &mut own);
            let sums: [u32; LANES] = cast(own.minimums);
            let (numbers, rest) = target.split_at_mut(self.number_vectors());
            for (vector, words) in numbers.iter_mut().zip(own.words.as_chunks::<N>().0) {
                vector.0.as_chunks_mut().0[token] = *words;
            }
            rest[0].0.as_chunks_mut().0[token] = [own.scales[0].to_bits(); N];
            for (vector, words) in rest[1..].iter_mut().zip(sums.as_chunks::<N>().0) {
                vector.0.as_chunks_mut().0[token] = *words;
            }
        }
    }
}
