//! Multiplies a panel, one strip of a few rows, by sets of tokens. The sums stay in registers.

use bytemuck::{cast, cast_ref};

use super::{
    inputs::Layout,
    strip::{Number, Strip},
};
use crate::{
    backend::cpu::simd::{LANES, Simd, Vector, prefetch},
    quant::ggml::GROUP,
};

pub const MAX_PANEL_ROWS: usize = 12;

pub const fn panel_rows<V: Simd>() -> usize {
    if V::IS_WIDE { MAX_PANEL_ROWS } else { MAX_PANEL_ROWS / 2 }
}

pub struct Panel<'a> {
    pub layout: Layout,
    pub weights: &'a [Strip; MAX_PANEL_ROWS],
    /// In this strip.
    pub groups: usize,
    /// The strip of every set.
    pub inputs: &'a [Vector],
    /// From one set's sums to the next's. Each starts with a vector for each of the panel's rows.
    pub sums_stride: usize,
    /// Weights that will soon be wanted. They are fetched a little at a time, between the multiplications.
    pub upcoming: &'a [u8],
}

impl Panel<'_> {
    pub fn multiply<V: Simd>(&self, v: V, sums: &mut [Vector]) {
        const FLOAT: usize = Number::Float.count();
        const SHORT: usize = Number::Short.count();
        const BYTE: usize = Number::Byte.count();
        let Layout { form, lanes, .. } = self.layout;
        let mut set = 0;
        while set < self.layout.sets() {
            let is_pair = V::IS_WIDE && set + 1 < self.layout.sets();
            let sums = &mut sums[set * self.sums_stride..];
            match (form.number, lanes) {
                (Number::Float, 1) if V::IS_WIDE && is_pair => self.sets::<V, FLOAT, 1, 2>(v, set, sums),
                (Number::Short, 1) if V::IS_WIDE && is_pair => self.sets::<V, SHORT, 1, 2>(v, set, sums),
                (Number::Byte, _) if V::IS_WIDE && is_pair => self.sets::<V, BYTE, 1, 2>(v, set, sums),
                (Number::Byte, _) => self.sets::<V, BYTE, 1, 1>(v, set, sums),
                (Number::Float, 1) => self.sets::<V, FLOAT, 1, 1>(v, set, sums),
                (Number::Float, 2) => self.sets::<V, FLOAT, 2, 1>(v, set, sums),
                (Number::Float, 4) => self.sets::<V, FLOAT, 4, 1>(v, set, sums),
                (Number::Float, _) => self.sets::<V, FLOAT, 8, 1>(v, set, sums),
                (Number::Short, 1) => self.sets::<V, SHORT, 1, 1>(v, set, sums),
                (Number::Short, 2) => self.sets::<V, SHORT, 2, 1>(v, set, sums),
                (Number::Short, 4) => self.sets::<V, SHORT, 4, 1>(v, set, sums),
                (Number::Short, _) => self.sets::<V, SHORT, 8, 1>(v, set, sums),
            }
            set += 1 + usize::from(is_pair);
        }
    }

    /// `COUNT` numbers make a word, and a token has `N` lanes.
    #[inline(never)]
    #[allow(clippy::needless_range_loop, reason = "these loops unroll into registers")]
    fn sets<V: Simd, const COUNT: usize, const N: usize, const SETS: usize>(
        &self,
        v: V,
        first: usize,
        sums: &mut [Vector],
    ) {
        let layout = self.layout;
        let inputs: [&[Vector]; SETS] =
            std::array::from_fn(|set| &self.inputs[(first + set) * layout.vectors()..][..layout.vectors()]);
        let mut sums = sums.chunks_mut(self.sums_stride);
        let mut sums: [_; SETS] =
            std::array::from_fn(|_| &mut sums.next().expect("each set has sums")[..panel_rows::<V>()]);
        let upcoming = if first == 0 { self.upcoming } else { &[] };
        let group_bytes = upcoming.len().div_ceil(self.groups);
        let group_steps = GROUP / COUNT / N;
        v.enable(
            #[inline(always)]
            || {
                let mut fetched = 0;
                for (span, first_group) in (0..self.groups).step_by(layout.form.span).enumerate() {
                    let mut totals = [[v.shorts(0); SETS]; MAX_PANEL_ROWS];
                    for group in first_group..self.groups.min(first_group + layout.form.span).min(8) {
                        while fetched < (group + 1) * group_bytes {
                            prefetch(upcoming, fetched);
                            fetched += 64;
                        }
                        for step in group * group_steps..(group + 1) * group_steps {
                            let mut tokens = [v.shorts(0); SETS];
                            for set in 0..SETS {
                                tokens[set] = cast(inputs[set][step]);
                            }
                            for row in 0..panel_rows::<V>() {
                                let weights = v.repeat(&self.weights[row].words.as_chunks::<N>().0[step]);
                                for set in 0..SETS {
                                    let total = totals[row][set];
                                    totals[row][set] = match COUNT {
                                        1 => cast(v.fma(cast(weights), cast(tokens[set]), cast(total))),
                                        2 => v.dot_shorts(total, tokens[set], weights),
                                        _ => v.dot_bytes(total, weights, tokens[set]),
                                    };
                                }
                            }
                        }
                    }
                    for set in 0..SETS {
                        let input_scales = cast(inputs[set][layout.number_vectors()]);
                        for row in 0..panel_rows::<V>() {
                            let sum = cast(sums[set][row]);
                            sums[set][row] = cast(if COUNT == 1 {
                                v.add(sum, cast(totals[row][set]))
                            } else {
                                let scales =
                                    v.mul(input_scales, v.splat(self.weights[row].scales[span % LANES]));
                                v.fma(v.to_floats(totals[row][set]), scales, sum)
                            });
                        }
                    }
                }
                for set in 0..if layout.form.minimums > 0 { SETS } else { 0 } {
                    let mut totals = [v.zero(); MAX_PANEL_ROWS];
                    for row in 0..panel_rows::<V>() {
                        totals[row] = cast(sums[set][row]);
                    }
                    for (step, &input_sums) in
                        inputs[set][layout.number_vectors() + 1..].iter().enumerate().take(LANES / N)
                    {
                        for row in 0..panel_rows::<V>() {
                            let minimums: &[u32; LANES] = cast_ref(&self.weights[row].minimums);
                            let minimums = cast(v.repeat(&minimums.as_chunks::<N>().0[step]));
                            totals[row] = v.fma(minimums, cast(input_sums), totals[row]);
                        }
                    }
                    for row in 0..panel_rows::<V>() {
                        sums[set][row] = cast(totals[row]);
                    }
                }
            },
        )
    }
}
