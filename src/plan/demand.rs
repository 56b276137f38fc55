//! What the coming passes need, and how much of it a plan can carry.

use super::cache::{CacheShape, Pool};
use crate::backend::tables::PAGE_TOKENS;

/// Rows in one chunk get the same bits under every budget, so even the smallest plan holds a short prompt.
pub const MIN_ROWS: u32 = 32;

/// The units that one of the cache's pools must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnitDemand {
    /// With windows full, but no rows beyond them.
    pub between_passes: u32,
    /// If no page ever left a window.
    pub at_most: u32,
}

impl UnitDemand {
    pub fn plus(self, units: u32) -> Self {
        Self { between_passes: self.between_passes.saturating_add(units), at_most: self.at_most + units }
    }

    /// For passes of so many rows.
    pub fn units(self, pool: Pool, rows: u32) -> u32 {
        let in_a_pass = self.between_passes.saturating_add(rows.div_ceil(PAGE_TOKENS));
        self.at_most.min(in_a_pass).max(1).next_multiple_of(pool.step())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Demand {
    /// Wanted in one pass; a plan may carry fewer.
    pub rows: u32,
    /// Likewise.
    pub logit_rows: u32,
    /// Likewise; 0 if nothing is drafted.
    pub draft_rows: u32,
    /// The tokens of all the sequences together.
    pub tokens: u32,
    /// The entries of all their page tables, for one pool.
    pub table_entries: u32,
    /// By pool.
    pub units: Vec<UnitDemand>,
}

impl Demand {
    /// One sequence of so many tokens, a token a pass.
    pub fn decoding(cache: &CacheShape, tokens: u32) -> Self {
        Self::decoding_together(cache, tokens, 1)
    }

    pub fn decoding_together(cache: &CacheShape, tokens: u32, sequences: u32) -> Self {
        let units = |pool: &Pool| UnitDemand {
            between_passes: pool.most_kept_units().saturating_mul(sequences),
            at_most: pool.units_for(tokens) * sequences,
        };
        Self {
            rows: MIN_ROWS.max(sequences),
            logit_rows: sequences,
            draft_rows: 0,
            tokens: tokens * sequences,
            table_entries: Self::table_entries_for(tokens.div_ceil(PAGE_TOKENS) * sequences),
            units: cache.pools.iter().map(units).collect(),
        }
    }

    /// In steps, so that few changes of demand change the plan.
    pub fn table_entries_for(pages: u32) -> u32 {
        pages.next_power_of_two().max(256)
    }

    /// By pool, for passes of so many rows.
    pub fn units_for(&self, cache: &CacheShape, rows: u32) -> Vec<u32> {
        self.units.iter().zip(&cache.pools).map(|(demand, &pool)| demand.units(pool, rows)).collect()
    }
}

/// How much one pass can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub rows: u32,
    /// Rows go through a stage so many at a time. Few activations are kept for them all.
    pub chunk_rows: u32,
    pub logit_rows: u32,
    /// The nodes that all the trees of drafts may have together.
    pub draft_rows: u32,
    pub table_entries: u32,
}

impl Capacity {
    pub fn is_chunked(&self) -> bool {
        self.rows > self.chunk_rows
    }
}
