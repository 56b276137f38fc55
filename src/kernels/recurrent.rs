//! Gated DeltaNet's two kernels, and the table of chains that they walk.

use super::Segment;
use crate::{
    error::Result,
    gpu::{Buffer, Commands, Dispatch, Variant},
    program::DeltaShape,
};

/// Rows that follow one another in one sequence.
#[derive(Clone, Debug)]
pub struct Chain {
    /// Which state is the sequence's.
    pub unit: u32,
    pub rows: Vec<u32>,
    /// The sequence starts here, whatever its state holds.
    pub fresh: bool,
    /// The state moves on to the chain's end.
    pub commit: bool,
}

/// Where one chunk's chains are described in the tables.
#[derive(Clone, Debug, Default)]
pub struct ChainTable {
    chains_at: u32,
    chains: u32,
    steps: u32,
}

impl ChainTable {
    /// The most words that a row adds to the tables, if it lies on one chain.
    pub const ROW_WORDS: u64 = 5;

    /// The layout is shaders/common/chains.wgsl's.
    pub fn append(tables: &mut Vec<u32>, chains: &[Chain]) -> Self {
        let chains_at = tables.len() as u32;
        let first_row_at = chains_at + 4 * chains.len() as u32;
        let mut steps = 0;
        for chain in chains {
            let flags = u32::from(chain.fresh) | u32::from(chain.commit) << 1;
            tables.extend([chain.unit, first_row_at + steps, chain.rows.len() as u32, flags]);
            steps += chain.rows.len() as u32;
        }
        tables.extend(chains.iter().flat_map(|chain| &chain.rows));
        Self { chains_at, chains: chains.len() as u32, steps }
    }
}

pub struct DeltaNet<'a> {
    pub shape: DeltaShape,
    pub tables: &'a Buffer,
    pub chains: &'a ChainTable,
    pub state: &'a [Segment<'a>],
    pub input: &'a Buffer,
    pub convolved: &'a Buffer,
    pub decay: &'a Buffer,
    pub strength: &'a Buffer,
    pub output: &'a Buffer,
    pub vectors: &'a Buffer,
    pub taps_at: u32,
    pub decay_rate_at: u32,
    pub decay_bias_at: u32,
}

impl DeltaNet<'_> {
    pub fn record(&self, commands: &mut Commands) -> Result<()> {
        let shape = self.shape;
        let ChainTable { chains_at, chains, steps } = *self.chains;
        let tables = self.tables.read();
        let vectors = self.vectors.read();
        for segment in self.state {
            let common = [chains_at, segment.first_unit, segment.units, shape.state_words()];
            let state = segment.buffer.write();
            commands.dispatch(Dispatch {
                variant: &Variant::new("causal_conv.wgsl", &[("TAPS", shape.taps)]),
                parameters: &[&common[..], &[shape.matrix_words(), shape.channels(), self.taps_at]].concat(),
                bindings: &[tables, self.input.read(), vectors, state, self.convolved.write()],
                workgroups: [shape.channels().div_ceil(64), chains, 1],
                work: u64::from(steps) * u64::from(shape.channels() * shape.taps),
            })?;
            let own = [
                shape.key_heads,
                shape.value_heads,
                shape.value_width,
                self.decay_rate_at,
                self.decay_bias_at,
            ];
            let decay = self.decay.read();
            let strength = self.strength.read();
            commands.dispatch(Dispatch {
                variant: &Variant::new("delta_rule.wgsl", &[("KEY_QUADS", shape.key_width / 4)]),
                parameters: &[&common[..], &own].concat(),
                bindings: &[
                    tables,
                    self.convolved.read(),
                    decay,
                    strength,
                    vectors,
                    state,
                    self.output.write(),
                ],
                workgroups: [shape.value_width.div_ceil(64), shape.value_heads, chains],
                work: 6 * u64::from(steps) * u64::from(shape.matrix_words()),
            })?;
        }
        Ok(())
    }
}
