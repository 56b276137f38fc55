//! Binds each operation to its buffers, and has the back end run it.

use super::{
    batch::Chunk,
    executor::{Executor, StageCache},
};
use crate::{
    backend::{
        Kernel,
        kernel::{Gelu, LayerNorm, Map, Mix, MixRows, Product, RmsNorm, Rotary, Summarize, Words},
    },
    error::Result,
    program::{Op, Operand, RESIDUAL},
};

impl Executor<'_> {
    pub fn run(&mut self, op: &Op, chunk: &Chunk, cache: &StageCache) -> Result<()> {
        let Self { planner, scratch, .. } = *self;
        let program = &*planner.program;
        let buffer = |activation| scratch.activation(activation, chunk.index);
        let rows = chunk.rows;
        match *op {
            Op::Norm { input, output, weight, width, epsilon, combine, weight_per_group } => {
                let groups = program.width(output) / width;
                self.backend.run(Kernel::RmsNorm(RmsNorm {
                    input: buffer(input),
                    input_stride: program.width(input) / groups,
                    output: buffer(output),
                    weight: weight.map(|weight| self.vector(weight)),
                    weight_per_group,
                    rows,
                    groups,
                    width,
                    epsilon,
                    combine,
                }))
            }
            Op::LayerNorm { input, output, weight, bias, epsilon } => {
                self.backend.run(Kernel::LayerNorm(LayerNorm {
                    input: buffer(input),
                    output: buffer(output),
                    weight: self.vector(weight),
                    bias_at: self.vector(bias).at,
                    rows,
                    width: program.width(output),
                    epsilon,
                }))
            }
            Op::Gelu { values, is_exact } => self.backend.run(Kernel::Gelu(Gelu {
                values: buffer(values),
                rows,
                width: program.width(values),
                is_exact,
            })),
            Op::Linear { input, output, matrix, bias, combine, groups } => {
                let stored = &planner.weights.matrices[matrix.0];
                let tokens = rows / (groups * stored.cols / program.width(input));
                let bias = bias.map(|bias| self.vector(bias));
                let is_held = self.plan.holds.is_some() && chunk.index.is_some();
                self.streamers.dense.visit(self.backend, matrix, is_held, |backend, tile| {
                    let plain = Product::plain(tile, buffer(input), tokens, buffer(output), stored.rows);
                    backend.run(Kernel::Product(Product { bias, combine, groups, ..plain }))
                })
            }
            Op::Map { input, output, mapping } => {
                let (input, input_width) = match input {
                    Operand::Rows(input) => {
                        (Some(Words { buffer: buffer(input), at: 0 }), program.width(input))
                    }
                    Operand::Vector(vector) => (Some(self.vector(vector)), 0),
                    Operand::Output => (None, program.width(output)),
                };
                let output_width = program.width(output);
                self.backend.run(Kernel::Map(Map {
                    mapping,
                    input,
                    input_width,
                    output: buffer(output),
                    output_width,
                    rows,
                }))
            }
            Op::AddGated { input, gate, output } => self.backend.run(Kernel::MixRows(MixRows {
                mix: Mix::Gated,
                table: Words { buffer: buffer(gate), at: 0 },
                input: buffer(input),
                output: buffer(output),
                first: 0,
                rows,
                width: program.width(output),
            })),
            Op::Rotate { queries, keys, head_width, pairing, rope } => {
                self.backend.run(Kernel::Rotary(Rotary {
                    queries: buffer(queries),
                    keys: keys.map(buffer),
                    cos_sin: Words { buffer: &scratch.tables, at: chunk.cos_sin_at[rope.0] },
                    rows,
                    query_heads: program.width(queries) / head_width,
                    key_heads: keys.map_or(0, |keys| program.width(keys) / head_width),
                    head_width,
                    pairs: program.ropes[rope.0].frequencies.len() as u32,
                    pairing,
                }))
            }
            Op::Store { shape, .. } | Op::Select { shape, .. } | Op::Attend { shape, .. } => {
                self.attention(op, shape, chunk, cache)
            }
            Op::DeltaNet { output, convolved: spare, .. } | Op::Convolve { output, spare, .. } => {
                self.recur(op, [output, spare], chunk, cache)
            }
        }
    }

    /// Gathers these rows of the pass, and runs the head on them.
    pub fn head(&mut self, selected: &[u32]) -> Result<()> {
        let Self { planner, scratch, .. } = *self;
        let program = &*planner.program;
        let chunk_rows = self.plan.capacity.chunk_rows;
        let mut offset = 0;
        for run in selected.chunk_by(|&a, &b| a + 1 == b && b % chunk_rows != 0) {
            let source = scratch.activation(RESIDUAL, Some((run[0] / chunk_rows) as usize));
            let start = self.row_bytes(RESIDUAL, run[0] % chunk_rows);
            let bytes = self.row_bytes(RESIDUAL, run.len() as u32);
            self.backend.copy(source, start..start + bytes, scratch.activation(RESIDUAL, None), offset);
            offset += bytes;
        }
        let chunk = Chunk { rows: selected.len() as u32, ..Chunk::default() };
        program.head.ops.iter().try_for_each(|op| self.run(op, &chunk, &StageCache::default()))?;
        self.backend.run(Kernel::Summarize(Summarize {
            logits: scratch.activation(program.logits, None),
            rows: chunk.rows,
            width: program.vocabulary(),
            summaries: &scratch.summaries,
            candidates: &scratch.candidates,
        }))
    }
}
