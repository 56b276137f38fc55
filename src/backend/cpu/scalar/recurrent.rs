//! Causal convolutions, and Gated DeltaNet. A state of that holds each head's matrix as [key quad, value, key within the quad], and then
//! the convolution's past inputs as [age, channel], the oldest first.

use super::math::{dot, nth, nth_mut, sigmoid};
use crate::backend::{
    cpu::memory::{view, view_mut},
    kernel::{Convolution, DeltaNet, Segment},
    tables::Chain,
};
use crate::program::ConvolutionShape;

/// Gives `walk` the words in use of a chain's state, and stores them if the chain commits.
fn with_state(segments: &[Segment], chain: &Chain, [words, used]: [u32; 2], walk: impl FnOnce(&mut [f64])) {
    let segment = &segments[segments.partition_point(|segment| segment.first_unit <= chain.unit) - 1];
    let mut states = view_mut::<f32>(&segment.buffer);
    let stored = &mut nth_mut(&mut states, chain.unit - segment.first_unit, words)[..used as usize];
    let mut state =
        Vec::from_iter(stored.iter().map(|&value| if chain.fresh { 0.0 } else { f64::from(value) }));
    walk(&mut state);
    if chain.commit {
        stored.iter_mut().zip(state).for_each(|(target, value)| *target = value as f32);
    }
}

pub fn convolution(kernel: &Convolution) {
    let shape = kernel.shape;
    let [input, vectors] = [kernel.input, kernel.taps.buffer].map(view::<f32>);
    let mut output = view_mut::<f32>(kernel.output);
    for chain in kernel.chains.read(&view::<u32>(kernel.tables)) {
        with_state(
            kernel.state,
            &chain,
            [shape.state_words(), shape.history() * shape.channels],
            |history| {
                for &row in &chain.rows {
                    let values = convolve(
                        shape,
                        &vectors[kernel.taps.at as usize..],
                        history,
                        nth(&input, row, shape.channels),
                    );
                    let targets = nth_mut(&mut output, row, shape.channels);
                    targets.iter_mut().zip(values).for_each(|(target, value)| *target = value as f32);
                }
            },
        );
    }
}

pub fn delta_net(net: &DeltaNet) {
    let shape = net.shape;
    let used = shape.matrix_words() + shape.convolution().history() * shape.channels();
    for chain in net.chains.read(&view::<u32>(net.tables)) {
        with_state(net.state, &chain, [shape.state_words(), used], |state| {
            let (matrices, history) = state.split_at_mut(shape.matrix_words() as usize);
            walk(net, &chain, matrices, history);
        });
    }
}

fn walk(net: &DeltaNet, chain: &Chain, matrices: &mut [f64], history: &mut [f64]) {
    let shape = net.shape;
    let [input, decay, strength, vectors] =
        [net.input, net.decay, net.strength, net.vectors].map(view::<f32>);
    let mut output = view_mut::<f32>(net.output);
    for &row in &chain.rows {
        let convolved = convolve(
            shape.convolution(),
            &vectors[net.taps_at as usize..],
            history,
            nth(&input, row, shape.channels()),
        );
        let (queries_and_keys, values) = convolved.split_at(2 * (shape.key_heads * shape.key_width) as usize);
        for head in 0..shape.value_heads {
            let key_head = head / shape.head_run() % shape.key_heads;
            let [query, key] = [0, shape.key_heads]
                .map(|first| unit_length(nth(queries_and_keys, first + key_head, shape.key_width)));
            let gate = row * shape.value_heads + head;
            let step = f64::from(decay[gate as usize] + vectors[(net.decay_bias_at + head) as usize]);
            let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
            let decay = (f64::from(vectors[(net.decay_rate_at + head) as usize]) * softplus).exp();
            let strength = sigmoid(strength[gate as usize].into());
            let matrix = nth_mut(matrices, head, shape.key_width * shape.value_width);
            let targets = nth_mut(&mut output, gate, shape.value_width);
            for (column, (target, value)) in
                targets.iter_mut().zip(nth(values, head, shape.value_width)).enumerate()
            {
                let place = |key: usize| (key / 4 * shape.value_width as usize + column) * 4 + key % 4;
                let mut entries = Vec::from_iter((0..key.len()).map(|key| decay * matrix[place(key)]));
                let delta = strength * (value - dot(&entries, &key));
                for (index, (entry, key)) in entries.iter_mut().zip(&key).enumerate() {
                    *entry += key * delta;
                    matrix[place(index)] = *entry;
                }
                *target = (dot(&entries, &query) / f64::from(shape.key_width).sqrt()) as f32;
            }
        }
    }
}

/// Also moves the history on by this input.
fn convolve(shape: ConvolutionShape, taps: &[f32], history: &mut [f64], input: &[f32]) -> Vec<f64> {
    let channels = input.len();
    let inputs = Vec::from_iter(history.iter().copied().chain(input.iter().copied().map(f64::from)));
    history.copy_from_slice(&inputs[channels..]);
    let convolved = taps.chunks(shape.taps as usize).take(channels).enumerate().map(|(channel, taps)| {
        let sum: f64 = taps
            .iter()
            .zip(inputs[channel..].iter().step_by(channels * shape.dilation as usize))
            .map(|(&tap, input)| f64::from(tap) * input)
            .sum();
        sum * sigmoid(sum)
    });
    convolved.collect()
}

fn unit_length(values: &[f64]) -> Vec<f64> {
    let length = (dot(values, values) + 1e-6).sqrt();
    values.iter().map(|value| value / length).collect()
}
