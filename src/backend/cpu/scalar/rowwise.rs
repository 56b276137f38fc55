//! The kernels that take each row by itself.

use std::f64::consts::TAU;

use super::math::{combine_into, dot, nth, nth_mut, sigmoid, tanh_share_from_zero};
use crate::backend::{
    cpu::memory::{view, view_mut},
    kernel::{CANDIDATES, Candidate, Gelu, LayerNorm, Map, RmsNorm, Rotary, Summarize, Summary},
};
use crate::program::Function;

pub fn rms_norm(norm: &RmsNorm) {
    let input = view::<f32>(norm.input);
    let weights = match norm.weight {
        Some(weight) => {
            let count = norm.width * if norm.weight_per_group { norm.groups } else { 1 };
            view::<f32>(weight.buffer)[weight.at as usize..][..count as usize].to_vec()
        }
        None => vec![1.0; norm.width as usize],
    };
    let mut output = view_mut::<f32>(norm.output);
    for group in 0..norm.rows * norm.groups {
        let values = &input[(group * norm.input_stride) as usize..][..norm.width as usize];
        let weights = nth(&weights, group % (weights.len() as u32 / norm.width), norm.width);
        let size = (dot(values, values) / f64::from(norm.width) + f64::from(norm.epsilon)).sqrt();
        for ((target, &value), &weight) in
            nth_mut(&mut output, group, norm.width).iter_mut().zip(values).zip(weights)
        {
            combine_into(target, norm.combine, f64::from(value) / size * f64::from(weight));
        }
    }
}

pub fn layer_norm(norm: &LayerNorm) {
    let input = view::<f32>(norm.input);
    let vectors = view::<f32>(norm.weight.buffer);
    let mut output = view_mut::<f32>(norm.output);
    for row in 0..norm.rows {
        let values = || nth(&input, row, norm.width).iter().copied().map(f64::from);
        let mean = values().sum::<f64>() / f64::from(norm.width);
        let variance = values().map(|value| (value - mean).powi(2)).sum::<f64>() / f64::from(norm.width);
        let size = (variance + f64::from(norm.epsilon)).sqrt();
        for (place, (target, value)) in
            nth_mut(&mut output, row, norm.width).iter_mut().zip(values()).enumerate()
        {
            let [weight, bias] =
                [norm.weight.at, norm.bias_at].map(|at| f64::from(vectors[at as usize + place]));
            *target = ((value - mean) / size * weight + bias) as f32;
        }
    }
}

/// The normal distribution's share between 0 and x, by its power series.
fn share_from_zero(x: f64) -> f64 {
    let x = x.clamp(-9.0, 9.0);
    let terms = (1..400).scan(x, |term, step| {
        *term *= x * x / f64::from(2 * step + 1);
        (term.abs() > 1e-20).then_some(*term)
    });
    (x + terms.sum::<f64>()) * (-x * x / 2.0).exp() / TAU.sqrt()
}

pub fn gelu(gelu: &Gelu) {
    for value in &mut view_mut::<f32>(gelu.values)[..(gelu.rows * gelu.width) as usize] {
        let x = f64::from(*value);
        let above_half = match gelu.is_exact {
            true => share_from_zero(x),
            false => tanh_share_from_zero(x),
        };
        *value = (x * (0.5 + above_half)) as f32;
    }
}

pub fn map(kernel: &Map) {
    let mapping = kernel.mapping;
    let input = kernel.input.map(|input| (view::<f32>(input.buffer), input.at as usize));
    let mut output = view_mut::<f32>(kernel.output);
    for row in 0..kernel.rows {
        let output = nth_mut(&mut output, row, kernel.output_width);
        for (group, place) in
            (0..mapping.groups * mapping.width).map(|i| (i / mapping.width, i % mapping.width))
        {
            let source = input
                .as_ref()
                .map_or(&*output, |(input, at)| &input[at + (row * kernel.input_width) as usize..]);
            let term = |term| {
                f64::from(source[mapping.from.at(group, place) + (term * mapping.term_stride) as usize])
            };
            let x = f64::from(mapping.inner) * (0..mapping.terms).map(term).sum::<f64>();
            let value = match mapping.function {
                Function::Identity => x,
                Function::Silu => x * sigmoid(x),
                Function::Sigmoid => sigmoid(x),
                Function::Tanh => x.tanh(),
                Function::SigmoidOfRoot if x == 0.0 => 0.5,
                Function::SigmoidOfRoot => sigmoid(x.abs().max(1e-6).sqrt() * x.signum()),
            };
            combine_into(
                &mut output[mapping.to.at(group, place)],
                mapping.combine,
                f64::from(mapping.outer) * value,
            );
        }
    }
}

pub fn rotate(rotary: &Rotary) {
    let tables = view::<f32>(rotary.cos_sin.buffer);
    let [pair_stride, partner] = rotary.strides().map(|stride| stride as usize);
    for (buffer, heads) in rotary.turned() {
        let mut values = view_mut::<f32>(buffer);
        for head in 0..rotary.rows * heads {
            let cos_sin = nth(&tables[rotary.cos_sin.at as usize..], head / heads, 2 * rotary.pairs);
            let values = nth_mut(&mut values, head, rotary.head_width);
            for (pair, &[cos, sin]) in cos_sin.as_chunks().0.iter().enumerate() {
                let first = pair * pair_stride;
                let both = [values[first], values[first + partner]];
                values[first] = dot(&both, &[cos, -sin]) as f32;
                values[first + partner] = dot(&both, &[sin, cos]) as f32;
            }
        }
    }
}

pub fn summarize(kernel: &Summarize) {
    let logits = view::<f32>(kernel.logits);
    let mut summaries = view_mut::<Summary>(kernel.summaries);
    let mut candidates = view_mut::<Candidate>(kernel.candidates);
    for row in 0..kernel.rows {
        let logits = nth(&logits, row, kernel.width);
        let best_of = |first: usize, step: usize| {
            let tokens = (first..logits.len())
                .step_by(step)
                .map(|token| Candidate { token: token as u32, logit: logits[token] });
            tokens.fold(Candidate { token: kernel.width, logit: -1e30 }, |best, next| {
                if next.logit > best.logit { next } else { best }
            })
        };
        let best = best_of(0, 1);
        summaries[row as usize] = Summary {
            best: best.token,
            best_logit: best.logit,
            total: logits.iter().map(|&logit| f64::from(logit - best.logit).exp()).sum::<f64>() as f32,
            non_finite: logits.iter().any(|logit| !logit.is_finite()).into(),
        };
        for (first, candidate) in nth_mut(&mut candidates, row, CANDIDATES as u32).iter_mut().enumerate() {
            *candidate = best_of(first, CANDIDATES);
        }
    }
}
