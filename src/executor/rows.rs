//! Describes a pass's rows to the kernels.

use std::collections::BTreeSet;

use super::sequences::{SequenceId, Sequences};
use crate::{
    kernels::{
        attention::{PAGE_TOKENS, Row, RowTable},
        recurrent::{Chain, ChainTable},
    },
    program::{Op, Program},
};

/// Which of a run's rows need logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logits {
    None,
    Last,
    All,
}

/// What a sequence has in place of tokens. Both take a row's index in the sequence.
pub trait Overlay {
    /// In time, height and width.
    fn position(&self, index: u32) -> [u32; 3];
    fn embedding(&self, index: u32) -> Option<&[f32]>;
}

/// Rows of one sequence.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub sequence: SequenceId,
    pub tokens: &'a [u32],
    pub logits: Logits,
    /// With these the rows join the sequence's branch, and must be the pass's only run. Each names
    /// an earlier node of the branch, or none to follow the sequence's end.
    pub parents: Option<&'a [Option<u32>]>,
    /// For a program whose input is wider than its embedding: the rest of each row. For a tower: the pixels.
    pub hidden: &'a [f32],
    pub overlay: Option<&'a dyn Overlay>,
}

impl<'a> Run<'a> {
    /// Tokens that lengthen the sequence.
    pub fn new(sequence: SequenceId, tokens: &'a [u32], logits: Logits) -> Self {
        Self { sequence, tokens, logits, parents: None, hidden: &[], overlay: None }
    }
}

/// Rows that go through a stage together.
#[derive(Default)]
pub struct Chunk {
    /// The head's rows are no chunk of the pass.
    pub index: Option<usize>,
    pub rows: u32,
    pub turns_at: u32,
    pub row_table: RowTable,
    pub chain_table: ChainTable,
    /// For rows of a branch, the first one's node. Their chains then number nodes, not rows.
    pub first_node: Option<u32>,
}

#[derive(Default)]
pub struct Rows {
    pub tables: Vec<u32>,
    pub chunks: Vec<Chunk>,
    /// The rows that need logits.
    pub selected: Vec<u32>,
    /// The pages and the recurrent states that the pass changes, in ascending order.
    pub changed_pages: Vec<u32>,
    pub changed_states: Vec<u32>,
}

impl Rows {
    /// Also adds the rows to their sequences.
    pub fn describe(program: &Program, sequences: &mut Sequences, runs: &[Run], chunk_rows: u32) -> Self {
        let mut described = Self::default();
        let mut rows = Vec::new();
        let mut first_node = None;
        let mut positions = Vec::new();
        for run in runs {
            let before = sequences.get(run.sequence);
            let count = run.tokens.len() as u32;
            let start = before.length;
            let node = before.branch.len() as u32;
            match run.parents {
                Some(parents) => sequences.branch(run.sequence, parents),
                None => sequences.grow(run.sequence, count),
            }
            first_node = run.parents.map(|_| node);
            let sequence = sequences.get(run.sequence);
            let pages_at = described.tables.len() as u32;
            let first_row = rows.len() as u32;
            described.tables.extend(&sequence.pages);
            rows.extend((0..count).map(|row| {
                let (index, position, trunk, mask) = match first_node {
                    None if program.pixels.is_some() => (start + row, start + row, start + count, 0),
                    None => (start + row, start + row, start + row + 1, 0),
                    Some(node) => {
                        let mask = sequence.branch[(node + row) as usize];
                        (start + node + row, start + mask.count_ones() - 1, start, mask)
                    }
                };
                positions.push(run.overlay.map_or([position; 3], |overlay| overlay.position(position)));
                (
                    run.sequence,
                    Row {
                        slot: sequence.slot(index),
                        pages_at,
                        position,
                        trunk,
                        branch: bytemuck::cast(mask),
                    },
                )
            }));
            described.selected.extend(match run.logits {
                Logits::None => 0..0,
                Logits::Last => first_row + count - 1..first_row + count,
                Logits::All => first_row..first_row + count,
            });
        }
        for (rows, positions) in rows.chunks(chunk_rows as usize).zip(positions.chunks(chunk_rows as usize)) {
            described.add_chunk(program, rows, positions, first_node);
        }
        described
            .changed_pages
            .extend(rows.iter().map(|(_, row)| row.slot / PAGE_TOKENS).collect::<BTreeSet<_>>());
        described.changed_states.extend(
            runs.iter()
                .filter(|run| run.parents.is_none())
                .map(|run| run.sequence.0)
                .collect::<BTreeSet<_>>(),
        );
        described
    }

    fn add_chunk(
        &mut self,
        program: &Program,
        rows: &[(SequenceId, Row)],
        positions: &[[u32; 3]],
        first_node: Option<u32>,
    ) {
        let tables = &mut self.tables;
        let index = Some(self.chunks.len());
        let mut chunk = Chunk {
            index,
            rows: rows.len() as u32,
            turns_at: tables.len() as u32,
            first_node,
            ..Chunk::default()
        };
        tables.extend(positions.iter().flat_map(|&position| program.rope.turns(position)).map(f32::to_bits));
        // A program's attention layers differ in their windows at most.
        if let Some(Op::Attention { shape, .. }) = program.ops().find(|op| matches!(op, Op::Attention { .. }))
        {
            chunk.row_table =
                RowTable::append(tables, &Vec::from_iter(rows.iter().map(|(_, row)| *row)), shape);
        }
        if program.is_recurrent() {
            chunk.chain_table = ChainTable::append(
                tables,
                &if first_node.is_some() { leaf_chains(rows) } else { run_chains(rows) },
            );
        }
        self.chunks.push(chunk);
    }
}

fn run_chains(rows: &[(SequenceId, Row)]) -> Vec<Chain> {
    let mut end = 0;
    let chains = rows.chunk_by(|a, b| a.0 == b.0).map(|run| {
        end += run.len() as u32;
        Chain {
            unit: run[0].0.0,
            rows: (end - run.len() as u32..end).collect(),
            fresh: run[0].1.position == 0,
            commit: true,
        }
    });
    chains.collect()
}

/// A chain from the sequence's end to each leaf. Where chains share nodes they compute the same
/// values, which costs far less than a copy of the state for each node would.
fn leaf_chains(rows: &[(SequenceId, Row)]) -> Vec<Chain> {
    let masks: Vec<u128> = rows.iter().map(|(_, row)| bytemuck::cast(row.branch)).collect();
    let leaves =
        masks.iter().filter(|&&mask| masks.iter().all(|&other| other == mask || other & mask != mask));
    let unit = rows[0].0.0;
    let fresh = rows[0].1.trunk == 0;
    leaves
        .map(|mask| Chain {
            unit,
            rows: (0..128).filter(|node| mask >> node & 1 == 1).collect(),
            fresh,
            commit: false,
        })
        .collect()
}
