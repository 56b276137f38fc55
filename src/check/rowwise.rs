//! Cases for the kernels that take each row by itself.

use super::case::{Case, Rig, combined, dot, sigmoid, wide};
use crate::{
    error::Result,
    kernels::{
        Words, gelu,
        logits::{self, CANDIDATES},
        mix::{Mix, MixRows},
        norm::{LayerNorm, RmsNorm},
        rotary::Rotary,
    },
    program::{Combine, Pairing},
};

const TOLERANCE: f64 = 2e-5;

pub fn norm(
    rig: &mut Rig,
    rows: u32,
    groups: u32,
    width: u32,
    input_stride: u32,
    combine: Combine,
) -> Result<Case> {
    let words = rows * groups * width;
    let (x, input) = rig.noise(rows * groups * input_stride)?;
    let (held, output) = rig.noise(words)?;
    let (weights, vectors) = rig.noise(1 + groups * width)?;
    let epsilon = 0.01;
    Ok(Case {
        name: format!("rms-norm {groups}x{width} rows={rows}"),
        outputs: vec![(output.clone(), words)],
        record: Box::new(move |commands, _| {
            let weight = Words { buffer: &vectors, at: 1 };
            RmsNorm {
                input: &input,
                input_stride,
                output: &output,
                weight,
                weight_per_group: true,
                rows,
                groups,
                width,
                epsilon,
                combine,
            }
            .record(commands)
        }),
        expected: Box::new(move |_, index| {
            let start = index / width as usize * input_stride as usize;
            let place = index % width as usize;
            let group = wide(&x, start, width as usize);
            let size = (dot(group.clone(), group) / f64::from(width) + f64::from(epsilon)).sqrt();
            (
                combined(
                    combine,
                    f64::from(x[start + place]) / size
                        * f64::from(weights[1 + index % (groups * width) as usize]),
                    held[index],
                ),
                TOLERANCE,
            )
        }),
        bytes: 8 * u64::from(words),
        flops: 4 * u64::from(words),
    })
}

pub fn layer_norm(rig: &mut Rig, rows: u32, width: u32) -> Result<Case> {
    let x = Vec::from_iter(rig.random.values(rows * width).iter().map(|value| value + 3.0));
    let input = rig.upload(&x)?;
    let output = rig.empty(rows * width)?;
    let (weights, vectors) = rig.noise(1 + 2 * width)?;
    Ok(Case {
        name: format!("layer-norm {width} rows={rows}"),
        outputs: vec![(output.clone(), rows * width)],
        record: Box::new(move |commands, _| {
            let weight = Words { buffer: &vectors, at: 1 };
            let bias_at = 1 + width;
            LayerNorm { input: &input, output: &output, weight, bias_at, rows, width, epsilon: 0.01 }
                .record(commands)
        }),
        expected: Box::new(move |_, index| {
            let count = width as usize;
            let place = index % width as usize;
            let row = wide(&x, index - place, count);
            let mean = row.clone().sum::<f64>() / f64::from(width);
            let variance = row.map(|value| (value - mean).powi(2)).sum::<f64>() / f64::from(width);
            let normed = (f64::from(x[index]) - mean) / (variance + 0.01).sqrt();
            (normed * f64::from(weights[1 + place]) + f64::from(weights[1 + count + place]), TOLERANCE)
        }),
        bytes: 8 * u64::from(rows * width),
        flops: 6 * u64::from(rows * width),
    })
}

pub fn gelu(rig: &mut Rig, rows: u32, width: u32, is_exact: bool) -> Result<Case> {
    let x = Vec::from_iter(rig.random.values(rows * width).iter().map(|value| 20.0 * value.powi(3)));
    let values = rig.upload(&x)?;
    Ok(Case {
        name: format!("gelu{} {width} rows={rows}", if is_exact { "" } else { " tanh" }),
        outputs: vec![(values.clone(), rows * width)],
        record: Box::new(move |commands, _| gelu::gelu(commands, &values, rows, width, is_exact)),
        expected: Box::new(move |_, index| {
            let x = f64::from(x[index]);
            let density = std::f64::consts::TAU.sqrt().recip();
            let bell = (0..2000).map(|step| (-0.5 * (x * (f64::from(step) + 0.5) / 2000.0).powi(2)).exp());
            let above_half = match is_exact {
                true => density * bell.sum::<f64>() * x / 2000.0,
                false => 0.5 * (2.0 * density * (x + 0.044715 * x.powi(3))).tanh(),
            };
            (x * (0.5 + above_half), TOLERANCE)
        }),
        bytes: 8 * u64::from(rows * width),
        flops: 16 * u64::from(rows * width),
    })
}

/// With one key head.
pub fn rotary(
    rig: &mut Rig,
    rows: u32,
    query_heads: u32,
    head_width: u32,
    pairs: u32,
    pairing: Pairing,
) -> Result<Case> {
    let words = [rows * query_heads * head_width, rows * head_width];
    let (q, queries) = rig.noise(words[0])?;
    let (k, keys) = rig.noise(words[1])?;
    let (turns, table) = rig.noise(1 + 2 * rows * pairs)?;
    Ok(Case {
        name: format!("rotary {query_heads}x{head_width} pairs={pairs} rows={rows}"),
        outputs: vec![(queries.clone(), words[0]), (keys.clone(), words[1])],
        record: Box::new(move |commands, _| {
            let turns = Words { buffer: &table, at: 1 };
            Rotary {
                queries: &queries,
                keys: &keys,
                turns,
                rows,
                query_heads,
                key_heads: 1,
                head_width,
                pairs,
                pairing,
            }
            .record(commands)
        }),
        expected: Box::new(move |output, index| {
            let x = [&q, &k][output];
            let pairs = pairs as usize;
            let row = index / (words[output] / rows) as usize;
            let place = index % head_width as usize;
            let (pair, is_first, distance) = match pairing {
                _ if place >= 2 * pairs => return (x[index].into(), 0.0),
                Pairing::Halves => (place % pairs, place < pairs, pairs),
                Pairing::Adjacent => (place / 2, place % 2 == 0, 1),
            };
            let other = if is_first { -x[index + distance] } else { x[index - distance] };
            (dot(wide(&turns, 1 + 2 * (row * pairs + pair), 2), [x[index].into(), other.into()]), TOLERANCE)
        }),
        bytes: 16 * u64::from(rows * (query_heads + 1) * pairs),
        flops: 6 * u64::from(rows * (query_heads + 1) * pairs),
    })
}

/// So many rows, among two more.
pub fn mix_rows(rig: &mut Rig, mix: Mix, rows: u32, width: u32) -> Result<Case> {
    let routes = Vec::from_iter((0..rows).map(|index| (rows + 1 - index, rig.random.signed())));
    let entries =
        routes.iter().flat_map(|&(row, weight)| [(mix != Mix::Gated).then_some(row), Some(weight.to_bits())]);
    let table = rig.upload(&Vec::from_iter([0].into_iter().chain(entries.flatten())))?;
    let words = (rows + 2) * width;
    let (x, input) = rig.noise(words)?;
    let (held, output) = rig.noise(words)?;
    Ok(Case {
        name: format!("mix-rows {mix:?} {width} rows={rows}").to_lowercase(),
        outputs: vec![(output.clone(), words)],
        record: Box::new(move |commands, _| {
            let table = Words { buffer: &table, at: 1 };
            MixRows { mix, table, input: &input, output: &output, first: 1, rows, width }.record(commands)
        }),
        expected: Box::new(move |_, index| {
            let row = index as u32 / width;
            let held = f64::from(held[index]);
            let input = |row: u32| f64::from(x[(row * width + index as u32 % width) as usize]);
            let value = (1..).zip(&routes).find_map(|(packed, &(spread, weight))| match mix {
                Mix::Gather => (row == packed).then(|| input(spread)),
                Mix::Scatter => (row == spread).then(|| held + f64::from(weight) * input(packed)),
                Mix::Gated => (row == packed).then(|| held + sigmoid(weight.into()) * input(packed)),
            });
            (value.unwrap_or(held), TOLERANCE)
        }),
        bytes: 12 * u64::from(rows * width),
        flops: 2 * u64::from(rows * width),
    })
}

pub fn logit_summary(rig: &mut Rig, rows: u32, width: u32) -> Result<Case> {
    // Whole numbers, so that the largest is tied many times over.
    let values: Vec<f32> =
        rig.random.values(rows * width).iter().map(|value| (30.0 * value).round()).collect();
    let input = rig.upload(&values)?;
    let output = rig.empty(4 * rows)?;
    let candidates = rig.empty(2 * CANDIDATES as u32 * rows)?;
    Ok(Case {
        name: format!("logit-summary {width} rows={rows}"),
        outputs: vec![(output.clone(), 4 * rows), (candidates.clone(), 2 * CANDIDATES as u32 * rows)],
        record: Box::new(move |commands, _| {
            logits::summarize(commands, &input, rows, width, &output, &candidates)
        }),
        expected: Box::new(move |output, index| {
            if output == 1 {
                let row = &values[index / 2 / CANDIDATES * width as usize..];
                let first = index / 2 % CANDIDATES;
                let among =
                    (first..width as usize).step_by(CANDIDATES).map(|token| (token as u32, row[token]));
                let (token, logit) =
                    among.fold((width, -1e30), |best, next| if next.1 > best.1 { next } else { best });
                return ([f32::from_bits(token), logit][index % 2].into(), 0.0);
            }
            let row = wide(&values, index / 4 * width as usize, width as usize);
            let largest = row.clone().fold(f64::MIN, f64::max);
            let total: f64 = row.clone().map(|logit| (logit - largest).exp()).sum();
            let best = row.clone().position(|logit| logit == largest).unwrap_or(0);
            [
                (f32::from_bits(best as u32).into(), 0.0),
                (largest, 0.0),
                (total, total * TOLERANCE),
                (0.0, 0.0),
            ][index % 4]
        }),
        bytes: 4 * u64::from(rows * width),
        flops: 3 * u64::from(rows * width),
    })
}
