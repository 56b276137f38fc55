//! The activations and scratch of a pass.

use crate::{error::Result, gpu::{Buffer, Gpu}, kernels::{attention::{self, RowTable}, logits::{CANDIDATES, Candidate, Summary}, recurrent::ChainTable}, program::{ActivationId, Op, Program, RESIDUAL}};

/// How much one sweep of the weights can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub rows: u32,
    /// Rows go through a stage so many at a time. Few activations are kept for them all.
    pub chunk_rows: u32,
    pub logit_rows: u32,
    /// The nodes that a branch may have.
    pub draft_rows: u32,
    /// The entries of all the page tables.
    pub page_entries: u64,
}

/// Either the size of each of a workspace's buffers, or the buffers.
pub struct Parts<T> {
    /// By activation: if it is kept, one for each chunk.
    kept: Vec<Vec<T>>,
    /// By activation. In the residual's place are those of its rows that need logits.
    activations: Vec<T>,
    pub partials: T,
    pub tables: T,
    /// For each expert that a row chose, the row and its weight.
    pub routes: T,
    pub summaries: T,
    pub candidates: T,
    /// For each recurrent stage, its three inputs for every node of the branch.
    pub branch_inputs: Vec<Vec<T>>,
}

pub type Workspace = Parts<Buffer>;

impl Parts<u64> {
    pub fn sizes(program: &Program, capacity: Capacity) -> Self {
        let Capacity { rows, chunk_rows, logit_rows, draft_rows, page_entries } = capacity;
        let bytes = |activation, rows: u32| 4 * u64::from(program.width(activation)) * u64::from(rows);
        let partials = program.ops().map(|op| match op {
            Op::Attention { shape, .. } => attention::partial_bytes(shape, chunk_rows),
            // It also carries copies of the state, a piece at a time.
            Op::DeltaNet { shape, .. } => 4 * u64::from(shape.state_words()).min(1 << 18),
            _ => 0,
        });
        let kept_inputs = |op: &Op| match *op {
            Op::DeltaNet { input, decay, strength, .. } if draft_rows > 0 => {
                [input, decay, strength].map(|id| bytes(id, draft_rows)).to_vec()
            }
            _ => Vec::new(),
        };
        let row_words =
            RowTable::ROW_WORDS + ChainTable::ROW_WORDS + 2 * program.rope.frequencies.len() as u64;
        let ids = (0..program.activations.len()).map(ActivationId);
        let is_kept = |id: ActivationId| program.activations[id.0].is_kept;
        let chunks = |id| if is_kept(id) { rows.div_ceil(chunk_rows) as usize } else { 0 };
        let shared_rows = |id| match id {
            _ if id == RESIDUAL || id == program.logits => logit_rows,
            _ if is_kept(id) => 0,
            _ => chunk_rows,
        };
        Self {
            kept: ids.clone().map(|id| vec![bytes(id, chunk_rows); chunks(id)]).collect(),
            activations: ids.map(|id| bytes(id, shared_rows(id))).collect(),
            routes: program.routed().map_or(0, |routed| 8 * u64::from(rows) * u64::from(routed.chosen)),
            partials: partials.max().unwrap_or(0),
            tables: 4 * (u64::from(rows) * row_words + page_entries + u64::from(draft_rows * draft_rows)),
            candidates: u64::from(logit_rows) * (CANDIDATES * size_of::<Candidate>()) as u64,
            branch_inputs: program
                .stages
                .iter()
                .map(|stage| stage.ops.iter().flat_map(kept_inputs).collect())
                .collect(),
            summaries: u64::from(logit_rows) * size_of::<Summary>() as u64,
        }
    }

    fn all(&self) -> impl Iterator<Item = u64> {
        (self.kept.iter().chain(&self.branch_inputs).flatten())
            .chain(&self.activations)
            .chain([&self.partials, &self.tables, &self.routes, &self.summaries, &self.candidates])
            .copied()
    }

    pub fn total_bytes(&self) -> u64 {
        self.all().map(Buffer::padded).sum()
    }

    pub fn largest_bytes(&self) -> u64 {
        self.all().max().unwrap_or(0)
    }

    pub fn allocate(&self, gpu: &Gpu) -> Result<Workspace> {
        let allocate = |bytes: &u64| gpu.allocate("activations", *bytes, Usage::Storage);
        let lists = |lists: &[Vec<u64>]| -> Result<_> {
            lists.iter().map(|list| list.iter().map(allocate).collect()).collect()
        };
        Ok(Workspace {
            kept: lists(&self.kept)?,
            routes: allocate(&self.routes)?,
            activations: self.activations.iter().map(allocate).collect::<Result<_>>()?,
            partials: allocate(&self.partials)?,
            tables: allocate(&self.tables)?,
            summaries: allocate(&self.summaries)?,
            candidates: allocate(&self.candidates)?,
            branch_inputs: lists(&self.branch_inputs)?,
        })
    }
}

impl Workspace {
    /// The head has no chunk: its residual stream is the rows that need logits.
    pub fn activation(&self, activation: ActivationId, chunk: Option<usize>) -> &Buffer {
        chunk.and_then(|chunk| self.kept[activation.0].get(chunk)).unwrap_or(&self.activations[activation.0])
    }
}
