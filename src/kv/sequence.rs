//! One sequence's share of the cache.
//!
//! A sequence only grows, so its full pages never change and others can share them. Drafted tokens
//! lie after its end until some are accepted.

use crate::backend::tables::{NO_PAGE, PAGE_TOKENS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceId(pub(super) usize);

#[derive(Clone, Copy)]
pub struct DraftNode {
    /// A bit for itself and for each of its ancestors, by their places in the sequence's tree.
    pub ancestors: u128,
    /// Its place among the drafted rows of all sequences.
    pub row: u32,
}

#[derive(Default)]
pub struct Sequence {
    /// By pool: its page table, or its one recurrent state.
    pub units: Vec<Vec<u32>>,
    pub length: u32,
    /// Room is reserved for so many tokens, so that a budget too small for them fails at once.
    pub expected_length: u32,
    /// All of it is rotated by LongRoPE's long factors.
    pub is_long: bool,
    pub drafts: Vec<DraftNode>,
}

impl Sequence {
    /// Where in a pool's layers a token lies.
    pub fn slot(&self, pool: usize, index: u32) -> u32 {
        self.units[pool][(index / PAGE_TOKENS) as usize] * PAGE_TOKENS + index % PAGE_TOKENS
    }

    /// How many of its first pages have left the window.
    pub fn freed_pages(&self, pool: usize) -> usize {
        self.units[pool].partition_point(|&page| page == NO_PAGE)
    }

    pub fn held(&self, pool: usize) -> &[u32] {
        &self.units[pool][self.freed_pages(pool)..]
    }
}
