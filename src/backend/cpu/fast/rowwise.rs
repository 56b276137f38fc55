//! The kernels that take each row by itself.

use bytemuck::cast;

use super::workers::Workers;
use crate::backend::{
    cpu::{
        memory::{view, view_mut},
        parts::Parts,
        pool::Pool,
        simd::{LANES, Simd},
    },
    kernel::{CANDIDATES, Candidate, Gelu, LayerNorm, RmsNorm, Rotary, Summarize, Summary},
};

/// Fewer values are not worth a task.
const TASK_VALUES: usize = 1 << 14;

/// Gives `work` each row of the output, with its number.
pub fn for_rows(
    pool: &Pool,
    output: &mut [f32],
    rows: u32,
    width: u32,
    work: &(dyn Fn(usize, &mut [f32]) + Sync),
) {
    let width = width as usize;
    let each = TASK_VALUES.div_ceil(width);
    let parts = Parts::chunks(&mut output[..rows as usize * width], each * width);
    pool.run(parts.count(), &|task| {
        (task * each..).zip(parts.chunk(task).chunks_mut(width)).for_each(|(row, values)| work(row, values))
    });
}

/// Of the values less `mean`.
#[inline(always)]
fn mean_square<V: Simd>(v: V, values: &[f32], mean: f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut sums = v.zero();
    for &values in vectors {
        let centred = v.sub(cast(values), v.splat(mean));
        sums = v.fma(centred, centred, sums);
    }
    (v.sum(sums) + rest.iter().map(|value| (value - mean).powi(2)).sum::<f32>()) / values.len() as f32
}

pub fn rms_norm<V: Simd>(Workers { v, pool, .. }: Workers<V>, norm: &RmsNorm) {
    let input = view::<f32>(norm.input);
    let vectors = norm.weight.map(|weight| view::<f32>(weight.buffer));
    let weights = vectors.as_deref().zip(norm.weight).map(|(vectors, weight)| &vectors[weight.at as usize..]);
    let input = &*input;
    for_rows(pool, &mut view_mut(norm.output), norm.rows * norm.groups, norm.width, &|group, target| {
        let values = &input[group * norm.input_stride as usize..][..target.len()];
        let own = if norm.weight_per_group { group % norm.groups as usize } else { 0 };
        let weights = weights.map(|weights| &weights[own * target.len()..]);
        v.enable(
            #[inline(always)]
            || {
                let factor = v.splat(1.0 / (mean_square(v, values, 0.0) + norm.epsilon).sqrt());
                for at in (0..values.len()).step_by(LANES) {
                    let mut normed = v.mul(v.load(&values[at..]), factor);
                    if let Some(weights) = weights {
                        normed = v.mul(normed, v.load(&weights[at..]));
                    }
                    v.store(v.combine(norm.combine, v.load(&target[at..]), normed), &mut target[at..]);
                }
            },
        )
    });
}

pub fn layer_norm<V: Simd>(Workers { v, pool, .. }: Workers<V>, norm: &LayerNorm) {
    let [input, vectors] = [norm.input, norm.weight.buffer].map(view::<f32>);
    let [input, weights, biases] =
        [&*input, &vectors[norm.weight.at as usize..], &vectors[norm.bias_at as usize..]];
    for_rows(pool, &mut view_mut(norm.output), norm.rows, norm.width, &|row, target| {
        let values = &input[row * target.len()..][..target.len()];
        v.enable(
            #[inline(always)]
            || {
                let mut sums = v.zero();
                for values in values.chunks(LANES) {
                    sums = v.add(sums, v.load(values));
                }
                let mean = v.sum(sums) / values.len() as f32;
                let factor = v.splat(1.0 / (mean_square(v, values, mean) + norm.epsilon).sqrt());
                for at in (0..values.len()).step_by(LANES) {
                    let normed = v.mul(v.sub(v.load(&values[at..]), v.splat(mean)), factor);
                    v.store(v.fma(normed, v.load(&weights[at..]), v.load(&biases[at..])), &mut target[at..]);
                }
            },
        )
    });
}

pub fn gelu<V: Simd>(Workers { v, pool, .. }: Workers<V>, gelu: &Gelu) {
    for_rows(pool, &mut view_mut(gelu.values), gelu.rows, gelu.width, &|_, values| {
        v.enable(
            #[inline(always)]
            || {
                for target in values.chunks_mut(LANES) {
                    v.store(v.gelu(v.load(target)), target);
                }
            },
        )
    });
}

pub fn rotate<V: Simd>(Workers { v, pool, .. }: Workers<V>, rotary: &Rotary) {
    let tables = view::<f32>(rotary.cos_sin.buffer);
    let pairs = rotary.pairs as usize;
    let turns = tables[rotary.cos_sin.at as usize..].as_chunks::<2>().0;
    let is_adjacent = rotary.strides()[0] == 2;
    for (buffer, heads) in rotary.turned() {
        for_rows(pool, &mut view_mut(buffer), rotary.rows, heads * rotary.head_width, &|row, values| {
            let turns = &turns[row * pairs..][..pairs];
            // The compiler vectorizes these loops.
            v.enable(
                #[inline(always)]
                || {
                    for head in values.chunks_mut(rotary.head_width as usize) {
                        if is_adjacent {
                            for ([a, b], &[cos, sin]) in head.as_chunks_mut().0.iter_mut().zip(turns) {
                                [*a, *b] = [*a * cos - *b * sin, *a * sin + *b * cos];
                            }
                        } else {
                            let (firsts, seconds) = head.split_at_mut(pairs);
                            for ((a, b), &[cos, sin]) in firsts.iter_mut().zip(seconds).zip(turns) {
                                [*a, *b] = [*a * cos - *b * sin, *a * sin + *b * cos];
                            }
                        }
                    }
                },
            )
        });
    }
}

pub fn summarize<V: Simd>(Workers { v, pool, .. }: Workers<V>, kernel: &Summarize) {
    let [rows, width] = [kernel.rows, kernel.width].map(|size| size as usize);
    let logits = view::<f32>(kernel.logits);
    let logits = &*logits;
    let mut summaries = view_mut::<Summary>(kernel.summaries);
    let mut candidates = view_mut::<Candidate>(kernel.candidates);
    let summaries = Parts::chunks(&mut summaries[..rows], 1);
    let candidates = Parts::chunks(&mut candidates[..rows * CANDIDATES], CANDIDATES);
    pool.run(rows, &|row| {
        v.enable(
            #[inline(always)]
            || {
                summaries.chunk(row)[0] =
                    summarize_row(v, &logits[row * width..][..width], candidates.chunk(row))
            },
        )
    });
}

#[inline(always)]
fn summarize_row<V: Simd>(v: V, logits: &[f32], candidates: &mut [Candidate]) -> Summary {
    let mut bests = [-1e30f32; CANDIDATES];
    let mut tokens = [logits.len() as u32; CANDIDATES];
    let mut non_finite = 0;
    for (run, first) in logits.chunks(CANDIDATES).zip((0..).step_by(CANDIDATES)) {
        for (place, ((best, token), &logit)) in bests.iter_mut().zip(&mut tokens).zip(run).enumerate() {
            *token = if logit > *best { first + place as u32 } else { *token };
            *best = if logit > *best { logit } else { *best };
            non_finite |= u32::from(!logit.is_finite());
        }
    }
    let mut best = Candidate { token: tokens[0], logit: bests[0] };
    for ((candidate, token), logit) in candidates.iter_mut().zip(tokens).zip(bests) {
        *candidate = Candidate { token, logit };
        if logit > best.logit || logit == best.logit && token < best.token {
            best = *candidate;
        }
    }
    let (vectors, rest) = logits.as_chunks::<LANES>();
    let mut sums = v.zero();
    for &logits in vectors {
        sums = v.add(sums, v.exp(v.sub(cast(logits), v.splat(best.logit))));
    }
    let total = v.sum(sums) + rest.iter().map(|logit| (logit - best.logit).exp()).sum::<f32>();
    Summary { best: best.token, best_logit: best.logit, total, non_finite }
}
