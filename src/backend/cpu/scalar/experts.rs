//! Choosing experts, and mixing their rows.

use super::math::{nth, nth_mut, sigmoid};
use crate::backend::{
    cpu::memory::{view, view_mut},
    kernel::{Choice, Mix, MixRows, Route},
};

pub fn route(route: &Route) {
    let scores = view::<f32>(route.scores);
    let mut words = view_mut::<u32>(route.choices.buffer);
    for row in 0..route.rows {
        let scores = nth(&scores, row, route.experts);
        let mut chosen = Vec::from_iter(0..scores.len());
        // Adding zero makes -0 equal to 0.
        chosen.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
        let best = scores[chosen[0]];
        let odds = |expert: usize| f64::from(scores[expert] - best).exp();
        let among = if route.renormalize { route.chosen as usize } else { scores.len() };
        let total: f64 = chosen[..among].iter().copied().map(odds).sum();
        let total = if scores.iter().all(|score| score.is_finite()) { total } else { f64::NAN };
        chosen.truncate(route.chosen as usize);
        chosen.sort_unstable();
        let choices =
            bytemuck::cast_slice_mut(nth_mut(&mut words[route.choices.at as usize..], row, 2 * route.chosen));
        for (choice, expert) in choices.iter_mut().zip(chosen) {
            *choice = Choice { expert: expert as u32, weight: (odds(expert) / total) as f32 };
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
