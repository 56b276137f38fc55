//! Looks a pass's embeddings up on the host.

use super::{executors::Executors, run::Run};
use crate::{backend::Processor, checkpoint::FileReader, error::Result, kv::KvCache, program::ActivationId};

impl Executors<'_> {
    /// `processors` are by stage.
    pub fn write_inputs(
        &mut self,
        runs: &[Run],
        kv: &KvCache,
        processors: &[Processor],
        files: &mut FileReader,
    ) -> Result<()> {
        let (planner, plan) = (self.main.planner, self.main.plan);
        let program = &*planner.program;
        let rows =
            Vec::from_iter(runs.iter().flat_map(|run| (0..run.tokens.len()).map(move |row| (run, row))));
        for (chunk, rows) in rows.chunks(plan.capacity.chunk_rows as usize).enumerate() {
            let mut write = |stage: usize, activation: ActivationId, values: &[f32]| {
                let executor = self.of(processors[stage]);
                executor.backend.write(
                    executor.scratch.activation(activation, Some(chunk)),
                    0,
                    bytemuck::cast_slice(values),
                )
            };
            let mut inputs = Vec::new();
            let mut pixels = Vec::new();
            for &(run, row) in rows {
                let index = kv.get(run.sequence).length + row as u32;
                match run.multimodal.and_then(|multimodal| multimodal.embedding(index)) {
                    Some(embedding) => inputs.extend_from_slice(embedding),
                    None => planner.weights.embed(run.tokens[row], files, &mut inputs)?,
                }
                let width = run.extra_input.len() / run.tokens.len();
                let target = if program.pixels.is_some() { &mut pixels } else { &mut inputs };
                target.extend_from_slice(&run.extra_input[row * width..][..width]);
            }
            write(0, program.input, &inputs)?;
            program.pixels.map_or(Ok(()), |activation| write(0, activation, &pixels))?;
            for (number, lookup) in program.lookups.iter().enumerate() {
                let table_rows = rows.iter().flat_map(|&(run, row)| match &lookup.ngrams {
                    Some(ngrams) => ngrams.rows(run.tokens_back_from(row)),
                    None => vec![run.tokens[row]],
                });
                write(
                    lookup.stage,
                    lookup.output,
                    &planner.weights.look_up(number, &Vec::from_iter(table_rows))?,
                )?;
            }
        }
        Ok(())
    }
}
