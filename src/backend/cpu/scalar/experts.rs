//! Choosing experts, and mixing their rows.

use super::math::{nth, nth_mut, sigmoid};
use crate::backend::{
    cpu::memory::{view, view_mut},
    kernel::{Choice, Mix, MixRows, Route},
};

/// The best first, and of equals the first.
fn ranking(merits: &[f32]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..merits.len());
    // Adding zero makes -0 equal to 0.
    order.sort_by(|&a, &b| (merits[b] + 0.0).total_cmp(&(merits[a] + 0.0)));
    order
}

/// What the experts are chosen by.
fn merits(route: &Route, scores: &[f32], vectors: &[f32]) -> Vec<f32> {
    if !route.gating.is_sigmoid {
        return scores.to_vec();
    }
    let bias = |expert: usize| route.choice_bias_at.map_or(0.0, |at| vectors[at as usize + expert]);
    let mut merits = Vec::from_iter(
        scores.iter().enumerate().map(|(expert, &score)| sigmoid(score.into()) as f32 + bias(expert)),
    );
    let size = (route.experts / route.gating.groups) as usize;
    let best_two = |group: &[f32]| ranking(group).into_iter().take(2).map(|expert| group[expert]).sum();
    let groups = ranking(&Vec::from_iter(merits.chunks(size).map(best_two)));
    for &group in &groups[route.gating.chosen_groups as usize..] {
        merits[group * size..][..size].fill(f32::NEG_INFINITY);
    }
    merits
}

pub fn route(route: &Route) {
    let gating = route.gating;
    let [scores, vectors] = [route.scores, route.vectors].map(view::<f32>);
    let mut words = view_mut::<u32>(route.choices.buffer);
    for row in 0..route.rows {
        let scores = nth(&scores, row, route.experts);
        let mut chosen = ranking(&merits(route, scores, &vectors));
        let best = scores[chosen[0]];
        let odds = |expert: usize| match gating.is_sigmoid {
            true => sigmoid(scores[expert].into()),
            false => f64::from(scores[expert] - best).exp(),
        };
        let total = match () {
            () if !scores.iter().all(|score| score.is_finite()) => f64::NAN,
            () if gating.renormalize => {
                chosen[..route.chosen as usize].iter().copied().map(odds).sum::<f64>() + 1e-20
            }
            () if gating.is_sigmoid => 1.0,
            () => chosen.iter().copied().map(odds).sum(),
        };
        chosen.truncate(route.chosen as usize);
        chosen.sort_unstable();
        let choices =
            bytemuck::cast_slice_mut(nth_mut(&mut words[route.choices.at as usize..], row, 2 * route.chosen));
        for (choice, expert) in choices.iter_mut().zip(chosen) {
            let factor = gating.scale * route.factors_at.map_or(1.0, |at| vectors[at as usize + expert]);
            *choice = Choice { expert: expert as u32, weight: (odds(expert) / total) as f32 * factor };
        }
    }
}

pub fn mix_rows(kernel: &MixRows) {
    let MixRows { mix, first, width, .. } = *kernel;
    let table = view::<u32>(kernel.table.buffer);
    let table = &table[kernel.table.at as usize..];
    let input = view::<f32>(kernel.input);
    let mut output = view_mut::<f32>(kernel.output);
    let row_of = |route: u32| table[2 * route as usize];
    let weight_of = |route: u32| f32::from_bits(table[2 * route as usize + 1]);
    let add = |output: &mut [f32], target: u32, weight: f32, source: u32| {
        let pairs = nth_mut(output, target, width).iter_mut().zip(nth(&input, source, width));
        pairs.for_each(|(sum, value)| *sum += weight * value);
    };
    for i in 0..kernel.rows {
        match mix {
            Mix::Gather => {
                nth_mut(&mut output, first + i, width).copy_from_slice(nth(&input, row_of(i), width))
            }
            Mix::Scatter => add(&mut output, row_of(i), weight_of(i), first + i),
            Mix::Gated => add(
                &mut output,
                first + i,
                sigmoid(f32::from_bits(table[i as usize]).into()) as f32,
                first + i,
            ),
            Mix::Sum { chosen } => (i * chosen..(i + 1) * chosen)
                .for_each(|route| add(&mut output, first + i, weight_of(route), route)),
        }
    }
}
