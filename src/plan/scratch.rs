//! The activations and other scratch of a pass.

use super::{cache::CacheShape, demand::Capacity};
use crate::{
    backend::{
        Buffer,
        kernel::{Attention, CANDIDATES, Candidate, Choice, Summary},
        tables::{ChainTable, PAGE_TOKENS, RowTable},
    },
    error::Result,
    program::{ActivationId, Life, Op, Program, RESIDUAL, Stage},
};

/// Either the size of each buffer, or the buffers.
pub struct Scratch<T> {
    /// By activation: if it is kept, one for each chunk.
    kept: Vec<Vec<T>>,
    /// By activation. In the residual's place are those of its rows that need logits.
    activations: Vec<T>,
    /// Attention's partial sums. Copies within the cache go by way of it too.
    pub partials: T,
    /// What an indexer has chosen for a chunk's rows.
    pub selection: T,
    pub tables: T,
    /// For each expert that a row chose.
    pub routes: T,
    pub summaries: T,
    pub candidates: T,
    /// For each recurrent stage, its inputs for every drafted row.
    pub draft_inputs: Vec<Vec<T>>,
}

impl<T> Scratch<T> {
    /// The head has no chunk: its residual stream is the rows that need logits.
    pub fn activation(&self, activation: ActivationId, chunk: Option<usize>) -> &T {
        chunk.and_then(|chunk| self.kept[activation.0].get(chunk)).unwrap_or(&self.activations[activation.0])
    }
}

impl Scratch<u64> {
    pub fn sizes(program: &Program, cache: &CacheShape, capacity: Capacity) -> Self {
        let Capacity { rows, chunk_rows, logit_rows, draft_rows, .. } = capacity;
        let bytes = |activation, rows: u32| 4 * u64::from(program.width(activation)) * u64::from(rows);
        let partials = program.ops().map(|op| match op {
            Op::Attend { shape, .. } => Attention::scratch_bytes(shape, chunk_rows),
            _ => op.state_words().map_or(0, |words| 4 * u64::from(words).min(1 << 18)),
        });
        let most_keys = u64::from(capacity.table_entries) * u64::from(PAGE_TOKENS);
        let indexes = program.attention_shapes().into_iter().filter_map(|shape| shape.index);
        let most_groups = indexes.map(|index| most_keys / u64::from(index.group) + 1).max();
        let draft_inputs = |op: &Op| {
            op.recurrent_inputs().into_iter().filter(|_| draft_rows > 0).map(|id| bytes(id, draft_rows))
        };
        let stage_inputs = |stage: &Stage| stage.ops.iter().flat_map(draft_inputs).collect();
        let ids = (0..program.activations.len()).map(ActivationId);
        let is_kept = |id: ActivationId| program.activations[id.0].life != Life::Chunk;
        let chunks = |id| if is_kept(id) { rows.div_ceil(chunk_rows) as usize } else { 0 };
        let shared_rows = |id| match id {
            _ if id == RESIDUAL || id == program.logits => logit_rows,
            _ if is_kept(id) => 0,
            _ => chunk_rows,
        };
        Self {
            kept: ids.clone().map(|id| vec![bytes(id, chunk_rows); chunks(id)]).collect(),
            activations: ids.map(|id| bytes(id, shared_rows(id))).collect(),
            routes: u64::from(rows) * u64::from(program.most_chosen()) * size_of::<Choice>() as u64,
            partials: partials.max().unwrap_or(0),
            selection: 4 * u64::from(chunk_rows) * most_groups.unwrap_or(0),
            tables: 4 * table_words(program, cache, capacity),
            candidates: u64::from(logit_rows) * (CANDIDATES * size_of::<Candidate>()) as u64,
            draft_inputs: program.stages.iter().map(stage_inputs).collect(),
            summaries: u64::from(logit_rows) * size_of::<Summary>() as u64,
        }
    }

    fn all(&self) -> impl Iterator<Item = u64> {
        (self.kept.iter().chain(&self.draft_inputs).flatten())
            .chain(&self.activations)
            .chain([
                &self.partials,
                &self.selection,
                &self.tables,
                &self.routes,
                &self.summaries,
                &self.candidates,
            ])
            .copied()
    }

    pub fn total_bytes(&self) -> u64 {
        self.all().map(Buffer::padded).sum()
    }

    pub fn largest_bytes(&self) -> u64 {
        self.all().max().unwrap_or(0)
    }

    pub fn allocate(&self, allocate: impl Fn(u64) -> Result<Buffer>) -> Result<Scratch<Buffer>> {
        let list = |sizes: &Vec<u64>| sizes.iter().copied().map(&allocate).collect::<Result<_>>();
        Ok(Scratch {
            kept: self.kept.iter().map(list).collect::<Result<_>>()?,
            activations: list(&self.activations)?,
            partials: allocate(self.partials)?,
            selection: allocate(self.selection)?,
            tables: allocate(self.tables)?,
            routes: allocate(self.routes)?,
            summaries: allocate(self.summaries)?,
            candidates: allocate(self.candidates)?,
            draft_inputs: self.draft_inputs.iter().map(list).collect::<Result<_>>()?,
        })
    }
}

fn table_words(program: &Program, cache: &CacheShape, capacity: Capacity) -> u64 {
    let recurrent_pools = cache.pools.iter().filter(|pool| pool.is_recurrent()).count() as u64;
    let paged_pools = cache.pools.len() as u64 - recurrent_pools;
    let cos_sin: u64 = program.ropes.iter().map(|rope| 2 * rope.frequencies.len() as u64).sum();
    let row_words = cos_sin
        + program.attention_shapes().len() as u64 * RowTable::ROW_WORDS
        + recurrent_pools * ChainTable::ROW_WORDS;
    u64::from(capacity.rows) * row_words
        + paged_pools * u64::from(capacity.table_entries)
        + recurrent_pools * u64::from(capacity.draft_rows * capacity.draft_rows)
}
