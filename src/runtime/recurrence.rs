//! Binds the recurrent operations, and keeps what their drafted rows will need.

use super::{
    batch::Chunk,
    executor::{Executor, StageCache},
};
use crate::{
    backend::{
        Buffer, Kernel,
        kernel::{Convolution, DeltaNet},
        tables::ChainTable,
    },
    error::Result,
    program::{ActivationId, Op},
};

impl Executor<'_> {
    pub fn recur(
        &mut self,
        op: &Op,
        [output, spare]: [ActivationId; 2],
        chunk: &Chunk,
        cache: &StageCache,
    ) -> Result<()> {
        let inputs = op.recurrent_inputs();
        if !chunk.drafted.is_empty() {
            self.keep_draft_inputs(&inputs, chunk, cache.stage);
            self.replay(op, &chunk.draft_chains[cache.pool], cache)?;
            self.move_draft_outputs(output, spare, chunk);
        }
        let inputs = Vec::from_iter(inputs.iter().map(|&input| self.scratch.activation(input, None)));
        self.walk(op, &inputs, &chunk.chains[cache.pool], cache)
    }

    /// A drafted row changes no state. If it is accepted, its inputs are replayed.
    fn keep_draft_inputs(&mut self, inputs: &[ActivationId], chunk: &Chunk, stage: usize) {
        for (&input, kept) in inputs.iter().zip(&self.scratch.draft_inputs[stage]) {
            let bytes = self.row_bytes(input, chunk.drafted.len() as u32);
            let offset = self.row_bytes(input, chunk.drafted.start);
            self.backend.copy(self.scratch.activation(input, None), 0..bytes, kept, offset);
        }
    }

    /// From their places among all drafted rows to those in the chunk, by way of `spare`.
    fn move_draft_outputs(&mut self, output: ActivationId, spare: ActivationId, chunk: &Chunk) {
        let [start, end] = [chunk.drafted.start, chunk.drafted.end].map(|row| self.row_bytes(output, row));
        let [output, spare] = [output, spare].map(|activation| self.scratch.activation(activation, None));
        if start > 0 {
            self.backend.copy(output, start..end, spare, 0);
            self.backend.copy(spare, 0..end - start, output, 0);
        }
    }

    /// Runs a recurrent operation along chains of drafted rows. Any other has nothing to replay.
    pub fn replay(&mut self, op: &Op, chains: &ChainTable, cache: &StageCache) -> Result<()> {
        self.walk(op, &Vec::from_iter(&self.scratch.draft_inputs[cache.stage]), chains, cache)
    }

    fn walk(&mut self, op: &Op, inputs: &[&Buffer], chains: &ChainTable, cache: &StageCache) -> Result<()> {
        let scratch = self.scratch;
        let buffer = |activation| scratch.activation(activation, None);
        match (op, inputs) {
            _ if chains.chains == 0 => Ok(()),
            (
                &Op::DeltaNet { convolved, output, taps, decay_rate, decay_bias, shape, .. },
                &[input, decay, strength],
            ) => self.backend.run(Kernel::DeltaNet(DeltaNet {
                shape,
                tables: &scratch.tables,
                chains,
                state: &cache.segments,
                input,
                convolved: buffer(convolved),
                decay,
                strength,
                output: buffer(output),
                vectors: self.vectors,
                taps_at: self.vector(taps).at,
                decay_rate_at: self.vector(decay_rate).at,
                decay_bias_at: self.vector(decay_bias).at,
            })),
            (&Op::Convolve { output, taps, shape, .. }, &[input]) => {
                self.backend.run(Kernel::Convolution(Convolution {
                    shape,
                    tables: &scratch.tables,
                    chains,
                    state: &cache.segments,
                    input,
                    output: buffer(output),
                    taps: self.vector(taps),
                }))
            }
            _ => Ok(()),
        }
    }
}
