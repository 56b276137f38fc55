//! Turns each operation into kernel dispatches.

use super::{plan::Plan, rows::Chunk, weights::Weights, workspace::Workspace};
use crate::{
    error::Result,
    gpu::{Buffer, Commands},
    kernels::{
        Segment, Words,
        attention::Attention,
        gelu::gelu,
        logits,
        mix::{Mix, MixRows},
        norm::{LayerNorm, RmsNorm},
        product::Product,
        recurrent::{ChainTable, DeltaNet},
        rotary::Rotary,
        tuning::Tuning,
    },
    program::{Op, Program, RESIDUAL},
    stream::Streamer,
};

pub struct Recorder<'a> {
    pub commands: &'a mut Commands,
    pub streamer: &'a mut Streamer,
    pub experts: Option<&'a mut Streamer>,
    pub plan: &'a Plan,
    pub program: &'a Program,
    pub weights: &'a Weights,
    pub workspace: &'a Workspace,
    pub vectors: &'a Buffer,
    pub tuning: &'a Tuning,
}

impl Recorder<'_> {
    pub fn record(&mut self, op: &Op, chunk: &Chunk, stage: usize, memory: &[Segment]) -> Result<()> {
        let Self { plan, program, weights, workspace, vectors, .. } = *self;
        let buffer = |activation| workspace.activation(activation, chunk.index);
        let rows = chunk.rows;
        let tables = &workspace.tables;
        match *op {
            Op::Norm { input, output, weight, width, epsilon, combine, weight_per_group } => {
                let groups = program.width(output) / width;
                RmsNorm {
                    input: buffer(input),
                    input_stride: program.width(input) / groups,
                    output: buffer(output),
                    weight: Words { buffer: vectors, at: weights.vector_at(weight) },
                    weight_per_group,
                    rows,
                    groups,
                    width,
                    epsilon,
                    combine,
                }
                .record(self.commands)
            }
            Op::LayerNorm { input, output, weight, bias, epsilon } => LayerNorm {
                input: buffer(input),
                output: buffer(output),
                weight: Words { buffer: vectors, at: weights.vector_at(weight) },
                bias_at: weights.vector_at(bias),
                rows,
                width: program.width(output),
                epsilon,
            }
            .record(self.commands),
            Op::Gelu { values, is_exact } => {
                gelu(self.commands, buffer(values), rows, program.width(values), is_exact)
            }
            Op::Linear { input, output, matrix, bias, combine } => {
                let stored = &weights.matrices[matrix.0];
                let rows = rows / (stored.cols / program.width(input));
                let product = Product {
                    input: buffer(input),
                    tokens: rows,
                    output: buffer(output),
                    output_width: stored.rows,
                    vectors,
                    bias_at: bias.map(|bias| weights.vector_at(bias)),
                    combine,
                };
                let method = self.tuning.method(stored.format(), rows);
                let is_held = plan.holds.is_some() && chunk.index.is_some();
                self.streamer.visit(self.commands, matrix, is_held, |commands, tile| {
                    product.record(commands, method, tile)
                })
            }
            Op::AddGated { input, gate, output } => MixRows {
                mix: Mix::Gated,
                table: Words { buffer: buffer(gate), at: 0 },
                input: buffer(input),
                output: buffer(output),
                first: 0,
                rows,
                width: program.width(output),
            }
            .record(self.commands),
            Op::Rotate { queries, keys, head_width, pairing } => Rotary {
                queries: buffer(queries),
                keys: buffer(keys),
                turns: Words { buffer: tables, at: chunk.turns_at },
                rows,
                query_heads: program.width(queries) / head_width,
                key_heads: program.width(keys) / head_width,
                head_width,
                pairs: program.rope.frequencies.len() as u32,
                pairing,
            }
            .record(self.commands),
            Op::Attention { queries, keys, values, gates, output, shape, steps } => Attention {
                shape,
                tables,
                rows: &chunk.row_table,
                cache: memory,
                queries: buffer(queries),
                keys: buffer(keys),
                values: buffer(values),
                gates: gates.map(buffer),
                partials: &workspace.partials,
                output: buffer(output),
            }
            .record(self.commands, steps),
            Op::DeltaNet { input, decay, strength, convolved, output, .. } => {
                let Some(first_node) = chunk.first_node else {
                    return self.delta_net(op, &chunk.chain_table, None, memory);
                };
                let bytes = |activation, rows| 4 * u64::from(program.width(activation)) * u64::from(rows);
                for (source, kept) in
                    [input, decay, strength].into_iter().zip(&workspace.branch_inputs[stage])
                {
                    self.commands.copy(
                        buffer(source),
                        0..bytes(source, rows),
                        kept,
                        bytes(source, first_node),
                    );
                }
                self.delta_net(op, &chunk.chain_table, Some(stage), memory)?;
                if first_node > 0 {
                    // The outputs lie by node, and a buffer cannot be copied onto itself.
                    self.commands.copy(
                        buffer(output),
                        bytes(output, first_node)..bytes(output, first_node + rows),
                        buffer(convolved),
                        0,
                    );
                    self.commands.copy(buffer(convolved), 0..bytes(output, rows), buffer(output), 0);
                }
                Ok(())
            }
        }
    }

    /// With `branch_of`, the inputs are those that this stage kept for the branch's nodes.
    pub fn delta_net(
        &mut self,
        op: &Op,
        chains: &ChainTable,
        branch_of: Option<usize>,
        state: &[Segment],
    ) -> Result<()> {
        let Op::DeltaNet { input, convolved, decay, strength, output, taps, decay_rate, decay_bias, shape } =
            *op
        else {
            unreachable!("only a DeltaNet has chains")
        };
        let buffer = |activation| self.workspace.activation(activation, None);
        let [input, decay, strength] = match branch_of {
            Some(stage) => [0, 1, 2].map(|kept| &self.workspace.branch_inputs[stage][kept]),
            None => [input, decay, strength].map(buffer),
        };
        DeltaNet {
            shape,
            tables: &self.workspace.tables,
            chains,
            state,
            input,
            convolved: buffer(convolved),
            decay,
            strength,
            output: buffer(output),
            vectors: self.vectors,
            taps_at: self.weights.vector_at(taps),
            decay_rate_at: self.weights.vector_at(decay_rate),
            decay_bias_at: self.weights.vector_at(decay_bias),
        }
        .record(self.commands)
    }

    /// Gathers the selected rows and runs the head on them.
    pub fn head(&mut self, selected: &[u32]) -> Result<()> {
        let Self { program, workspace, .. } = *self;
        let chunk_rows = self.plan.capacity.chunk_rows;
        let row_bytes = 4 * u64::from(program.width(RESIDUAL));
        let gathered = workspace.activation(RESIDUAL, None);
        let mut offset = 0;
        for run in selected.chunk_by(|&a, &b| a + 1 == b && b % chunk_rows != 0) {
            let source = workspace.activation(RESIDUAL, Some((run[0] / chunk_rows) as usize));
            let start = u64::from(run[0] % chunk_rows) * row_bytes;
            let bytes = run.len() as u64 * row_bytes;
            self.commands.copy(source, start..start + bytes, gathered, offset);
            offset += bytes;
        }
        let chunk = Chunk { rows: selected.len() as u32, ..Chunk::default() };
        program.head.ops.iter().try_for_each(|op| self.record(op, &chunk, program.stages.len(), &[]))?;
        let logits = workspace.activation(program.logits, None);
        logits::summarize(
            self.commands,
            logits,
            chunk.rows,
            program.vocabulary(),
            &workspace.summaries,
            &workspace.candidates,
        )
    }
}
