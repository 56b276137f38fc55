//! Cases for the recurrent kernels: their output, and the state that they leave.

use super::case::{Case, Harness};
use crate::{
    backend::{
        Kernel,
        kernel::{Convolution, DeltaNet, Segment, Words},
        tables::{Chain, ChainTable},
    },
    error::Result,
    program::{ConvolutionShape, DeltaShape},
};

/// A sequence for each length. If `varied`, the first is fresh and the second leaves its state alone.
fn chains(lengths: &[u32], varied: bool) -> (Vec<u32>, ChainTable) {
    let mut rows = 0;
    let mut chains = Vec::new();
    for (length, unit) in lengths.iter().zip(0..) {
        chains.push(Chain {
            unit,
            rows: (rows..rows + length).collect(),
            fresh: varied && unit == 0,
            commit: !varied || unit != 1,
        });
        rows += length;
    }
    let mut tables = Vec::new();
    let chain_table = ChainTable::append(&mut tables, &chains);
    (tables, chain_table)
}

pub fn convolution(harness: &mut Harness, shape: ConvolutionShape, lengths: &[u32]) -> Result<Case> {
    let (tables, chain_table) = chains(lengths, true);
    let (rows, units) = (chain_table.steps, lengths.len() as u32);
    let arrays = vec![
        harness.noise(rows * shape.channels)?,
        harness.noise(units * shape.state_words())?,
        harness.array(&tables)?,
        harness.noise(rows * shape.channels)?,
        harness.noise(1 + shape.channels * shape.taps)?,
    ];
    let case =
        Case::new(format!("convolution {} rows={rows}", shape.channels), arrays, move |backend, buffers| {
            backend.run(Kernel::Convolution(Convolution {
                shape,
                output: &buffers[0],
                state: &[Segment { buffer: buffers[1].clone(), first_unit: 0, units }],
                tables: &buffers[2],
                chains: &chain_table,
                input: &buffers[3],
                taps: Words { buffer: &buffers[4], at: 1 },
            }))
        });
    Ok(Case { outputs: 2, ..case })
}

pub fn delta_net(harness: &mut Harness, shape: DeltaShape, lengths: &[u32], varied: bool) -> Result<Case> {
    let (tables, chain_table) = chains(lengths, varied);
    let (rows, units) = (chain_table.steps, lengths.len() as u32);
    let heads = shape.value_heads;
    let tap_words = shape.channels() * shape.taps;
    let mut vectors = harness.random.values(tap_words + 2 * heads);
    vectors[tap_words as usize..][..heads as usize].iter_mut().for_each(|rate| *rate = -rate.abs());
    let arrays = vec![
        harness.noise(rows * heads * shape.value_width)?,
        harness.noise(units * shape.state_words())?,
        harness.array(&tables)?,
        harness.noise(rows * shape.channels())?,
        harness.noise(rows * shape.channels())?,
        harness.noise(rows * heads)?,
        harness.noise(rows * heads)?,
        harness.array(&vectors)?,
    ];
    let name = format!("delta-net {heads}x{}x{} rows={rows}", shape.key_width, shape.value_width);
    let case = Case::new(name, arrays, move |backend, buffers| {
        backend.run(Kernel::DeltaNet(DeltaNet {
            shape,
            output: &buffers[0],
            state: &[Segment { buffer: buffers[1].clone(), first_unit: 0, units }],
            tables: &buffers[2],
            chains: &chain_table,
            input: &buffers[3],
            convolved: &buffers[4],
            decay: &buffers[5],
            strength: &buffers[6],
            vectors: &buffers[7],
            taps_at: 0,
            decay_rate_at: tap_words,
            decay_bias_at: tap_words + heads,
        }))
    });
    Ok(Case {
        outputs: 2,
        bytes: 8 * u64::from(units * shape.state_words()) + 12 * u64::from(rows * shape.channels()),
        flops: 7 * u64::from(rows) * u64::from(shape.matrix_words()),
        ..case
    })
}
