//! Chooses the stages that stay in VRAM where the CPU helps. Each is there whole, with its cache, or not at all.

use super::{buckets::Buckets, cache::CacheShape, placement::Tier};
use crate::program::Program;

pub struct Residents {
    /// By bucket: in VRAM, or else for now on the disk.
    pub tiers: Vec<Tier>,
    /// By layer of the cache.
    pub spilled: Vec<bool>,
    /// Weights and cache.
    pub bytes: u64,
}

pub struct Candidates<'a> {
    pub program: &'a Program,
    pub buckets: &'a Buckets,
    pub cache: &'a CacheShape,
    /// By pool.
    pub units: &'a [u32],
}

impl Candidates<'_> {
    /// They are the last stages, in one run. So a token costs one hand-over, and no resident stage waits in the
    /// GPU's queue behind the weights of a later one.
    pub fn choose(&self, room: u64) -> Residents {
        // The head gains least, since few rows need it, but a large one may leave much unused.
        let [head_last, head_first] = [false, true].map(|is_head_first| {
            let mut residents = Residents {
                tiers: vec![Tier::Disk; self.buckets.buckets.len()],
                spilled: vec![true; self.cache.layers.len()],
                bytes: 0,
            };
            let head = self.program.stages.len();
            let has_head = is_head_first && self.take(head, room, &mut residents);
            for stage in (0..head).rev() {
                if !self.take(stage, room, &mut residents) {
                    break;
                }
            }
            if !has_head {
                self.take(head, room, &mut residents);
            }
            residents
        });
        if head_first.bytes / 9 * 8 > head_last.bytes { head_first } else { head_last }
    }

    /// Says whether there was room.
    fn take(&self, index: usize, room: u64, residents: &mut Residents) -> bool {
        let stage = self.program.stages.get(index).unwrap_or(&self.program.head);
        let span = self.buckets.spanning(stage.matrices());
        // A shared cache lies with the stage that writes it, since the CPU could not reach it in VRAM.
        let layer = self.cache.stage_layers.get(index).copied().flatten().filter(|_| stage.writes_cache());
        let pool = layer.map(|layer| self.cache.layers[layer]);
        let bytes = self.buckets.buckets[span.clone()].iter().map(|bucket| bucket.bytes).sum::<u64>()
            + pool.map_or(0, |pool| u64::from(self.units[pool]) * self.cache.pools[pool].unit_bytes());
        let fits = residents.bytes + bytes <= room;
        if fits {
            residents.bytes += bytes;
            residents.tiers[span].fill(Tier::Vram);
            layer.inspect(|&layer| residents.spilled[layer] = false);
        }
        fits
    }
}
