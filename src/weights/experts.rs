//! The expert cache: gives the places in VRAM and in RAM to the experts that are used most.
//!
//! A layout says only how many buckets of each size are in each tier. Buckets of one size trade
//! places just before one of them is read, so a trade allocates nothing and reads nothing extra,
//! unless it lifts a bucket out of RAM.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{residence::Residence, streamer::Streamer};
use crate::{
    backend::{Backend, Buffer, Place},
    error::Result,
    plan::{Layout, Tier},
    random::GOLDEN_RATIO,
    size::MIB,
};

/// Small buckets share a buffer, since drivers round allocations up and limit their number.
const SLAB_BYTES: u64 = 32 * MIB;
/// If all are resident: a layer that the device routes takes a dispatch for each slab that it spans.
const RESIDENT_SLAB_BYTES: u64 = 512 * MIB;
/// Passes after which a use counts for half.
const HALF_LIFE: u32 = 256;

/// The buckets of one size.
#[derive(Default)]
struct Class {
    members: Vec<usize>,
    slabs: Vec<Buffer>,
    /// Those in VRAM and those in RAM when the pass began, the least used last.
    coldest: [Vec<usize>; 2],
}

impl Class {
    /// How many more of its buckets the layout has in this tier than there are.
    fn lack(&self, tier: Tier, streamer: &Streamer) -> isize {
        let planned = self.members.iter().filter(|&&bucket| streamer.layout.tiers[bucket] == tier);
        let placed = self.members.iter().filter(|&&bucket| streamer.residences[bucket].tier() == tier);
        planned.count() as isize - placed.count() as isize
    }

    /// Those in a tier, the most used first. Equals are spread over the layers, so that each has some hits.
    fn ranked(&self, tier: Tier, residences: &[Residence], uses: &[u32]) -> Vec<usize> {
        let mut buckets =
            Vec::from_iter(self.members.iter().copied().filter(|&bucket| residences[bucket].tier() == tier));
        buckets.sort_by_key(|&bucket| (Reverse(uses[bucket]), (bucket as u64).wrapping_mul(GOLDEN_RATIO)));
        buckets
    }
}

pub struct ExpertCache {
    classes: BTreeMap<u64, Class>,
    /// By bucket, the recent passes that used it.
    uses: Vec<u32>,
    passes: u32,
}

impl ExpertCache {
    pub(super) fn new(layout: &Layout) -> Self {
        let mut classes = BTreeMap::<_, Class>::new();
        for (index, bucket) in layout.buckets.buckets.iter().enumerate() {
            classes.entry(bucket.bytes).or_default().members.push(index);
        }
        let uses = vec![0; layout.tiers.len()];
        Self { classes, uses, passes: 0 }
    }

    /// Frees the places that the layout has too few of.
    pub(super) fn shrink(&mut self, streamer: &mut Streamer) {
        for class in self.classes.values_mut() {
            while class.lack(Tier::Vram, streamer) < 0
                && let Some(slab) = class.slabs.pop()
            {
                for &bucket in &class.members {
                    if matches!(&streamer.residences[bucket], Residence::Vram { buffer, .. } if buffer.is(&slab))
                    {
                        streamer.residences[bucket] = Residence::Disk;
                    }
                }
            }
            let excess = (-class.lack(Tier::Ram, streamer)).max(0) as usize;
            for bucket in
                class.ranked(Tier::Ram, &streamer.residences, &self.uses).into_iter().rev().take(excess)
            {
                streamer.residences[bucket] = Residence::Disk;
            }
        }
    }

    /// Makes the places that the layout has more of. They go to buckets that have none, so that
    /// nothing that was read is lost.
    pub(super) fn grow(
        &mut self,
        streamer: &mut Streamer,
        backend: &dyn Backend,
        max_binding_bytes: u64,
    ) -> Result<()> {
        let slab_bytes =
            if streamer.layout.streams() { SLAB_BYTES } else { RESIDENT_SLAB_BYTES }.min(max_binding_bytes);
        for (&bytes, class) in &mut self.classes {
            let [vram, ram] = [Tier::Vram, Tier::Ram].map(|tier| class.lack(tier, streamer) as usize);
            let mut unplaced = class.ranked(Tier::Disk, &streamer.residences, &self.uses);
            // A layer's experts then span few slabs.
            unplaced[..vram].sort_unstable();
            for buckets in unplaced[..vram].chunks((slab_bytes / bytes).max(1) as usize) {
                let slab = backend.allocate("weights", bytes * buckets.len() as u64, Place::Device)?;
                for (&bucket, place) in buckets.iter().zip(0..) {
                    streamer.residences[bucket] = Residence::within(backend, &slab, place * bytes);
                }
                class.slabs.push(slab);
            }
            for &bucket in &unplaced[vram..][..ram] {
                streamer.residences[bucket] = Residence::allocate(backend, Tier::Ram, bytes)?;
            }
        }
        Ok(())
    }

    pub fn begin_pass(&mut self, streamer: &Streamer) {
        self.passes = (self.passes + 1) % HALF_LIFE;
        if self.passes == 0 {
            self.uses.iter_mut().for_each(|uses| *uses /= 2);
        }
        for class in self.classes.values_mut() {
            class.coldest = match streamer.layout.streams() {
                true => {
                    [Tier::Vram, Tier::Ram].map(|tier| class.ranked(tier, &streamer.residences, &self.uses))
                }
                false => Default::default(),
            };
        }
    }

    /// Counts these ascending buckets as used, and moves each to a better tier if it has earned that.
    pub fn note_use(
        &mut self,
        streamer: &mut Streamer,
        backend: &mut dyn Backend,
        wanted: &[usize],
    ) -> Result<()> {
        streamer.pause(backend)?;
        for &bucket in wanted {
            self.uses[bucket] += 1;
            self.promote(streamer, bucket, wanted);
        }
        backend.monitor().trace.count(|counts| {
            for &bucket in wanted {
                let bytes = streamer.layout.buckets.buckets[bucket].stored_bytes;
                let source = streamer.residences[bucket].source();
                counts.expert_bytes += bytes;
                counts.expert_vram_bytes += if source == Tier::Vram { bytes } else { 0 };
                counts.expert_ram_bytes += if source == Tier::Ram { bytes } else { 0 };
            }
        });
        Ok(())
    }

    fn promote(&mut self, streamer: &mut Streamer, bucket: usize, wanted: &[usize]) {
        let Streamer { residences, layout, .. } = streamer;
        let Some(class) = self.classes.get_mut(&layout.buckets.buckets[bucket].bytes) else { return };
        for (coldest, tier) in class.coldest.iter_mut().zip([Tier::Vram, Tier::Ram]) {
            if residences[bucket].tier() == tier {
                return;
            }
            let is_out =
                |rival: &mut usize| residences[*rival].tier() != tier || wanted.binary_search(rival).is_ok();
            while coldest.pop_if(is_out).is_some() {}
            // Leaving VRAM may cost both a read from the disk, so it takes a clear lead.
            let to_beat = |uses| if tier == Tier::Vram && uses > 0 { 2 * uses + 2 } else { uses };
            if let Some(rival) = coldest.pop_if(|rival| self.uses[bucket] > to_beat(self.uses[*rival])) {
                residences.swap(bucket, rival);
                residences[bucket].set_filled(false);
                residences[rival].set_filled(false);
                return;
            }
        }
    }
}
