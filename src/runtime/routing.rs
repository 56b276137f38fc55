//! Runs a stage's experts.
//!
//! A few rows over resident experts stay on the device. Otherwise the host reads the rows' choices,
//! and groups the rows by expert. Either way a row adds its experts in the order of their numbers,
//! so what is cached changes no sum.

use super::{batch::Chunk, ops::Executor};
use crate::{
    backend::{
        Kernel, Read,
        kernel::{Choice, Mix, MixRows, Product, Route, RoutedProduct, Words},
    },
    error::{Error, Result},
    program::{ActivationId, Combine, RESIDUAL, Routed},
};

/// One row's visit to one expert.
#[derive(Clone, Copy)]
struct Visit {
    expert: usize,
    chunk: usize,
    row: u32,
    weight: f32,
}

/// The input, the output and how they meet, for each of an expert's matrices.
fn steps(routed: &Routed, input: ActivationId) -> [(ActivationId, ActivationId, Combine); Routed::MATRICES] {
    [
        (input, routed.inner, Combine::Replace),
        (input, routed.inner, Combine::Gate),
        (routed.inner, routed.output, Combine::Replace),
    ]
}

impl Executor<'_> {
    pub fn route(&mut self, routed: &Routed, chunks: &[Chunk]) -> Result<()> {
        let mut rows = 0;
        for chunk in chunks {
            self.backend.run(Kernel::Route(Route {
                scores: self.scratch.activation(routed.scores, chunk.index),
                choices: Words { buffer: &self.scratch.routes, at: 2 * rows * routed.chosen },
                rows: chunk.rows,
                experts: routed.count,
                chosen: routed.chosen,
                renormalize: routed.renormalize,
            }))?;
            rows += chunk.rows;
        }
        let is_sparse = routed.is_sparse(rows);
        if is_sparse
            && chunks.len() == 1
            && routed.chosen <= self.plan.capacity.chunk_rows
            && self.run_on_device(routed, rows)?
        {
            return Ok(());
        }
        let visits = self.read_visits(routed, rows)?;
        self.run_grouped(routed, chunks, &visits, is_sparse)
    }

    /// Says whether it could.
    fn run_on_device(&mut self, routed: &Routed, rows: u32) -> Result<bool> {
        let Some(directory) = &mut self.directory else { return Ok(false) };
        directory.load(self.backend, &mut self.tiers.experts, &self.plan.experts.buckets, routed)?;
        let Some(parts) = directory.layer(routed) else { return Ok(false) };
        let buffer = |activation| self.scratch.activation(activation, Some(0));
        // The experts' scratch has a chunk's rows.
        let step = self.plan.capacity.chunk_rows / routed.chosen;
        for first in (0..rows).step_by(step as usize) {
            let count = step.min(rows - first);
            let choices = Words { buffer: &self.scratch.routes, at: 2 * first * routed.chosen };
            for (matrices, (input, output, combine)) in parts.iter().zip(steps(routed, routed.input)) {
                let is_by_row = input == routed.input;
                self.backend.run(Kernel::RoutedProduct(RoutedProduct {
                    matrices,
                    directory: &directory.buffer,
                    choices,
                    routes: count * routed.chosen,
                    input: buffer(input),
                    first_input: if is_by_row { first } else { 0 },
                    routes_per_input: if is_by_row { routed.chosen } else { 1 },
                    output: buffer(output),
                    combine,
                }))?;
            }
            self.backend.run(Kernel::MixRows(MixRows {
                mix: Mix::Sum { chosen: routed.chosen },
                table: choices,
                input: buffer(routed.output),
                output: buffer(RESIDUAL),
                first,
                rows: count,
                width: self.planner.program.width(RESIDUAL),
            }))?;
        }
        let tiles =
            routed.matrices(0).into_iter().flat_map(|matrix| self.plan.experts.buckets.tiles_of(matrix));
        let bytes =
            u64::from(rows * routed.chosen) * tiles.map(|tile| tile.layout.stored_bytes()).sum::<u64>();
        self.backend.monitor().trace.count(|counts| {
            counts.expert_bytes += bytes;
            counts.expert_vram_bytes += bytes;
        });
        Ok(true)
    }

    /// Sorted by expert, then by row.
    fn read_visits(&mut self, routed: &Routed, rows: u32) -> Result<Vec<Visit>> {
        let mut choices = vec![Choice::default(); (rows * routed.chosen) as usize];
        self.backend.read(&mut [Read::items(&self.scratch.routes, 0, &mut choices)])?;
        if !choices.iter().all(|choice| choice.weight.is_finite() && choice.expert < routed.count) {
            return Err(Error::NonFiniteLogits);
        }
        let chunk_rows = self.plan.capacity.chunk_rows;
        let visit = |(choice, route): (&Choice, u32)| Visit {
            expert: choice.expert as usize,
            chunk: (route / routed.chosen / chunk_rows) as usize,
            row: route / routed.chosen % chunk_rows,
            weight: choice.weight,
        };
        let mut visits = Vec::from_iter(choices.iter().zip(0..).map(visit));
        visits.sort_by_key(|visit| visit.expert);
        Ok(visits)
    }

    /// If the rows are `sparse`, the sums are those that the device would make by itself.
    fn run_grouped(
        &mut self,
        routed: &Routed,
        chunks: &[Chunk],
        visits: &[Visit],
        is_sparse: bool,
    ) -> Result<()> {
        let Self { plan, scratch, planner, .. } = *self;
        let buckets_of =
            |visit: &Visit| plan.experts.buckets.spanning(routed.matrices(visit.expert).into_iter());
        let by_expert = || visits.chunk_by(|a, b| a.expert == b.expert);
        self.tiers
            .experts
            .want(self.backend, by_expert().flat_map(|visits| buckets_of(&visits[0])).collect())?;
        let table = Vec::from_iter(visits.iter().flat_map(|visit| [visit.row, visit.weight.to_bits()]));
        self.backend.write(&scratch.routes, 0, bytemuck::cast_slice(&table))?;

        let chunk_rows = plan.capacity.chunk_rows as usize;
        let mut first = 0;
        for visits in by_expert() {
            let is_held = visits.len() > chunk_rows;
            if is_held {
                self.tiers.experts.streamer.hold(self.backend, buckets_of(&visits[0]))?;
            }
            for batch in visits.chunks(chunk_rows) {
                let Visit { expert, chunk, .. } = batch[0];
                let is_whole_chunk = batch.len() == chunks[chunk].rows as usize
                    && batch.iter().all(|visit| visit.chunk == chunk);
                if !is_whole_chunk {
                    self.mix(Mix::Gather, [routed.input, routed.gathered], batch, first)?;
                }
                let input = if is_whole_chunk { routed.input } else { routed.gathered };
                for (matrix, (input, output, combine)) in
                    routed.matrices(expert).into_iter().zip(steps(routed, input))
                {
                    let [source, target] =
                        [input, output].map(|activation| scratch.activation(activation, Some(chunk)));
                    self.tiers.experts.streamer.visit(self.backend, matrix, is_held, |backend, tile| {
                        let plain = Product::plain(
                            tile,
                            source,
                            batch.len() as u32,
                            target,
                            planner.program.width(output),
                        );
                        backend.run(Kernel::Product(Product {
                            combine,
                            is_token_by_token: is_sparse,
                            ..plain
                        }))
                    })?;
                }
                self.mix(Mix::Scatter, [routed.output, RESIDUAL], batch, first)?;
                first += batch.len() as u32;
            }
        }
        Ok(())
    }

    /// `batch` starts at the `first` visit in the table.
    fn mix(&mut self, mix: Mix, [from, to]: [ActivationId; 2], batch: &[Visit], first: u32) -> Result<()> {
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
