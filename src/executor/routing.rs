//! Runs a stage's experts: the host reads the router's scores and groups the rows by expert.

use super::{ops::Recorder, rows::Chunk};
use crate::{
    error::{Error, Result},
    gpu::Courier,
    kernels::{
        Words,
        mix::{Mix, MixRows},
        product::Product,
    },
    program::{ActivationId, Combine, RESIDUAL, Routed},
};

/// One row's visit to one expert.
#[derive(Clone, Copy)]
struct Route {
    expert: usize,
    chunk: usize,
    row: u32,
    weight: f32,
}

impl Recorder<'_> {
    /// Experts run in the order of their numbers, so what is cached changes no sum.
    pub fn route(&mut self, routed: &Routed, chunks: &[Chunk], courier: &Courier) -> Result<()> {
        let routes = self.read_routes(routed, chunks, courier)?;
        let parcels = &self.plan.experts.as_ref().expect("planned with the program's experts").parcels;
        let parcels_of = |route: &Route| parcels.spanning(routed.matrices(route.expert).into_iter());
        let by_expert = || routes.chunk_by(|a, b| a.expert == b.expert);
        let streamer = self.experts.as_mut().expect("made with the plan");
        streamer.want(self.commands, by_expert().flat_map(|visits| parcels_of(&visits[0])).collect())?;
        let table = Vec::from_iter(routes.iter().flat_map(|route| [route.row, route.weight.to_bits()]));
        courier.write(self.commands, &self.workspace.routes, 0, bytemuck::cast_slice(&table))?;

        let chunk_rows = self.plan.capacity.chunk_rows as usize;
        let mut first = 0;
        for visits in by_expert() {
            let is_held = visits.len() > chunk_rows;
            if is_held {
                self.experts
                    .as_mut()
                    .expect("made with the plan")
                    .hold(self.commands, parcels_of(&visits[0]))?;
            }
            for batch in visits.chunks(chunk_rows) {
                let Route { expert, chunk, .. } = batch[0];
                let is_whole_chunk = batch.len() == chunks[chunk].rows as usize
                    && batch.iter().all(|route| route.chunk == chunk);
                if !is_whole_chunk {
                    self.mix(Mix::Gather, routed.input, routed.gathered, batch, first)?;
                }
                let input = if is_whole_chunk { routed.input } else { routed.gathered };
                self.expert(routed, expert, (input, chunk), batch.len() as u32, is_held)?;
                self.mix(Mix::Scatter, routed.output, RESIDUAL, batch, first)?;
                first += batch.len() as u32;
            }
        }
        Ok(())
    }

    /// Sorted by expert, then by row.
    fn read_routes(&mut self, routed: &Routed, chunks: &[Chunk], courier: &Courier) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for (chunk, Chunk { rows, .. }) in chunks.iter().enumerate() {
            let mut scores = vec![0.0f32; (rows * routed.count) as usize];
            let buffer = self.workspace.activation(routed.scores, Some(chunk));
            courier.read(self.commands, buffer, 0, bytemuck::cast_slice_mut(&mut scores))?;
            if !scores.iter().all(|score| score.is_finite()) {
                return Err(Error::NonFiniteLogits);
            }
            for (scores, row) in scores.chunks(routed.count as usize).zip(0..) {
                let chosen = routed.choose(scores).into_iter();
                routes.extend(chosen.map(|(expert, weight)| Route { expert, chunk, row, weight }));
            }
        }
        routes.sort_by_key(|route| route.expert);
        Ok(routes)
    }

    /// `batch` starts at the `first` route in the table.
    fn mix(
        &mut self,
        mix: Mix,
        from: ActivationId,
        to: ActivationId,
        batch: &[Route],
        first: u32,
    ) -> Result<()> {
        let mut done = 0;
        for run in batch.chunk_by(|a, b| a.chunk == b.chunk) {
            let buffer = |activation| self.workspace.activation(activation, Some(run[0].chunk));
            MixRows {
                mix,
                table: Words { buffer: &self.workspace.routes, at: 2 * (first + done) },
                input: buffer(from),
                output: buffer(to),
                first: done,
                rows: run.len() as u32,
                width: self.program.width(to),
            }
            .record(self.commands)?;
            done += run.len() as u32;
        }
        Ok(())
    }

    fn expert(
        &mut self,
        routed: &Routed,
        expert: usize,
        (input, chunk): (ActivationId, usize),
        tokens: u32,
        is_held: bool,
    ) -> Result<()> {
        let steps = [
            (input, routed.inner, Combine::Replace),
            (input, routed.inner, Combine::Gate),
            (routed.inner, routed.output, Combine::Replace),
        ];
        let streamer = self.experts.as_mut().expect("made with the plan");
        for (matrix, (input, output, combine)) in routed.matrices(expert).into_iter().zip(steps) {
            let product = Product {
                input: self.workspace.activation(input, Some(chunk)),
                tokens,
                output: self.workspace.activation(output, None),
                output_width: self.program.width(output),
                vectors: self.vectors,
                bias_at: None,
                combine,
            };
            let method = self.tuning.method(self.weights.experts[matrix.0].format(), tokens);
            streamer.visit(self.commands, matrix, is_held, |commands, tile| {
                product.record(commands, method, tile)
            })?;
        }
        Ok(())
    }
}
