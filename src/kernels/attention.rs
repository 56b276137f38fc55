//! Attention over the paged cache, and the tables that tell its shaders about each row.

use super::Segment;
use crate::{
    error::Result,
    gpu::{Buffer, Commands, Dispatch, Variant},
    program::{AttentionShape, Steps},
};

pub const PAGE_TOKENS: u32 = 16;
/// A few rows have their keys split among workgroups, into at most this many parts in all.
const SPLIT_ROWS: u32 = 32;
const MIN_SPLIT_KEYS: u32 = 256;
/// Keeps a thread's loops far below the 65,535 iterations at which older Mesa ends them silently.
const MAX_SPLIT_KEYS: u32 = 8192;

/// The layout is shaders/common/rows.wgsl's.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Row {
    pub slot: u32,
    pub pages_at: u32,
    pub position: u32,
    /// It sees every entry of its sequence before this one.
    pub trunk: u32,
    /// Which of the following entries it sees: itself and its ancestors, in a tree of drafts.
    pub branch: [u32; 4],
}

impl Row {
    fn keys_end(&self) -> u32 {
        self.trunk + 128 - bytemuck::cast::<_, u128>(self.branch).leading_zeros()
    }
}

/// Where one chunk's rows are described in the tables.
#[derive(Clone, Debug, Default)]
pub struct RowTable {
    pub rows: u32,
    rows_at: u32,
    blocks_at: u32,
    blocks: u32,
    block_rows: u32,
    keys_end: u32,
}

/// The query heads that a workgroup takes together; all share a KV head.
fn heads_together(shape: &AttentionShape) -> u32 {
    (1..=8).rev().find(|&heads| (shape.heads / shape.kv_heads).is_multiple_of(heads)).unwrap_or(1)
}

fn rows_together(shape: &AttentionShape, tiled: bool) -> u32 {
    if tiled { 16 / heads_together(shape) } else { 1 }
}

pub(super) fn variant(shape: &AttentionShape, tiled: bool) -> Variant {
    let rows = rows_together(shape, tiled);
    let heads = heads_together(shape);
    Variant::new("attention.wgsl", &[("ROWS", rows), ("HEADS", heads), ("QUADS", shape.head_width / 4)])
}

impl RowTable {
    /// The most words that a row adds to the tables.
    pub const ROW_WORDS: u64 = 12;

    /// Appends the rows, and the blocks of one sequence's rows that workgroups take.
    pub fn append(tables: &mut Vec<u32>, rows: &[Row], shape: &AttentionShape) -> Self {
        let rows_at = tables.len() as u32;
        tables.extend_from_slice(bytemuck::cast_slice(rows));
        let runs = || rows.chunk_by(|a, b| a.pages_at == b.pages_at);
        let block_rows = rows_together(shape, runs().count() * 2 <= rows.len());
        let blocks_at = tables.len() as u32;
        let mut first = 0;
        for block in runs().flat_map(|run| run.chunks(block_rows as usize)) {
            let lowest = block.iter().map(|row| row.position).min().unwrap_or(0);
            tables.extend([
                first,
                block.len() as u32,
                lowest,
                block.iter().map(Row::keys_end).max().unwrap_or(0),
            ]);
            first += block.len() as u32;
        }
        let keys_end = rows.iter().map(Row::keys_end).max().unwrap_or(0);
        Self {
            rows: first,
            rows_at,
            blocks_at,
            blocks: (tables.len() as u32 - blocks_at) / 4,
            block_rows,
            keys_end,
        }
    }
}

/// The scratch that attention needs for chunks of so many rows.
pub fn partial_bytes(shape: &AttentionShape, rows: u32) -> u64 {
    u64::from(rows.max(SPLIT_ROWS)) * u64::from(shape.heads) * u64::from(shape.head_width + 4) * 4
}

pub struct Attention<'a> {
    pub shape: AttentionShape,
    pub tables: &'a Buffer,
    pub rows: &'a RowTable,
    pub cache: &'a [Segment<'a>],
    pub queries: &'a Buffer,
    pub keys: &'a Buffer,
    pub values: &'a Buffer,
    pub gates: Option<&'a Buffer>,
    pub partials: &'a Buffer,
    pub output: &'a Buffer,
}

impl Attention<'_> {
    pub fn record(&self, commands: &mut Commands, steps: Steps) -> Result<()> {
        let AttentionShape { heads, kv_heads, head_width, .. } = self.shape;
        let rows = self.rows.rows;
        for segment in self.cache.iter().filter(|_| steps != Steps::Attend) {
            let [first_slot, slots] = [segment.first_unit, segment.units].map(|pages| pages * PAGE_TOKENS);
            commands.dispatch(Dispatch {
                variant: &Variant::new("cache_store.wgsl", &[]),
                parameters: &[self.rows.rows_at, first_slot, slots, kv_heads, head_width / 2],
                bindings: &[self.tables.read(), self.keys.read(), self.values.read(), segment.buffer.write()],
                workgroups: [(kv_heads * head_width / 2).div_ceil(64), rows, 1],
                work: u64::from(rows * kv_heads * head_width),
            })?;
        }
        if steps == Steps::Store {
            return Ok(());
        }
        let splits = self.rows.keys_end.div_ceil(MIN_SPLIT_KEYS).min(SPLIT_ROWS / rows).max(1);
        self.attend(commands, splits)?;
        let gates = self.gates.map(Buffer::read);
        let bindings: Vec<_> = [self.partials.read(), self.output.write()].into_iter().chain(gates).collect();
        commands.dispatch(Dispatch {
            variant: &Variant::new("attention_merge.wgsl", &[("GATED", self.gates.is_some().into())]),
            parameters: &[heads, head_width / 4, splits],
            bindings: &bindings,
            workgroups: [(heads * head_width / 4).div_ceil(64), rows, 1],
            work: u64::from(rows * splits) * u64::from(heads * head_width),
        })
    }

    /// A long context takes several dispatches, each resuming the last, so that none runs long.
    fn attend(&self, commands: &mut Commands, splits: u32) -> Result<()> {
        let AttentionShape { heads, kv_heads, head_width, window } = self.shape;
        let RowTable { rows_at, blocks_at, blocks, block_rows, keys_end, .. } = *self.rows;
        let together = heads_together(&self.shape);
        let variant = variant(&self.shape, block_rows > 1);
        // A multiply-add here takes about as long as four in a matrix product.
        let key_work = 8 * u64::from(blocks * block_rows) * u64::from(heads * head_width);
        let affordable = (commands.gpu.capabilities.work_limit() / key_work / u64::from(splits))
            .min(MAX_SPLIT_KEYS.into());
        let split_keys = keys_end.div_ceil(splits).min(affordable.max(1) as u32).next_multiple_of(64);
        let window = window.unwrap_or(1 << 30);
        let scale = f32::to_bits(1.0 / (head_width as f32).sqrt());
        let mut resume = 0;
        for first_key in (0..keys_end).step_by((split_keys * splits) as usize) {
            for segment in self.cache {
                let [first_slot, slots] =
                    [segment.first_unit, segment.units].map(|pages| pages * PAGE_TOKENS);
                commands.dispatch(Dispatch {
                    variant: &variant,
                    parameters: &[
                        rows_at, first_slot, slots, blocks_at, heads, kv_heads, first_key, split_keys,
                        splits, window, resume, scale,
                    ],
                    bindings: &[
                        self.tables.read(),
                        self.queries.read(),
                        segment.buffer.read(),
                        self.partials.write(),
                    ],
                    workgroups: [blocks, heads / together, splits],
                    work: key_work * u64::from(split_keys * splits),
                })?;
                resume = 1;
            }
        }
        Ok(())
    }
}
