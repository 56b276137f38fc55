//! Runs a stage's experts on one processor.
//!
//! A few rows over resident experts stay on the device. Otherwise the host reads the rows' choices,
//! and groups the rows by expert. Either way a row adds its experts in the order of their numbers,
//! so what is cached changes no sum.

use super::{
    batch::Chunk,
    directory::Directory,
    executor::{Executor, StageCache},
};
use crate::{
    backend::{
        Kernel, Read,
        kernel::{Choice, Mix, MixRows, Product, Route, RoutedProduct, Words},
    },
    error::{Error, Result},
    program::{ActivationId, Op, Routed},
    weights::ExpertCache,
};

/// One row's visit to one expert.
#[derive(Clone, Copy)]
pub struct Visit {
    pub expert: usize,
    pub chunk: usize,
    pub row: u32,
    pub weight: f32,
}

impl Executor<'_> {
    /// Gives the count of rows.
    pub fn choose_experts(&mut self, routed: &Routed, chunks: &[Chunk]) -> Result<u32> {
        let mut rows = 0;
        for chunk in chunks {
            self.backend.run(Kernel::Route(Route {
                scores: self.scratch.activation(routed.router.scores, chunk.index),
                choices: Words { buffer: &self.scratch.routes, at: 2 * rows * routed.router.chosen },
                rows: chunk.rows,
                experts: routed.router.count,
                chosen: routed.router.chosen,
                gating: routed.router.gating,
                vectors: self.vectors,
                choice_bias_at: routed.router.choice_bias.map(|bias| self.vector(bias).at),
                factors_at: routed.router.factors.map(|factors| self.vector(factors).at),
            }))?;
            rows += chunk.rows;
        }
        Ok(rows)
    }

    /// Says whether it could.
    pub fn run_on_device(
        &mut self,
        directory: &mut Directory,
        cache: &mut ExpertCache,
        routed: &Routed,
        rows: u32,
    ) -> Result<bool> {
        if routed.router.chosen > self.plan.capacity.chunk_rows {
            return Ok(false);
        }
        directory.load(
            self.backend,
            cache,
            &mut self.streamers.experts,
            &self.plan.experts.buckets,
            routed,
        )?;
        let Some(parts) = directory.layer(routed) else { return Ok(false) };
        let scratch = self.scratch;
        let buffer = |activation| scratch.activation(activation, Some(0));
        // The experts' scratch has a chunk's rows.
        let step = self.plan.capacity.chunk_rows / routed.router.chosen;
        for first in (0..rows).step_by(step as usize) {
            let count = step.min(rows - first);
            let choices = Words { buffer: &scratch.routes, at: 2 * first * routed.router.chosen };
            for op in &routed.ops {
                let &Op::Linear { input, output, matrix, bias, combine, .. } = op else {
                    self.run_on_routes(op, count * routed.router.chosen)?;
                    continue;
                };
                let is_by_row = input == routed.input;
                self.backend.run(Kernel::RoutedProduct(RoutedProduct {
                    matrices: &parts[matrix.0],
                    bias: bias.map(|bias| self.vector(bias)),
                    directory: &directory.buffer,
                    choices,
                    routes: count * routed.router.chosen,
                    input: buffer(input),
                    first_input: if is_by_row { first } else { 0 },
                    routes_per_input: if is_by_row { routed.router.chosen } else { 1 },
                    output: buffer(output),
                    combine,
                }))?;
            }
            self.backend.run(Kernel::MixRows(MixRows {
                mix: Mix::Sum { chosen: routed.router.chosen },
                table: choices,
                input: buffer(routed.output),
                output: buffer(routed.sum),
                first,
                rows: count,
                width: self.planner.program.width(routed.sum),
            }))?;
        }
        let tiles = routed.matrices(0).flat_map(|matrix| self.plan.experts.buckets.tiles_of(matrix));
        let bytes = u64::from(rows * routed.router.chosen)
            * tiles.map(|tile| tile.layout.stored_bytes()).sum::<u64>();
        self.backend.monitor().trace.count(|counts| {
            counts.expert_bytes += bytes;
            counts.expert_vram_bytes += bytes;
        });
        Ok(true)
    }

    /// One of an expert's operations that is no product.
    fn run_on_routes(&mut self, op: &Op, routes: u32) -> Result<()> {
        self.run(op, &Chunk { rows: routes, ..Chunk::default() }, &StageCache::default())
    }

    /// Sorted by expert, then by row. The same wait fills `inputs` with the rows' own.
    pub fn read_visits(&mut self, routed: &Routed, rows: u32, inputs: &mut [f32]) -> Result<Vec<Visit>> {
        let chunk_rows = self.plan.capacity.chunk_rows;
        let mut choices = vec![Choice::default(); (rows * routed.router.chosen) as usize];
        let chunks = inputs.chunks_mut((chunk_rows * self.planner.program.width(routed.input)) as usize);
        let reads = chunks
            .enumerate()
            .map(|(chunk, rows)| Read::items(self.scratch.activation(routed.input, Some(chunk)), 0, rows));
        self.backend.read(&mut Vec::from_iter(reads.chain([Read::items(
            &self.scratch.routes,
            0,
            &mut choices,
        )])))?;
        if !choices.iter().all(|choice| choice.weight.is_finite() && choice.expert < routed.router.count) {
            return Err(Error::NonFiniteLogits);
        }
        let visit = |(choice, route): (&Choice, u32)| Visit {
            expert: choice.expert as usize,
            chunk: (route / routed.router.chosen / chunk_rows) as usize,
            row: route / routed.router.chosen % chunk_rows,
            weight: choice.weight,
        };
        let mut visits = Vec::from_iter(choices.iter().zip(0..).map(visit));
        visits.sort_by_key(|visit| visit.expert);
        Ok(visits)
    }

    pub fn expert_buckets(&self, routed: &Routed, visits: &[Visit]) -> Vec<usize> {
        let experts =
            visits.chunk_by(|a, b| a.expert == b.expert).map(|visits| routed.matrices(visits[0].expert));
        experts.flat_map(|matrices| self.plan.experts.buckets.spanning(matrices)).collect()
    }

    /// `batch` starts at the `first` visit in the table.
    pub fn mix(
        &mut self,
        mix: Mix,
        [from, to]: [ActivationId; 2],
        batch: &[Visit],
        first: u32,
    ) -> Result<()> {
        let mut done = 0;
        for run in batch.chunk_by(|a, b| a.chunk == b.chunk) {
            self.backend.run(Kernel::MixRows(MixRows {
                mix,
                table: Words { buffer: &self.scratch.routes, at: 2 * (first + done) },
                input: self.scratch.activation(from, Some(run[0].chunk)),
                output: self.scratch.activation(to, Some(run[0].chunk)),
                first: done,
                rows: run.len() as u32,
                width: self.planner.program.width(to),
            }))?;
            done += run.len() as u32;
        }
        Ok(())
    }
}

/// One processor's visits, which it runs an expert at a time.
pub struct Visits<'a> {
    routed: &'a Routed,
    chunks: &'a [Chunk],
    left: &'a [Visit],
    /// In the table, the first of those.
    first: u32,
    /// The sums are then those that the device would make by itself.
    is_sparse: bool,
}

impl<'a> Visits<'a> {
    /// The table holds `later` ones after these.
    pub fn begin(
        executor: &mut Executor,
        routed: &'a Routed,
        chunks: &'a [Chunk],
        visits: &'a [Visit],
        later: &[Visit],
        is_sparse: bool,
    ) -> Result<Self> {
        let table =
            Vec::from_iter(visits.iter().chain(later).flat_map(|visit| [visit.row, visit.weight.to_bits()]));
        executor.backend.write(&executor.scratch.routes, 0, bytemuck::cast_slice(&table))?;
        Ok(Self { routed, chunks, left: visits, first: 0, is_sparse })
    }

    pub fn finish(mut self, executor: &mut Executor) -> Result<()> {
        while self.run_next(executor)? {}
        Ok(())
    }

    /// Starts the experts whose weights have come, and waits for none.
    pub fn run_ready(&mut self, executor: &mut Executor) -> Result<()> {
        while let Some(next) = self.left.get(..1) {
            executor.streamers.experts.bring_early(executor.backend, 0..0)?;
            if !executor.streamers.experts.is_ready(executor.expert_buckets(self.routed, next)[0]) {
                break;
            }
            self.run_next(executor)?;
        }
        executor.backend.submit().map(drop)
    }

    /// Says whether there was one.
    pub fn run_next(&mut self, executor: &mut Executor) -> Result<bool> {
        let Some(visits) = self.left.chunk_by(|a, b| a.expert == b.expert).next() else { return Ok(false) };
        self.left = &self.left[visits.len()..];
        let Executor { plan, scratch, planner, .. } = *executor;
        let Self { routed, is_sparse, .. } = *self;
        let expert = visits[0].expert;
        let matrices = routed.matrices(expert);
        let chunk_rows = plan.capacity.chunk_rows as usize;
        let is_held = visits.len() > chunk_rows;
        if is_held {
            executor.streamers.experts.hold(executor.backend, plan.experts.buckets.spanning(matrices))?;
        }
        for batch in visits.chunks(chunk_rows) {
            let chunk = batch[0].chunk;
            let is_whole_chunk = batch.len() == self.chunks[chunk].rows as usize
                && batch.iter().all(|visit| visit.chunk == chunk);
            if !is_whole_chunk {
                executor.mix(Mix::Gather, [routed.input, routed.gathered], batch, self.first)?;
            }
            for op in &routed.ops {
                let &Op::Linear { input, output, matrix, bias, combine, .. } = op else {
                    executor.run_on_routes(op, batch.len() as u32)?;
                    continue;
                };
                let input = if input == routed.input && !is_whole_chunk { routed.gathered } else { input };
                let [source, target] =
                    [input, output].map(|activation| scratch.activation(activation, Some(chunk)));
                let width = planner.program.width(output);
                let bias = bias
                    .map(|bias| executor.vector(bias))
                    .map(|all| Words { at: all.at + expert as u32 * width, ..all });
                let matrix = routed.matrix(expert, matrix);
                executor.streamers.experts.visit(executor.backend, matrix, is_held, |backend, tile| {
                    let plain = Product::plain(tile, source, batch.len() as u32, target, width);
                    backend.run(Kernel::Product(Product {
                        bias,
                        combine,
                        is_token_by_token: is_sparse,
                        ..plain
                    }))
                })?;
            }
            executor.mix(Mix::Scatter, [routed.output, routed.sum], batch, self.first)?;
            self.first += batch.len() as u32;
        }
        Ok(true)
    }
}
