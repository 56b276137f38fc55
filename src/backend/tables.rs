//! How the KV cache is laid out, and the tables that tell kernels about each row of a pass.

use crate::program::{AttentionShape, IndexShape};

pub const PAGE_TOKENS: u32 = 16;
/// In a page table, for a page that has left the window. No cache has so many.
pub const NO_PAGE: u32 = (1 << 27) - 1;
/// A row's mask has so many bits.
pub const MAX_DRAFT_ROWS: u32 = 128;

/// The precision of the KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum CacheType {
    /// 16-bit floats.
    #[default]
    F16,
    /// Bytes, with a scale for each 32. It takes about half the memory, and is less exact.
    Q8,
}

impl CacheType {
    /// The values of `Q8` that share a scale.
    pub(crate) const BLOCK: u32 = 32;
}

/// Where one kind of entry lies in a token's slot. An entry is a head's key, its value and, for `Q8`, a word
/// for each block that holds the key's and the value's largest magnitudes as bfloat16.
#[derive(Clone, Copy, Debug)]
pub struct Entries {
    pub cache_type: CacheType,
    pub heads: u32,
    pub width: u32,
    /// 1 where there is no value.
    pub sides: u32,
    pub first_word: u32,
    pub slot_words: u32,
}

impl Entries {
    /// A slot starts with them.
    pub fn of(shape: &AttentionShape, cache_type: CacheType) -> Self {
        let sides = if shape.latent_width.is_some() { 1 } else { 2 };
        let own = Self {
            cache_type,
            heads: shape.kv_heads,
            width: shape.head_width,
            sides,
            first_word: 0,
            slot_words: 0,
        };
        let index_words = shape.index.map_or(0, |index| Self { width: index.width, sides: 2, ..own }.words());
        Self { slot_words: own.heads * own.words() + index_words, ..own }
    }

    /// An indexer's one entry follows.
    pub fn of_index(shape: &AttentionShape, index: &IndexShape, cache_type: CacheType) -> Self {
        let before = Self::of(shape, cache_type);
        Self { heads: 1, width: index.width, sides: 2, first_word: before.heads * before.words(), ..before }
    }

    /// Of one entry.
    pub fn words(&self) -> u32 {
        match self.cache_type {
            CacheType::F16 => self.sides * self.width / 2,
            CacheType::Q8 => self.sides * self.width / 4 + self.width.div_ceil(CacheType::BLOCK),
        }
    }
}

/// The layout is shaders/common/rows.wgsl's.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Row {
    /// Where its key and value go.
    pub slot: u32,
    /// Where its sequence's page table starts.
    pub pages_at: u32,
    pub position: u32,
    /// It sees every entry of its sequence before this one, within the window.
    pub trunk: u32,
    /// Which of the following entries it sees: itself and its ancestors, in a tree of drafts.
    pub ancestors: [u32; 4],
}

impl Row {
    pub fn keys_start(&self, window: Option<u32>) -> u32 {
        (self.position + 1).saturating_sub(window.unwrap_or(u32::MAX))
    }

    pub fn keys_end(&self) -> u32 {
        self.trunk + 128 - bytemuck::cast::<_, u128>(self.ancestors).leading_zeros()
    }

    pub fn sees(&self, key: u32, window: Option<u32>) -> bool {
        match key.checked_sub(self.trunk) {
            None => key >= self.keys_start(window),
            Some(bit) => bit < 128 && bytemuck::cast::<_, u128>(self.ancestors) >> bit & 1 == 1,
        }
    }

    /// Where the cache holds this entry of its sequence.
    pub fn slot_of(&self, key: u32, tables: &[u32]) -> u32 {
        tables[(self.pages_at + key / PAGE_TOKENS) as usize] * PAGE_TOKENS + key % PAGE_TOKENS
    }
}

/// Where one chunk's rows are described in the tables, for one shape of attention.
#[derive(Clone, Debug, Default)]
pub struct RowTable {
    pub rows: u32,
    pub rows_at: u32,
    /// Blocks are rows of one sequence that a GPU's workgroup takes together.
    pub blocks_at: u32,
    pub blocks: u32,
    pub block_rows: u32,
    /// No row sees a key outside these.
    pub keys_start: u32,
    pub keys_end: u32,
    /// No row's slot is outside these.
    pub slots: std::ops::Range<u32>,
}

impl RowTable {
    /// The most words that a row adds to the tables.
    pub const ROW_WORDS: u64 = 12;

    /// The query heads that a workgroup takes together; all share a KV head.
    pub fn heads_together(shape: &AttentionShape) -> u32 {
        (1..=8).rev().find(|&heads| (shape.heads / shape.kv_heads).is_multiple_of(heads)).unwrap_or(1)
    }

    pub fn rows_together(shape: &AttentionShape, is_tiled: bool) -> u32 {
        // Their queries must fit in workgroup memory.
        let queries = if shape.head_width > 256 { 8 } else { 16 };
        if is_tiled { queries / Self::heads_together(shape) } else { 1 }
    }

    pub fn append(tables: &mut Vec<u32>, rows: &[Row], shape: &AttentionShape) -> Self {
        let rows_at = tables.len() as u32;
        tables.extend_from_slice(bytemuck::cast_slice(rows));
        let runs = || rows.chunk_by(|a, b| a.pages_at == b.pages_at);
        let keys_end = |rows: &[Row]| rows.iter().map(Row::keys_end).max().unwrap_or(0);
        let block_rows = Self::rows_together(shape, runs().count() * 2 <= rows.len());
        let blocks_at = tables.len() as u32;
        let mut first = 0;
        for block in runs().flat_map(|run| run.chunks(block_rows as usize)) {
            let lowest = block.iter().map(|row| row.position).min().unwrap_or(0);
            tables.extend([first, block.len() as u32, lowest, keys_end(block)]);
            first += block.len() as u32;
        }
        let slots = || rows.iter().map(|row| row.slot);
        Self {
            rows: first,
            rows_at,
            blocks_at,
            blocks: (tables.len() as u32 - blocks_at) / 4,
            block_rows,
            keys_start: rows.iter().map(|row| row.keys_start(shape.window)).min().unwrap_or(0),
            keys_end: keys_end(rows),
            slots: slots().min().unwrap_or(0)..slots().max().map_or(0, |last| last + 1),
        }
    }

    pub fn read<'a>(&self, tables: &'a [u32]) -> &'a [Row] {
        bytemuck::cast_slice(&tables[self.rows_at as usize..self.blocks_at as usize])
    }
}

/// Rows that follow one another in one sequence.
#[derive(Clone, Debug)]
pub struct Chain {
    /// Which recurrent state is the sequence's.
    pub unit: u32,
    pub rows: Vec<u32>,
    /// The sequence starts here, whatever its state holds.
    pub fresh: bool,
    /// The state moves on to the chain's end.
    pub commit: bool,
}

/// Where some chains are described in the tables.
#[derive(Clone, Debug, Default)]
pub struct ChainTable {
    pub chains_at: u32,
    pub chains: u32,
    pub steps: u32,
}

impl ChainTable {
    /// The most words that a row adds to the tables, if it lies on one chain.
    pub const ROW_WORDS: u64 = 5;

    /// The layout is shaders/common/chains.wgsl's.
    pub fn append(tables: &mut Vec<u32>, chains: &[Chain]) -> Self {
        let chains_at = tables.len() as u32;
        let first_row_at = chains_at + 4 * chains.len() as u32;
        let mut steps = 0;
        for chain in chains {
            let flags = u32::from(chain.fresh) | u32::from(chain.commit) << 1;
            tables.extend([chain.unit, first_row_at + steps, chain.rows.len() as u32, flags]);
            steps += chain.rows.len() as u32;
        }
        tables.extend(chains.iter().flat_map(|chain| &chain.rows));
        Self { chains_at, chains: chains.len() as u32, steps }
    }

    pub fn read(&self, tables: &[u32]) -> Vec<Chain> {
        let described = &tables[self.chains_at as usize..].as_chunks().0[..self.chains as usize];
        let chain = |&[unit, rows_at, length, flags]: &[u32; 4]| Chain {
            unit,
            rows: tables[rows_at as usize..][..length as usize].to_vec(),
            fresh: flags & 1 != 0,
            commit: flags & 2 != 0,
        };
        described.iter().map(chain).collect()
    }
}
