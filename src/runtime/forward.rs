//! One pass of the weights over a ragged batch of rows.

use std::{collections::BTreeMap, time::Instant};

use super::{
    batch::Batch,
    executor::{Executor, StageCache},
    executors::Executors,
    mixture::Mixture,
    run::{Output, Run},
};
use crate::{
    backend::{
        Processor,
        tables::{Chain, ChainTable},
    },
    checkpoint::FileReader,
    error::Result,
    kv::{KvCache, KvStore, SequenceId, UnitCopy},
    plan::{Capacity, Load, Plan},
    trace::{Activity, Monitor},
};

/// A runtime whose memory is reserved. Drafts last only as long as this does.
pub struct Forward<'a> {
    pub(super) executors: Executors<'a>,
    pub(super) mixture: Mixture<'a>,
    pub(super) store: &'a KvStore,
    pub(super) files: &'a mut FileReader,
    /// Who ran each stage in the latest pass, and so has its drafts' inputs. The head is the last.
    pub(super) processors: Vec<Processor>,
    /// By pool, the cache layer that the device has read last in this pass.
    pub(super) staged: BTreeMap<usize, usize>,
    pub kv: &'a mut KvCache,
}

impl Forward<'_> {
    pub fn capacity(&self) -> Capacity {
        self.plan().capacity
    }

    pub fn plan(&self) -> &Plan {
        self.executors.main.plan
    }

    pub fn monitor(&self) -> &Monitor {
        self.executors.main.backend.monitor()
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
        let Executor { planner, plan, .. } = self.executors.main;
        let program = &*planner.program;
        let selected = logit_rows(runs);
        self.processors = self.mixture.division.processors(self.load(runs, selected.len()));
        let copies = self.kv.take_copies();
        self.copy_in_cache(&copies);
        self.executors.write_inputs(runs, self.kv, &self.processors, self.files)?;
        self.staged.clear();
        let batch = Batch::describe(program, self.kv, runs, plan.capacity.chunk_rows);
        self.write_tables(&batch.tables)?;

        self.executors.each().try_for_each(|executor| executor.streamers.begin_pass(executor.backend))?;
        self.executors.divide_stages(&self.processors)?;
        self.mixture.cache.begin_pass(&self.executors.main.streamers.experts);
        let steps = (program.stages.len() * batch.chunks.len() + 1) as f32;
        let mut done = 0;
        for stage in 0..program.stages.len() {
            self.run_stage(stage, &batch, &mut || {
                done += 1;
                progress(done as f32 / steps);
            })?;
        }
        let head = program.stages.len();
        if !selected.is_empty() {
            self.take_over(head, &batch)?;
            self.executors.of(self.processors[head]).head(&selected)?;
        }
        self.executors.each().try_for_each(|executor| executor.streamers.end_pass(executor.backend))?;

        let last = self.processors[head - usize::from(selected.is_empty())];
        let outputs = self.executors.of(last).read_outputs(runs, self.files)?;
        runs.iter().for_each(|run| self.kv.slide_windows(run.sequence));
        let activity = if program.pixels.is_some() { Activity::TowerPass } else { Activity::Pass };
        self.monitor().trace.record(activity, start, start.elapsed());
        Ok(outputs)
    }

    fn load(&self, runs: &[Run], logit_rows: usize) -> Load {
        let rows: usize = runs.iter().map(|run| run.tokens.len()).sum();
        let cached: usize = runs.iter().map(|run| self.kv.get(run.sequence).length as usize).sum();
        Load {
            rows: rows as u32,
            logit_rows: logit_rows as u32,
            sequences: runs.len() as u32,
            // In steps, since each change of the division costs what was prefetched.
            context: ((cached + rows / 2) / runs.len().max(1)).next_multiple_of(256) as u32,
        }
    }

    /// Brings the rows to the processor of a stage.
    fn take_over(&mut self, stage: usize, batch: &Batch) -> Result<()> {
        match [stage.saturating_sub(1), stage].map(|stage| self.processors[stage]) {
            [from, to] if from != to => self.executors.hand_over([from, to], &batch.chunks),
            _ => Ok(()),
        }
    }

    fn run_stage(&mut self, index: usize, batch: &Batch, end_chunk: &mut dyn FnMut()) -> Result<()> {
        let Executor { planner, plan, .. } = self.executors.main;
        let processor = self.processors[index];
        self.take_over(index, batch)?;
        if let Some(holds) = &plan.holds {
            let executor = self.executors.of(processor);
            executor.streamers.dense.hold(executor.backend, holds[index].clone())?;
        }
        let cache = self.fetch_cache(index, &batch.read_units)?;
        let upcoming =
            (processor == Processor::Helper).then(|| self.executors.next_streamed(&self.processors, index));
        for chunk in &batch.chunks {
            for op in &planner.program.stages[index].ops {
                if let Some(buckets) = &upcoming {
                    let gpu = &mut self.executors.main;
                    gpu.streamers.dense.bring_early(gpu.backend, buckets.clone())?;
                }
                self.executors.of(processor).run(op, chunk, &cache)?;
            }
            end_chunk();
        }
        self.mixture.route(&mut self.executors, processor, index, &batch.chunks)?;
        for chunk in &batch.chunks {
            let mut closing = planner.program.stages[index].routed.iter().flat_map(|routed| &routed.closing);
            closing.try_for_each(|op| self.executors.of(processor).run(op, chunk, &cache))?;
        }
        self.write_cache_back(index, &batch.changed_units)
    }

    fn write_tables(&mut self, tables: &[u32]) -> Result<()> {
        let tables = bytemuck::cast_slice(tables);
        self.executors
            .each()
            .try_for_each(|executor| executor.backend.write(&executor.scratch.tables, 0, tables))
    }

    fn copy_in_cache(&mut self, copies: &[UnitCopy]) {
        for processor in self.executors.backends().processors() {
            let bounce = &self.executors.of(processor).scratch.partials;
            self.store.copy(&mut self.executors.backends(), processor, copies, bounce);
        }
    }

    /// `units` are by pool.
    fn fetch_cache(&mut self, stage: usize, units: &[Vec<u32>]) -> Result<StageCache> {
        let Some(layer) = self.kv.shape.stage_layers[stage] else { return Ok(StageCache::default()) };
        let pool = self.kv.shape.layers[layer];
        let processor = self.processors[stage];
        if processor == Processor::Main {
            let was_staged = self.staged.insert(pool, layer) == Some(layer);
            // Stages that share a spilled layer need one copy of it.
            if !was_staged || self.executors.main.planner.program.stages[stage].writes_cache() {
                self.store.fetch(&mut self.executors.backends(), layer, &units[pool])?;
            }
        }
        let segments = self.store.segments_for(processor, layer, &units[pool]);
        Ok(StageCache { stage, pool, segments })
    }

    fn write_cache_back(&mut self, stage: usize, units: &[Vec<u32>]) -> Result<()> {
        let has_written = self.executors.main.planner.program.stages[stage].writes_cache();
        let Some(layer) = self.kv.shape.stage_layers[stage].filter(|_| has_written) else { return Ok(()) };
        let units = &units[self.kv.shape.layers[layer]];
        self.store.write_back(&mut self.executors.backends(), self.processors[stage], layer, units)
    }

    /// Makes a path through each sequence's tree, from its root, part of the sequence, and drops the
    /// rest. That needs no weights: keys and values move up, and recurrent layers replay their inputs.
    pub fn accept(&mut self, paths: &[(SequenceId, Vec<u32>)]) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let copies =
            Vec::from_iter(paths.iter().flat_map(|(sequence, path)| self.kv.path_copies(*sequence, path)));
        self.copy_in_cache(&copies);
        if self.kv.shape.is_recurrent() {
            self.replay(paths)?;
        }
        for (sequence, path) in paths {
            self.kv.grow(*sequence, path.len() as u32);
            self.kv.slide_windows(*sequence);
        }
        self.executors.main.backend.submit().map(drop)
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
        self.write_tables(&tables)?;
        for (index, stage) in self.executors.main.planner.program.stages.iter().enumerate() {
            let cache = self.fetch_cache(index, &states)?;
            if !cache.segments.is_empty() {
                let executor = self.executors.of(self.processors[index]);
                stage.ops.iter().try_for_each(|op| executor.replay(op, &chain_tables[cache.pool], &cache))?;
                self.write_cache_back(index, &states)?;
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
