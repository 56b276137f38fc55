//! Binds each operation to its buffers, and has the back end run it.

use std::ops::Range;

use super::batch::Chunk;
use crate::{
    backend::{
        Backend, Buffer, Kernel,
        kernel::{
            Attention, CacheStore, DeltaNet, Gelu, LayerNorm, Mix, MixRows, PagedCache, Product, RmsNorm,
            Rotary, Segment, Summarize, Words,
        },
        tables::ChainTable,
    },
    error::Result,
    plan::{Plan, Planner, Scratch},
    program::{ActivationId, Op, RESIDUAL, Steps, VectorId},
    weights::Streamers,
};

/// A stage, and its part of the cache on the device.
#[derive(Default)]
pub struct StageCache {
    pub stage: usize,
    pub pool: usize,
    pub segments: Vec<Segment>,
}

/// All that running an operation on one processor takes.
pub struct Executor<'a> {
    pub backend: &'a mut dyn Backend,
    pub streamers: &'a mut Streamers,
    pub planner: &'a Planner,
    pub plan: &'a Plan,
    pub scratch: &'a Scratch<Buffer>,
    /// Norms, biases and the like.
    pub vectors: &'a Buffer,
}

impl<'a> Executor<'a> {
    fn vector(&self, vector: VectorId) -> Words<'a> {
        Words { buffer: self.vectors, at: self.planner.weights.vector_at(vector) }
    }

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
                    weight: self.vector(weight),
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
            Op::Linear { input, output, matrix, bias, combine } => {
                let stored = &planner.weights.matrices[matrix.0];
                let tokens = rows / (stored.cols / program.width(input));
                let bias = bias.map(|bias| self.vector(bias));
                let is_held = self.plan.holds.is_some() && chunk.index.is_some();
                self.streamers.dense.visit(self.backend, matrix, is_held, |backend, tile| {
                    let plain = Product::plain(tile, buffer(input), tokens, buffer(output), stored.rows);
                    backend.run(Kernel::Product(Product { bias, combine, ..plain }))
                })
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
                    keys: buffer(keys),
                    cos_sin: Words { buffer: &scratch.tables, at: chunk.cos_sin_at[rope.0] },
                    rows,
                    query_heads: program.width(queries) / head_width,
                    key_heads: program.width(keys) / head_width,
                    head_width,
                    pairs: program.ropes[rope.0].frequencies.len() as u32,
                    pairing,
                }))
            }
            Op::Attention { queries, keys, values, gates, output, shape, steps } => {
                let (_, rows) =
                    chunk.row_tables.iter().find(|table| table.0 == shape).expect("each shape has one");
                let cache = PagedCache {
                    shape,
                    cache_type: planner.cache.cache_type,
                    tables: &scratch.tables,
                    rows,
                    segments: &cache.segments,
                };
                if steps != Steps::Attend {
                    self.backend.run(Kernel::CacheStore(CacheStore {
                        cache,
                        keys: buffer(keys),
                        values: buffer(values),
                    }))?;
                }
                if steps != Steps::Store {
                    let attention = Attention {
                        cache,
                        queries: buffer(queries),
                        gates: gates.map(buffer),
                        scratch: &scratch.partials,
                        output: buffer(output),
                    };
                    self.backend.run(Kernel::Attention(attention))?;
                }
                Ok(())
            }
            Op::DeltaNet { input, decay, strength, convolved, output, .. } => {
                let inputs = [input, decay, strength];
                if !chunk.drafted.is_empty() {
                    self.keep_draft_inputs(inputs, chunk, cache.stage);
                    self.replay(op, &chunk.draft_chains[cache.pool], cache)?;
                    self.move_draft_outputs(output, convolved, chunk);
                }
                self.delta_net(op, inputs.map(buffer), &chunk.chains[cache.pool], cache)
            }
        }
    }

    /// The head's are the last.
    pub fn stage_buckets(&self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let buckets = &self.plan.dense.buckets;
        self.planner.program.stages_and_head().map(|stage| buckets.spanning(stage.matrices()))
    }

    pub fn row_bytes(&self, activation: ActivationId, rows: u32) -> u64 {
        4 * u64::from(self.planner.program.width(activation)) * u64::from(rows)
    }

    /// A drafted row changes no state. If it is accepted, its inputs are replayed.
    fn keep_draft_inputs(&mut self, inputs: [ActivationId; 3], chunk: &Chunk, stage: usize) {
        for (input, kept) in inputs.into_iter().zip(&self.scratch.draft_inputs[stage]) {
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
        match &self.scratch.draft_inputs[cache.stage][..] {
            [input, decay, strength] => self.delta_net(op, [input, decay, strength], chains, cache),
            _ => Ok(()),
        }
    }

    fn delta_net(
        &mut self,
        op: &Op,
        [input, decay, strength]: [&Buffer; 3],
        chains: &ChainTable,
        cache: &StageCache,
    ) -> Result<()> {
        let (Op::DeltaNet { convolved, output, taps, decay_rate, decay_bias, shape, .. }, 1..) =
            (op, chains.chains)
        else {
            return Ok(());
        };
        self.backend.run(Kernel::DeltaNet(DeltaNet {
            shape: *shape,
            tables: &self.scratch.tables,
            chains,
            state: &cache.segments,
            input,
            convolved: self.scratch.activation(*convolved, None),
            decay,
            strength,
            output: self.scratch.activation(*output, None),
            vectors: self.vectors,
            taps_at: self.vector(*taps).at,
            decay_rate_at: self.vector(*decay_rate).at,
            decay_bias_at: self.vector(*decay_bias).at,
        }))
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
