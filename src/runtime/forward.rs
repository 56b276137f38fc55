//! One pass of the weights over a ragged batch of rows.

use std::time::Instant;

use super::{
    batch::Batch,
    ops::{Executor, StageCache},
    run::{Output, Run},
};
use crate::{
    backend::tables::{Chain, ChainTable},
    checkpoint::FileReader,
    error::Result,
    kv::{KvCache, KvStore, SequenceId},
    plan::{Capacity, Plan},
    trace::{Activity, Monitor},
};

/// A runtime whose memory is reserved. Drafts last only as long as this does.
pub struct Forward<'a> {
    pub(super) executor: Executor<'a>,
    pub(super) store: &'a KvStore,
    pub(super) files: &'a mut FileReader,
    pub kv: &'a mut KvCache,
}

impl Forward<'_> {
    pub fn capacity(&self) -> Capacity {
        self.executor.plan.capacity
    }

    pub fn plan(&self) -> &Plan {
        self.executor.plan
    }

    pub fn monitor(&self) -> &Monitor {
        self.executor.backend.monitor()
    }

    /// Runs rows within the capacity, and gives each run what it asked for. `progress` hears what share
    /// is done. After an error the runs' recurrent states are unusable.
    pub fn pass(&mut self, runs: &[Run], progress: &mut dyn FnMut(f32)) -> Result<Vec<Output>> {
        let mut order = Vec::from_iter(0..runs.len());
        order.sort_by_key(|&run| runs[run].parents.is_none());
        let drafts_first = Vec::from_iter(order.iter().map(|&run| runs[run]));
        let mut outputs = Vec::from_iter(order.into_iter().zip(self.ordered_pass(&drafts_first, progress)?));
        outputs.sort_by_key(|output| output.0);
        Ok(outputs.into_iter().map(|(_, output)| output).collect())
    }

    fn ordered_pass(&mut self, runs: &[Run], progress: &mut dyn FnMut(f32)) -> Result<Vec<Output>> {
        let start = Instant::now();
        let Executor { planner, plan, scratch, .. } = self.executor;
        let program = &*planner.program;
        self.store.copy(self.executor.backend, &self.kv.take_copies(), &scratch.partials);
        self.write_inputs(runs)?;
        let batch = Batch::describe(program, self.kv, runs, plan.capacity.chunk_rows);
        self.executor.backend.write(&scratch.tables, 0, bytemuck::cast_slice(&batch.tables))?;

        self.executor.tiers.begin_pass(self.executor.backend)?;
        let steps = (program.stages.len() * batch.chunks.len() + 1) as f32;
        for (index, stage) in program.stages.iter().enumerate() {
            if let Some(holds) = &plan.holds {
                self.executor.tiers.dense.hold(self.executor.backend, holds[index].clone())?;
            }
            let cache = self.fetch_cache(index, &batch.read_units);
            for (done, chunk) in batch.chunks.iter().enumerate() {
                stage.ops.iter().try_for_each(|op| self.executor.run(op, chunk, &cache))?;
                progress((index * batch.chunks.len() + done + 1) as f32 / steps);
            }
            stage.routed.iter().try_for_each(|routed| self.executor.route(routed, &batch.chunks))?;
            self.write_cache_back(index, &batch.changed_units);
        }
        let selected = logit_rows(runs);
        if !selected.is_empty() {
            self.executor.head(&selected)?;
        }
        self.executor.tiers.end_pass(self.executor.backend)?;

        let outputs = self.executor.read_outputs(runs, self.files)?;
        runs.iter().for_each(|run| self.kv.slide_windows(run.sequence));
        let activity = if program.pixels.is_some() { Activity::TowerPass } else { Activity::Pass };
        self.monitor().trace.record(activity, start, start.elapsed());
        Ok(outputs)
    }

    /// `units` are by pool.
    fn fetch_cache(&mut self, stage: usize, units: &[Vec<u32>]) -> StageCache {
        let Some(layer) = self.kv.shape.stage_layers[stage] else { return StageCache::default() };
        let pool = self.kv.shape.layers[layer];
        StageCache { stage, pool, segments: self.store.fetch(self.executor.backend, layer, &units[pool]) }
    }

    fn write_cache_back(&mut self, stage: usize, units: &[Vec<u32>]) {
        if let Some(layer) = self.kv.shape.stage_layers[stage] {
            self.store.write_back(self.executor.backend, layer, &units[self.kv.shape.layers[layer]]);
        }
    }

    /// Embeddings are looked up on the host.
    fn write_inputs(&mut self, runs: &[Run]) -> Result<()> {
        let Executor { planner, plan, scratch, .. } = self.executor;
        let program = &*planner.program;
        let rows =
            Vec::from_iter(runs.iter().flat_map(|run| (0..run.tokens.len()).map(move |row| (run, row))));
        for (chunk, rows) in rows.chunks(plan.capacity.chunk_rows as usize).enumerate() {
            let mut inputs = Vec::new();
            let mut pixels = Vec::new();
            for &(run, row) in rows {
                let index = self.kv.get(run.sequence).length + row as u32;
                match run.multimodal.and_then(|multimodal| multimodal.embedding(index)) {
                    Some(embedding) => inputs.extend_from_slice(embedding),
                    None => planner.weights.embed(run.tokens[row], self.files, &mut inputs)?,
                }
                let width = run.extra_input.len() / run.tokens.len();
                let target = if program.pixels.is_some() { &mut pixels } else { &mut inputs };
                target.extend_from_slice(&run.extra_input[row * width..][..width]);
            }
            for (activation, values) in
                [program.input].into_iter().chain(program.pixels).zip([inputs, pixels])
            {
                self.executor.backend.write(
                    scratch.activation(activation, Some(chunk)),
                    0,
                    bytemuck::cast_slice(&values),
                )?;
            }
        }
        Ok(())
    }

    /// Makes a path through each sequence's tree, from its root, part of the sequence, and drops the
    /// rest. That needs no weights: keys and values move up, and recurrent layers replay their inputs.
    pub fn accept(&mut self, paths: &[(SequenceId, Vec<u32>)]) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let copies =
            Vec::from_iter(paths.iter().flat_map(|(sequence, path)| self.kv.path_copies(*sequence, path)));
        self.store.copy(self.executor.backend, &copies, &self.executor.scratch.partials);
        if self.kv.shape.is_recurrent() {
            self.replay(paths)?;
        }
        for (sequence, path) in paths {
            self.kv.grow(*sequence, path.len() as u32);
            self.kv.slide_windows(*sequence);
        }
        self.executor.backend.submit().map(drop)
    }

    fn replay(&mut self, paths: &[(SequenceId, Vec<u32>)]) -> Result<()> {
        let mut tables = Vec::new();
        let mut chain_tables = Vec::new();
        let mut states = Vec::new();
        for (pool, kind) in self.kv.shape.pools.iter().enumerate() {
            let chain = |(sequence, path): &(SequenceId, Vec<u32>)| {
                let sequence = self.kv.get(*sequence);
                let rows = path.iter().map(|&node| sequence.drafts[node as usize].row).collect();
                Chain { unit: sequence.units[pool][0], rows, fresh: sequence.length == 0, commit: true }
            };
            let mut chains = Vec::from_iter(paths.iter().filter(|_| kind.is_recurrent()).map(chain));
            chains.sort_by_key(|chain| chain.unit);
            chain_tables.push(ChainTable::append(&mut tables, &chains));
            states.push(Vec::from_iter(chains.iter().map(|chain| chain.unit)));
        }
        self.executor.backend.write(&self.executor.scratch.tables, 0, bytemuck::cast_slice(&tables))?;
        for (index, stage) in self.executor.planner.program.stages.iter().enumerate() {
            let cache = self.fetch_cache(index, &states);
            if !cache.segments.is_empty() {
                stage
                    .ops
                    .iter()
                    .try_for_each(|op| self.executor.replay(op, &chain_tables[cache.pool], &cache))?;
                self.write_cache_back(index, &states);
            }
        }
        Ok(())
    }
}

/// The rows of the pass that need logits.
fn logit_rows(runs: &[Run]) -> Vec<u32> {
    let mut selected = Vec::new();
    let mut end = 0;
    for run in runs {
        end += run.tokens.len() as u32;
        selected.extend(end - run.logit_rows() as u32..end);
    }
    selected
}
