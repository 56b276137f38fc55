//! Gated DeltaNet's two kernels.

use crate::{
    backend::{
        gpu::{
            buffer::Bind,
            commands::{Commands, Dispatch},
            variant::Variant,
        },
        kernel::DeltaNet,
        tables::ChainTable,
    },
    error::Result,
};

pub fn delta_net(commands: &mut Commands, net: &DeltaNet) -> Result<()> {
    let shape = net.shape;
    let ChainTable { chains_at, chains, steps } = *net.chains;
    let tables = net.tables.read();
    let vectors = net.vectors.read();
    for segment in net.state {
        let common = [chains_at, segment.first_unit, segment.units, shape.state_words()];
        let state = segment.buffer.write();
        commands.dispatch(Dispatch {
            variant: &Variant::new("causal_conv.wgsl", &[("TAPS", shape.taps)]),
            parameters: &[&common[..], &[shape.matrix_words(), shape.channels(), net.taps_at]].concat(),
            bindings: &[tables, net.input.read(), vectors, state, net.convolved.write()],
            workgroups: [shape.channels().div_ceil(64), chains, 1],
            work: u64::from(steps) * u64::from(shape.channels() * shape.taps),
        })?;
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
