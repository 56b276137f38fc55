//! Gives each bucket a tier.
//!
//! A pass reads the weights in a cycle, where evicting the least recently used would hit nothing,
//! so tiers are fixed between plans. Only experts trade theirs.

use std::sync::Arc;

use super::buckets::Buckets;
use crate::{backend::HOST_ALIGNMENT, random::GOLDEN_RATIO};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Vram,
    Ram,
    Disk,
}

/// All that a streamer needs to know of a plan.
#[derive(Clone)]
pub struct Layout {
    pub buckets: Arc<Buckets>,
    pub tiers: Vec<Tier>,
    /// How many streamed buckets kernels can use at once.
    pub slots: usize,
    /// How many more can be on their way.
    pub lookahead: usize,
}

impl Layout {
    /// The memory that the buckets take there.
    pub fn memory_in(&self, tier: Tier) -> u64 {
        let alignment = if tier == Tier::Ram { HOST_ALIGNMENT } else { 1 };
        let placed = self.buckets.buckets.iter().zip(&self.tiers).filter(|(_, at)| **at == tier);
        placed.map(|(bucket, _)| bucket.bytes.next_multiple_of(alignment)).sum()
    }

    pub fn streams(&self) -> bool {
        self.slots > 0
    }

    /// A helping CPU reads from the disk through buffers of its own.
    pub fn for_helper(&self) -> Self {
        Self { lookahead: self.lookahead.max(4), ..self.clone() }
    }

    pub fn transit_bytes(&self) -> u64 {
        (self.slots + self.lookahead) as u64 * self.buckets.largest_bytes()
    }

    /// The stored bytes of the weights that live there.
    pub fn bytes_in(&self, tier: Tier) -> u64 {
        (self.buckets.buckets.iter().zip(&self.tiers))
            .filter(|(_, at)| **at == tier)
            .map(|(p, _)| p.stored_bytes)
            .sum()
    }
}

/// Any first or last part of the golden-ratio order is spread evenly over the pass, so the link
/// works while resident buckets compute. VRAM fills from its front and RAM from its back, so a
/// change in one budget moves few buckets.
pub fn place(buckets: &Buckets, mut vram_bytes: u64, ram_bytes: u64) -> Vec<Tier> {
    let mut tiers = vec![Tier::Disk; buckets.buckets.len()];
    for index in golden_order(buckets) {
        if let Some(left) = vram_bytes.checked_sub(buckets.buckets[index].bytes) {
            tiers[index] = Tier::Vram;
            vram_bytes = left;
        }
    }
    fill_ram(buckets, &mut tiers, ram_bytes);
    tiers
}

/// Moves buckets from the disk.
pub fn fill_ram(buckets: &Buckets, tiers: &mut [Tier], mut ram_bytes: u64) {
    for index in golden_order(buckets).into_iter().rev() {
        let left = ram_bytes.checked_sub(buckets.buckets[index].bytes.next_multiple_of(HOST_ALIGNMENT));
        if let (Tier::Disk, Some(left)) = (tiers[index], left) {
            tiers[index] = Tier::Ram;
            ram_bytes = left;
        }
    }
}

fn golden_order(buckets: &Buckets) -> Vec<usize> {
    let mut order = Vec::from_iter(0..buckets.buckets.len());
    order.sort_by_key(|&index| (index as u64 + 1).wrapping_mul(GOLDEN_RATIO));
    order
}
