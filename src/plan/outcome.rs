//! A plan: where everything lives, and what that adds up to.

use std::ops::Range;

use super::{
    buckets::Partition,
    demand::{Capacity, Demand},
    placement::{Layout, Tier},
};

#[derive(Clone)]
pub struct Plan {
    pub demand: Demand,
    pub capacity: Capacity,
    /// The weights that every pass reads.
    pub dense: Layout,
    /// Empty for a dense model.
    pub experts: Layout,
    /// For each stage, the buckets on the device together while it runs. Without these, each
    /// bucket is let go as soon as it has been used.
    pub holds: Option<Vec<Range<usize>>>,
    /// By pool of the cache.
    pub units: Vec<u32>,
    /// By layer of the cache: whether it lives on the host.
    pub spilled: Vec<bool>,
    /// The CPU takes part. Each stage is then in VRAM whole or not at all, and spilled layers are the CPU's.
    pub is_helped: bool,
    /// For writes other than weights.
    pub transfer_bytes: u64,
    /// Tells the device where each expert lies. 0 unless it is to choose them itself.
    pub directory_bytes: u64,
    /// Activations, norms and the like.
    pub scratch_bytes: u64,
    /// On the device, with the room that spilled layers are copied into.
    pub cache_bytes: u64,
    pub host_cache_bytes: u64,
    /// All the device memory.
    pub vram_bytes: u64,
    /// The host memory that the plan leaves unused.
    pub spare_host_bytes: u64,
}

impl Plan {
    pub fn layouts(&self) -> impl Iterator<Item = &Layout> {
        [&self.dense, &self.experts].into_iter()
    }

    pub fn partition(&self) -> Partition {
        Partition { dense: self.dense.buckets.clone(), experts: self.experts.buckets.clone() }
    }

    pub fn streamed_layout(&self) -> Option<&Layout> {
        self.layouts().find(|layout| layout.streams())
    }

    pub fn streams(&self) -> bool {
        self.streamed_layout().is_some()
    }

    /// Whether it streams a kind of weight that the other keeps resident.
    pub fn streams_more_than(&self, other: &Self) -> bool {
        self.layouts().zip(other.layouts()).any(|(own, other)| own.streams() && !other.streams())
    }

    pub fn transit_bytes(&self) -> u64 {
        self.layouts().map(Layout::transit_bytes).sum()
    }

    /// The stored bytes of the weights that live there. Of the experts, only a share counts.
    pub fn bytes_in(&self, tier: Tier, expert_share: f64) -> u64 {
        self.dense.bytes_in(tier) + (self.experts.bytes_in(tier) as f64 * expert_share) as u64
    }
}
