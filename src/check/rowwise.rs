//! Cases for the kernels that take each row by itself.

use super::case::{Case, Harness};
use crate::{
    backend::{
        Kernel,
        kernel::{CANDIDATES, Gelu, LayerNorm, Map, Mix, MixRows, RmsNorm, Rotary, Route, Summarize, Words},
    },
    error::Result,
    program::{Combine, Gating, Mapping, Pairing},
};

/// One that multiplies has no weight.
pub fn norm(
    harness: &mut Harness,
    rows: u32,
    groups: u32,
    width: u32,
    input_stride: u32,
    combine: Combine,
) -> Result<Case> {
    let words = rows * groups * width;
    let arrays = vec![
        harness.noise(words)?,
        harness.noise(rows * groups * input_stride)?,
        harness.noise(1 + groups * width)?,
    ];
    let case =
        Case::new(format!("rms-norm {groups}x{width} rows={rows}"), arrays, move |backend, buffers| {
            backend.run(Kernel::RmsNorm(RmsNorm {
                input: &buffers[1],
                input_stride,
                output: &buffers[0],
                weight: (combine != Combine::Multiply).then_some(Words { buffer: &buffers[2], at: 1 }),
                weight_per_group: true,
                rows,
                groups,
                width,
                epsilon: 0.01,
                combine,
            }))
        });
    Ok(Case { flops: 4 * u64::from(words), ..case })
}

pub fn layer_norm(harness: &mut Harness, rows: u32, width: u32) -> Result<Case> {
    let input = Vec::from_iter(harness.random.values(rows * width).iter().map(|value| value + 3.0));
    let arrays = vec![harness.noise(rows * width)?, harness.array(&input)?, harness.noise(1 + 2 * width)?];
    let case = Case::new(format!("layer-norm {width} rows={rows}"), arrays, move |backend, buffers| {
        let weight = Words { buffer: &buffers[2], at: 1 };
        backend.run(Kernel::LayerNorm(LayerNorm {
            input: &buffers[1],
            output: &buffers[0],
            weight,
            bias_at: 1 + width,
            rows,
            width,
            epsilon: 0.01,
        }))
    });
    Ok(Case { flops: 6 * u64::from(rows * width), ..case })
}

pub fn gelu(harness: &mut Harness, rows: u32, width: u32, is_exact: bool) -> Result<Case> {
    let values = Vec::from_iter(harness.random.values(rows * width).iter().map(|value| 20.0 * value.powi(3)));
    let name = format!("gelu{} {width} rows={rows}", if is_exact { "" } else { " tanh" });
    let case = Case::new(name, vec![harness.array(&values)?], move |backend, buffers| {
        backend.run(Kernel::Gelu(Gelu { values: &buffers[0], rows, width, is_exact }))
    });
    Ok(Case { bytes: 2 * case.bytes, flops: 16 * u64::from(rows * width), ..case })
}

/// Between rows of 200 values, which reach past the clamped gate's limits.
pub fn map(harness: &mut Harness, mapping: Mapping, is_in_place: bool) -> Result<Case> {
    const WIDTH: u32 = 200;
    let rows = 3;
    let [held, input] = [(); 2]
        .map(|()| Vec::from_iter(harness.random.values(1 + rows * WIDTH).iter().map(|value| 9.0 * value)));
    let name =
        format!("map {:?} {:?} {}x{}", mapping.function, mapping.combine, mapping.groups, mapping.width);
    let case = Case::new(
        name.to_lowercase(),
        vec![harness.array(&held)?, harness.array(&input)?],
        move |backend, buffers| {
            let input = (!is_in_place).then_some(Words { buffer: &buffers[1], at: 1 });
            backend.run(Kernel::Map(Map {
                mapping,
                input,
                input_width: WIDTH,
                output: &buffers[0],
                output_width: WIDTH,
                rows,
            }))
        },
    );
    Ok(Case { tolerance: Box::new(|_, _, expected| 2e-5 * f64::from(1.0 + expected.abs())), ..case })
}

/// With one key head.
pub fn rotary(
    harness: &mut Harness,
    rows: u32,
    query_heads: u32,
    head_width: u32,
    pairs: u32,
    pairing: Pairing,
) -> Result<Case> {
    let arrays = vec![
        harness.noise(rows * query_heads * head_width)?,
        harness.noise(rows * head_width)?,
        harness.noise(1 + 2 * rows * pairs)?,
    ];
    let name = format!("rotary {query_heads}x{head_width} pairs={pairs} rows={rows}");
    let case = Case::new(name, arrays, move |backend, buffers| {
        backend.run(Kernel::Rotary(Rotary {
            queries: &buffers[0],
            keys: Some(&buffers[1]),
            cos_sin: Words { buffer: &buffers[2], at: 1 },
            rows,
            query_heads,
            key_heads: 1,
            head_width,
            pairs,
            pairing,
        }))
    });
    let turned = u64::from(rows * (query_heads + 1) * pairs);
    Ok(Case { outputs: 2, bytes: 16 * turned, flops: 6 * turned, ..case })
}

/// So many rows, among two more.
pub fn mix_rows(harness: &mut Harness, mix: Mix, rows: u32, width: u32) -> Result<Case> {
    let (name, routes) = match mix {
        Mix::Sum { chosen } => ("sum".into(), rows * chosen),
        _ => (format!("{mix:?}").to_lowercase(), rows),
    };
    let mut table = vec![0];
    for route in 0..routes {
        table.extend((mix != Mix::Gated).then_some(routes + 1 - route));
        table.push(harness.random.signed().to_bits());
    }
    let arrays = vec![
        harness.noise((rows + 2) * width)?,
        harness.noise((routes + 2) * width)?,
        harness.array(&table)?,
    ];
    let case = Case::new(format!("mix-rows {name} {width} rows={rows}"), arrays, move |backend, buffers| {
        let table = Words { buffer: &buffers[2], at: 1 };
        backend.run(Kernel::MixRows(MixRows {
            mix,
            table,
            input: &buffers[1],
            output: &buffers[0],
            first: 1,
            rows,
            width,
        }))
    });
    Ok(Case { bytes: 12 * u64::from(rows * width), flops: 2 * u64::from(routes * width), ..case })
}

pub fn route(harness: &mut Harness, rows: u32, experts: u32, chosen: u32, gating: Gating) -> Result<Case> {
    // Coarse, so that some are tied.
    let scores = Vec::from_iter(
        harness.random.values(rows * experts).iter().map(|value| (20.0 * value).round() / 4.0),
    );
    let arrays = vec![
        harness.array(&vec![0u32; (2 + 2 * rows * chosen) as usize])?,
        harness.array(&scores)?,
        harness.noise(1 + 2 * experts)?,
    ];
    let kind = if gating.is_sigmoid { " sigmoid" } else { "" };
    let case = Case::new(
        format!("route{kind} {chosen} of {experts} rows={rows}"),
        arrays,
        move |backend, buffers| {
            let choices = Words { buffer: &buffers[0], at: 2 };
            backend.run(Kernel::Route(Route {
                scores: &buffers[1],
                choices,
                rows,
                experts,
                chosen,
                gating,
                vectors: &buffers[2],
                choice_bias_at: gating.is_sigmoid.then_some(1),
                factors_at: gating.renormalize.then_some(1 + experts),
            }))
        },
    );
    Ok(Case { tolerance: Box::new(|_, index, _| if index % 2 == 0 { 0.0 } else { 2e-6 }), ..case })
}

pub fn logit_summary(harness: &mut Harness, rows: u32, width: u32) -> Result<Case> {
    // Whole numbers, so that the largest is tied many times over.
    let logits =
        Vec::from_iter(harness.random.values(rows * width).iter().map(|value| (30.0 * value).round()));
    let arrays =
        vec![harness.noise(4 * rows)?, harness.noise(2 * CANDIDATES as u32 * rows)?, harness.array(&logits)?];
    let case = Case::new(format!("logit-summary {width} rows={rows}"), arrays, move |backend, buffers| {
        backend.run(Kernel::Summarize(Summarize {
            logits: &buffers[2],
            rows,
            width,
            summaries: &buffers[0],
            candidates: &buffers[1],
        }))
    });
    let tolerance = |output, index, expected| {
        if (output, index % 4) == (0, 2) { 2e-5 * f64::from(expected) } else { 0.0 }
    };
    Ok(Case { outputs: 2, tolerance: Box::new(tolerance), flops: 3 * u64::from(rows * width), ..case })
}
