//! Gated DeltaNet. The scalar version describes the state.

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};

use super::workers::{Workers, with_scratch};
use crate::backend::{
    cpu::{
        memory::{view, view_mut},
        parts::{Band, Parts},
        simd::{LANES, Simd},
    },
    kernel::DeltaNet,
    tables::Chain,
};

const MAX_TAPS: usize = 8;
const TASK_CHANNELS: usize = 512;

pub fn delta_net<V: Simd>(Workers { v, pool, .. }: Workers<V>, net: &DeltaNet) {
    let shape = net.shape;
    let channels = shape.channels() as usize;
    let [input, decay, strength, vectors] =
        [net.input, net.decay, net.strength, net.vectors].map(view::<f32>);
    let mut convolved = view_mut::<f32>(net.convolved);
    let mut output = view_mut::<f32>(net.output);
    for chain in &net.chains.read(&view::<u32>(net.tables)) {
        let segment = &net.state[net.state.partition_point(|segment| segment.first_unit <= chain.unit) - 1];
        let mut states = view_mut::<f32>(&segment.buffer);
        let state = &mut states[(chain.unit - segment.first_unit) as usize * shape.state_words() as usize..];
        let (matrices, history) = state.split_at_mut(shape.matrix_words() as usize);
        let walk =
            Walk { v, net, chain, input: &input, decay: &decay, strength: &strength, vectors: &vectors };

        let history = Parts::bands(
            &mut history[..(shape.taps as usize - 1) * channels],
            channels,
            0..channels,
            TASK_CHANNELS,
        );
        let targets = Parts::bands(&mut convolved, channels, 0..channels, TASK_CHANNELS);
        pool.run(targets.count(), &|task| walk.convolve(history.band(task), targets.band(task)));
        drop(targets);

        let width = (shape.value_heads * shape.value_width) as usize;
        let matrices = Parts::chunks(matrices, (shape.key_width * shape.value_width) as usize);
        let targets = Parts::bands(&mut output, width, 0..width, shape.value_width as usize);
        let convolved = &*convolved;
        pool.run(targets.count(), &|head| {
            walk.head(head, convolved, matrices.chunk(head), targets.band(head))
        });
    }
}

struct Walk<'a, V> {
    v: V,
    net: &'a DeltaNet<'a>,
    chain: &'a Chain,
    input: &'a [f32],
    decay: &'a [f32],
    strength: &'a [f32],
    vectors: &'a [f32],
}

/// What one row brings to one head, beside its vectors.
struct Step {
    row: usize,
    decay: f32,
    strength: f32,
    /// These make them units; the query's also scales the output.
    query_factor: f32,
    key_factor: f32,
}

impl<V: Simd> Walk<'_, V> {
    fn convolve(&self, mut history: Band<f32>, mut target: Band<f32>) {
        let Self { v, net, chain, .. } = *self;
        let taps = net.shape.taps as usize;
        let columns = target.columns();
        v.enable(
            #[inline(always)]
            || {
                for channel in columns.clone().step_by(LANES) {
                    let offset = channel - columns.start;
                    let stored = self.vectors[net.taps_at as usize + channel * taps..].chunks(taps);
                    let mut weights = [[0.0; LANES]; MAX_TAPS];
                    for (lane, own) in stored.take(LANES.min(columns.end - channel)).enumerate() {
                        weights.iter_mut().zip(own).for_each(|(weights, &tap)| weights[lane] = tap);
                    }
                    let mut window = [v.zero(); MAX_TAPS];
                    for (age, past) in window[..taps - 1].iter_mut().enumerate().filter(|_| !chain.fresh) {
                        *past = v.load(&history.row(age)[offset..]);
                    }
                    for &row in &chain.rows {
                        window[taps - 1] =
                            v.load(&self.input[row as usize * net.shape.channels() as usize + channel..]);
                        let mut sum = v.zero();
                        for tap in 0..taps {
                            sum = v.fma(cast(weights[tap]), window[tap], sum);
                        }
                        v.store(v.gate(sum, sum), &mut target.row(row as usize)[offset..]);
                        window.copy_within(1.., 0);
                    }
                    for (age, &past) in window[..taps - 1].iter().enumerate().filter(|_| chain.commit) {
                        v.store(past, &mut history.row(age)[offset..]);
                    }
                }
            },
        )
    }

    fn head(&self, head: usize, convolved: &[f32], matrix: &mut [f32], mut output: Band<f32>) {
        let Self { v, net, chain, .. } = *self;
        let shape = net.shape;
        let [key_heads, key_width, value_width] =
            [shape.key_heads, shape.key_width, shape.value_width].map(|size| size as usize);
        let key_head = head / shape.head_run() as usize % key_heads;
        let of_row = |row: usize| {
            let all = &convolved[row * shape.channels() as usize..];
            let [query, key] =
                [key_head, key_heads + key_head].map(|head| &all[head * key_width..][..key_width]);
            (query, key, &all[2 * key_heads * key_width + head * value_width..][..value_width])
        };
        let steps = Vec::from_iter(chain.rows.iter().map(|&row| {
            let (query, key, _) = of_row(row as usize);
            self.step(head, row as usize, [query, key])
        }));
        with_scratch(key_width, |scratch| {
            // Sixteen values' columns stay in the cache for the whole chain: `[key quad, four values]`.
            let columns: &mut [[V::Floats; 4]] = cast_slice_mut(scratch);
            for first in (0..value_width).step_by(LANES) {
                let count = 4 * LANES.min(value_width - first);
                for (own, stored) in columns.iter_mut().zip(matrix.chunks(4 * value_width)) {
                    *own = Zeroable::zeroed();
                    if !chain.fresh {
                        cast_slice_mut(own)[..count].copy_from_slice(&stored[4 * first..][..count]);
                    }
                }
                for step in &steps {
                    let (query, key, values) = of_row(step.row);
                    let target = &mut output.row(step.row)[first..];
                    v.enable(
                        #[inline(always)]
                        || {
                            v.store(
                                advance(v, columns, step, [query, key], cast(v.load(&values[first..]))),
                                target,
                            )
                        },
                    );
                }
                for (own, stored) in
                    columns.iter().zip(matrix.chunks_mut(4 * value_width)).filter(|_| chain.commit)
                {
                    stored[4 * first..][..count].copy_from_slice(&cast_slice(own)[..count]);
                }
            }
        });
    }

    fn step(&self, head: usize, row: usize, vectors: [&[f32]; 2]) -> Step {
        let net = self.net;
        let gate = row * net.shape.value_heads as usize + head;
        let time = self.decay[gate] + self.vectors[net.decay_bias_at as usize + head];
        let softplus = time.max(0.0) + (-time.abs()).exp().ln_1p();
        let [query_factor, key_factor] =
            vectors.map(|values| 1.0 / (values.iter().map(|value| value * value).sum::<f32>() + 1e-6).sqrt());
        Step {
            row,
            decay: (self.vectors[net.decay_rate_at as usize + head] * softplus).exp(),
            strength: 1.0 / (1.0 + (-self.strength[gate]).exp()),
            query_factor: query_factor / (net.shape.key_width as f32).sqrt(),
            key_factor,
        }
    }
}

/// The delta rule for sixteen values; gives their outputs.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "these loops unroll into registers")]
fn advance<V: Simd>(
    v: V,
    columns: &mut [[V::Floats; 4]],
    step: &Step,
    [query, key]: [&[f32]; 2],
    values: [f32; LANES],
) -> V::Floats {
    let [query, key]: [&[[u32; 4]]; 2] = [cast_slice(query), cast_slice(key)];
    let mut recalled = [v.zero(); 4];
    for (own, key) in columns.iter().zip(key) {
        for part in 0..4 {
            recalled[part] = v.fma(own[part], cast(v.repeat(key)), recalled[part]);
        }
    }
    let mut fourfold = [[0.0; 4]; LANES];
    for lane in 0..LANES {
        fourfold[lane] = [values[lane]; 4];
    }
    let mut deltas: [V::Floats; 4] = cast(fourfold);
    for part in 0..4 {
        let error = v.fma(v.sum_fours(recalled[part]), v.splat(-step.decay * step.key_factor), deltas[part]);
        deltas[part] = v.mul(error, v.splat(step.strength * step.key_factor));
    }
    let mut sums = [v.zero(); 4];
    for ((own, key), query) in columns.iter_mut().zip(key).zip(query) {
        for part in 0..4 {
            own[part] = v.fma(deltas[part], cast(v.repeat(key)), v.mul(own[part], v.splat(step.decay)));
            sums[part] = v.fma(own[part], cast(v.repeat(query)), sums[part]);
        }
    }
    for part in 0..4 {
        sums[part] = v.sum_fours(sums[part]);
    }
    let sums: [[f32; 4]; LANES] = cast(sums);
    let mut outputs = [0.0; LANES];
    for lane in 0..LANES {
        outputs[lane] = sums[lane][0] * step.query_factor;
    }
    cast(outputs)
}
