//! Lays a pass's rows out in chunks, and describes them to the kernels.

use std::ops::Range;

use super::run::Run;
use crate::{
    backend::tables::{Chain, ChainTable, PAGE_TOKENS, Row, RowTable},
    kv::{KvCache, Sequence},
    plan::Pool,
    program::{AttentionShape, Program},
};

/// Rows that go through a stage together.
#[derive(Default)]
pub struct Chunk {
    /// The head's rows are no chunk of the pass.
    pub index: Option<usize>,
    pub rows: u32,
    /// By rope, where its cosines and sines are in the tables.
    pub cos_sin_at: Vec<u32>,
    pub row_tables: Vec<(AttentionShape, RowTable)>,
    /// By pool, for the rows that lengthen their sequences.
    pub chains: Vec<ChainTable>,
    /// By pool. These number their rows among all drafted rows, not within the chunk.
    pub draft_chains: Vec<ChainTable>,
    /// Those numbers, for the chunk's first rows.
    pub drafted: Range<u32>,
}

/// One row of a pass.
struct Token {
    run: usize,
    /// Its entry in the sequence's page table.
    index: u32,
    position: u32,
    trunk: u32,
    ancestors: u128,
}

#[derive(Default)]
pub struct Batch {
    pub tables: Vec<u32>,
    pub chunks: Vec<Chunk>,
    /// By pool, the units that the pass reads and those that it changes, in ascending order.
    pub read_units: Vec<Vec<u32>>,
    pub changed_units: Vec<Vec<u32>>,
}

impl Batch {
    /// Also adds the rows to their sequences. Runs of drafts come first, and fit the first chunk.
    pub fn describe(program: &Program, kv: &mut KvCache, runs: &[Run], chunk_rows: u32) -> Self {
        let mut tokens = Vec::new();
        for (number, run) in runs.iter().enumerate() {
            add_run(&mut tokens, kv, number, run, program.pixels.is_some());
        }
        let mut writer = Writer { program, kv, runs, batch: Self::default(), pages_at: Vec::new() };
        for (pool, kind) in kv.shape.pools.iter().enumerate() {
            writer.add_pool(pool, *kind, &tokens);
        }
        tokens.chunks(chunk_rows as usize).for_each(|tokens| writer.add_chunk(tokens));
        writer.batch
    }
}

fn add_run(tokens: &mut Vec<Token>, kv: &mut KvCache, number: usize, run: &Run, sees_ahead: bool) {
    let start = kv.get(run.sequence).length;
    let count = run.tokens.len() as u32;
    let Some(parents) = run.parents else {
        kv.grow(run.sequence, count);
        let trunk = |index| if sees_ahead { start + count } else { index + 1 };
        let token = |index| Token { run: number, index, position: index, trunk: trunk(index), ancestors: 0 };
        return tokens.extend((start..start + count).map(token));
    };
    let first_node = kv.get(run.sequence).drafts.len();
    kv.draft(run.sequence, parents);
    for (node, index) in kv.get(run.sequence).drafts.iter().zip(start..).skip(first_node) {
        let position = start + node.ancestors.count_ones() - 1;
        tokens.push(Token { run: number, index, position, trunk: start, ancestors: node.ancestors });
    }
}

struct Writer<'a> {
    program: &'a Program,
    kv: &'a KvCache,
    runs: &'a [Run<'a>],
    batch: Batch,
    /// By pool and run, where its page table starts.
    pages_at: Vec<Vec<u32>>,
}

impl<'a> Writer<'a> {
    fn sequence(&self, run: usize) -> &'a Sequence {
        self.kv.get(self.runs[run].sequence)
    }

    fn add_pool(&mut self, pool: usize, kind: Pool, tokens: &[Token]) {
        let mut pages_at = Vec::new();
        let mut read = Vec::new();
        for run in 0..self.runs.len() {
            let sequence = self.sequence(run);
            pages_at.push(self.batch.tables.len() as u32);
            self.batch.tables.extend(sequence.units[pool].iter().filter(|_| !kind.is_recurrent()));
            read.extend(sequence.held(pool));
        }
        let changed = tokens.iter().filter_map(|token| match kind {
            Pool::Pages { .. } => Some(self.sequence(token.run).slot(pool, token.index) / PAGE_TOKENS),
            Pool::States { .. } => (token.ancestors == 0).then(|| self.sequence(token.run).units[pool][0]),
        });
        let [read, changed] = [read, changed.collect()].map(|mut units| {
            units.sort_unstable();
            units.dedup();
            units
        });
        self.pages_at.push(pages_at);
        self.batch.read_units.push(read);
        self.batch.changed_units.push(changed);
    }

    fn add_chunk(&mut self, tokens: &[Token]) {
        let drafts = &tokens[..tokens.partition_point(|token| token.ancestors != 0)];
        let first_drafted = drafts
            .first()
            .map_or(0, |token| self.sequence(token.run).drafts[(token.index - token.trunk) as usize].row);
        let mut chunk = Chunk {
            index: Some(self.batch.chunks.len()),
            rows: tokens.len() as u32,
            drafted: first_drafted..first_drafted + drafts.len() as u32,
            ..Chunk::default()
        };
        for rope in &self.program.ropes {
            chunk.cos_sin_at.push(self.batch.tables.len() as u32);
            for token in tokens {
                let multimodal = self.runs[token.run].multimodal;
                let position =
                    multimodal.map_or([token.position; 3], |multimodal| multimodal.position(token.position));
                let is_long = self.sequence(token.run).is_long;
                self.batch.tables.extend(rope.cos_sin(position, is_long).map(f32::to_bits));
            }
        }
        for shape in self.program.attention_shapes() {
            let pool = self.kv.shape.number_of(Pool::of_attention(&shape, self.kv.shape.cache_type));
            let rows = Vec::from_iter(tokens.iter().map(|token| self.row(pool, token)));
            chunk.row_tables.push((shape, RowTable::append(&mut self.batch.tables, &rows, &shape)));
        }
        for (pool, kind) in self.kv.shape.pools.iter().enumerate() {
            let [chains, draft_chains] = match kind.is_recurrent() {
                true => [self.run_chains(pool, tokens), self.leaf_chains(pool, drafts)],
                false => Default::default(),
            };
            chunk.chains.push(ChainTable::append(&mut self.batch.tables, &chains));
            chunk.draft_chains.push(ChainTable::append(&mut self.batch.tables, &draft_chains));
        }
        self.batch.chunks.push(chunk);
    }

    fn row(&self, pool: usize, token: &Token) -> Row {
        Row {
            slot: self.sequence(token.run).slot(pool, token.index),
            pages_at: self.pages_at[pool][token.run],
            position: token.position,
            trunk: token.trunk,
            ancestors: bytemuck::cast(token.ancestors),
        }
    }

    fn run_chains(&self, pool: usize, tokens: &[Token]) -> Vec<Chain> {
        let mut chains = Vec::new();
        let mut first = 0;
        for run in tokens.chunk_by(|a, b| a.run == b.run) {
            let rows = first..first + run.len() as u32;
            first = rows.end;
            if run[0].ancestors == 0 {
                let unit = self.sequence(run[0].run).units[pool][0];
                chains.push(Chain { unit, rows: rows.collect(), fresh: run[0].position == 0, commit: true });
            }
        }
        chains
    }

    /// A chain from a sequence's end to each leaf of its tree. Where chains share nodes they compute
    /// the same values, which costs far less than a copy of the state for each node would.
    fn leaf_chains(&self, pool: usize, drafts: &[Token]) -> Vec<Chain> {
        let mut chains = Vec::new();
        for run in drafts.chunk_by(|a, b| a.run == b.run) {
            let sequence = self.sequence(run[0].run);
            let is_below = |other: &Token, token: &Token| {
                other.index != token.index && other.ancestors & token.ancestors == token.ancestors
            };
            for leaf in run.iter().filter(|token| !run.iter().any(|other| is_below(other, token))) {
                let path =
                    sequence.drafts.iter().enumerate().filter(|(node, _)| leaf.ancestors >> node & 1 == 1);
                let rows = path.map(|(_, node)| node.row).collect();
                chains.push(Chain {
                    unit: sequence.units[pool][0],
                    rows,
                    fresh: leaf.trunk == 0,
                    commit: false,
                });
            }
        }
        chains
    }
}
