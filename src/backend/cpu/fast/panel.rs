//! Multiplies a panel, one strip of a few rows, by sets of tokens. The sums stay in registers.

use bytemuck::{cast, cast_ref};

use super::{
    inputs::Layout,
    strip::{Form, GROUPS, Number, Strip},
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
    pub upcoming: Upcoming<'a>,
}

/// A panel that will soon be wanted. It is fetched a little at a time, between the multiplications.
#[derive(Clone, Copy, Default)]
pub struct Upcoming<'a> {
    /// From the strip's start in its first row.
    pub bytes: &'a [u8],
    pub row_bytes: usize,
    pub strip_lines: usize,
}

impl Upcoming<'_> {
    /// Each group has its turn of the lines, for a few of the rows.
    #[inline(always)]
    fn fetch_share<V: Simd>(self, group: usize) {
        let rows = panel_rows::<V>() / 2;
        let mut line = group / 2;
        while line < self.strip_lines {
            for row in 0..rows {
                prefetch::<false>(self.bytes, (group % 2 * rows + row) * self.row_bytes + 64 * line);
            }
            line += GROUPS / 2;
        }
    }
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
    fn sets<V: Simd, const COUNT: usize, const N: usize, const SETS: usize>(
        &self,
        v: V,
        first: usize,
        sums: &mut [Vector],
    ) {
        let layout = self.layout;
        let inputs = &self.inputs[first * layout.vectors()..];
        let inputs: [&[Vector]; SETS] =
            std::array::from_fn(|set| &inputs[set * layout.vectors()..][..layout.vectors()]);
        let mut sums = sums.chunks_mut(self.sums_stride);
        let sums: [_; SETS] = std::array::from_fn(|_| sums.next().expect("each set has sums"));
        let upcoming = if first == 0 { self.upcoming } else { Upcoming::default() };
        v.enable(
            #[inline(always)]
            || {
                multiply::<V, COUNT, N, SETS>(
                    v,
                    self.weights,
                    inputs,
                    sums,
                    layout.form,
                    self.groups,
                    upcoming,
                )
            },
        )
    }
}

/// Repeats its body for each row of a panel. A loop that stayed a loop would put the sums in memory.
macro_rules! for_rows {
    ($row:ident in $simd:ty, $body:block) => {
        for_rows!($row in $simd, $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    ($row:ident in $simd:ty, $body:block, $($number:literal)*) => {$(
        if const { $number < panel_rows::<$simd>() } {
            let $row = $number;
            $body
        }
    )*};
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "these loops unroll into registers")]
fn multiply<V: Simd, const COUNT: usize, const N: usize, const SETS: usize>(
    v: V,
    weights: &[Strip; MAX_PANEL_ROWS],
    inputs: [&[Vector]; SETS],
    sums: [&mut [Vector]; SETS],
    form: Form,
    groups: usize,
    upcoming: Upcoming,
) {
    let group_steps = GROUP / COUNT / N;
    let number_vectors = GROUPS * group_steps;
    let groups = groups.min(GROUPS);
    let mut group = 0;
    let mut span = 0;
    while group < groups {
        let mut totals = [[v.shorts(0); SETS]; MAX_PANEL_ROWS];
        let end = groups.min(group + form.span);
        while group < end {
            upcoming.fetch_share::<V>(group);
            for step in 0..group_steps {
                let step = group % GROUPS * group_steps + step;
                let mut tokens = [v.shorts(0); SETS];
                for set in 0..SETS {
                    tokens[set] = cast(inputs[set][..number_vectors][step]);
                    if N == 1 {
                        prefetch::<true>(bytemuck::cast_slice(inputs[set]), (step + 8) * size_of::<Vector>());
                    }
                }
                for_rows!(row in V, {
                    let weights = v.repeat(&weights[row].words.as_chunks::<N>().0[step]);
                    for set in 0..SETS {
                        let total = totals[row][set];
                        totals[row][set] = match COUNT {
                            1 => cast(v.fma(cast(weights), cast(tokens[set]), cast(total))),
                            2 => v.dot_shorts(total, tokens[set], weights),
                            _ => v.dot_bytes(total, weights, tokens[set]),
                        };
                    }
                });
            }
            group += 1;
        }
        for_rows!(row in V, {
            let scale = v.splat(weights[row].scales[span % LANES]);
            for set in 0..SETS {
                let sum = &mut sums[set][..panel_rows::<V>()][row];
                *sum = cast(match COUNT {
                    1 => v.add(cast(*sum), cast(totals[row][set])),
                    _ => v.fma(v.to_floats(totals[row][set]), v.mul(cast(inputs[set][number_vectors]), scale), cast(*sum)),
                });
            }
        });
        span += 1;
    }
    for set in 0..if form.minimums > 0 { SETS } else { 0 } {
        let sums = &mut sums[set][..panel_rows::<V>()];
        let mut totals = [v.zero(); MAX_PANEL_ROWS];
        for_rows!(row in V, { totals[row] = cast(sums[row]) });
        for (step, &input_sums) in (0..LANES / N).zip(&inputs[set][number_vectors + 1..]) {
            for_rows!(row in V, {
                let minimums: &[u32; LANES] = cast_ref(&weights[row].minimums);
                totals[row] = v.fma(cast(v.repeat(&minimums.as_chunks::<N>().0[step])), cast(input_sums), totals[row]);
            });
        }
        for_rows!(row in V, { sums[row] = cast(totals[row]) });
    }
}
