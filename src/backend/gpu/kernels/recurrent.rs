//! Causal convolutions, and Gated DeltaNet.

use crate::{
    backend::{
        gpu::{
            buffer::Bind,
            commands::{Commands, Dispatch},
            variant::Variant,
        },
        kernel::{Convolution, DeltaNet, Words},
        tables::ChainTable,
    },
    error::Result,
    program::ConvolutionShape,
};

pub fn convolution_variant(shape: &ConvolutionShape) -> Variant {
    Variant::new("causal_conv.wgsl", &[("TAPS", shape.taps), ("DILATION", shape.dilation)])
}

pub fn convolution(commands: &mut Commands, kernel: &Convolution) -> Result<()> {
    convolve_within(commands, kernel, kernel.shape.state_words(), 0)
}

/// The past inputs lie from `history_at` in states of `unit_words`.
fn convolve_within(
    commands: &mut Commands,
    kernel: &Convolution,
    unit_words: u32,
    history_at: u32,
) -> Result<()> {
    let Convolution { shape, taps, .. } = *kernel;
    let ChainTable { chains_at, chains, steps } = *kernel.chains;
    for segment in kernel.state {
        commands.dispatch(Dispatch {
            variant: &convolution_variant(&shape),
            parameters: &[
                chains_at,
                segment.first_unit,
                segment.units,
                unit_words,
                history_at,
                shape.channels,
                taps.at,
            ],
            bindings: &[
                kernel.tables.read(),
                kernel.input.read(),
                taps.buffer.read(),
                segment.buffer.write(),
                kernel.output.write(),
            ],
            workgroups: [shape.channels.div_ceil(64), chains, 1],
            work: u64::from(steps) * u64::from(shape.channels * shape.taps),
        })?;
    }
    Ok(())
}

pub fn delta_net(commands: &mut Commands, net: &DeltaNet) -> Result<()> {
    let shape = net.shape;
    let ChainTable { chains_at, chains, steps } = *net.chains;
    let tables = net.tables.read();
    let vectors = net.vectors.read();
    let convolution = Convolution {
        shape: shape.convolution(),
        tables: net.tables,
        chains: net.chains,
        state: net.state,
        input: net.input,
        output: net.convolved,
        taps: Words { buffer: net.vectors, at: net.taps_at },
    };
    convolve_within(commands, &convolution, shape.state_words(), shape.matrix_words())?;
    for segment in net.state {
        let common = [chains_at, segment.first_unit, segment.units, shape.state_words()];
        let state = segment.buffer.write();
        let own = [
            shape.key_heads,
            shape.value_heads,
            shape.value_width,
            net.decay_rate_at,
            net.decay_bias_at,
            shape.head_run(),
        ];
        let decay = net.decay.read();
        let strength = net.strength.read();
        commands.dispatch(Dispatch {
            variant: &Variant::new("delta_rule.wgsl", &[("KEY_QUADS", shape.key_width / 4)]),
            parameters: &[&common[..], &own].concat(),
            bindings: &[tables, net.convolved.read(), decay, strength, vectors, state, net.output.write()],
            workgroups: [shape.value_width.div_ceil(64), shape.value_heads, chains],
            work: 6 * u64::from(steps) * u64::from(shape.matrix_words()),
        })?;
    }
    Ok(())
}
