//! Hands the budget out, for one partition of the weights and one size of pass.
//!
//! In order of their claim: scratch; the least transit that works; a second staging buffer, so that
//! reading overlaps computing; the cache; deeper prefetching; resident weights, the dense ones first.

use std::{ops::Range, sync::Arc};

use super::{
    buckets::{Buckets, Partition},
    cache::CacheShape,
    demand::{Capacity, Demand},
    division::Help,
    machine::Machine,
    outcome::Plan,
    placement::{Layout, Tier, fill_ram, place},
    residents::Candidates,
    scratch::Scratch,
    settings::{Mode, Settings},
};
use crate::{
    backend::{Buffer, kernel::ExpertTile},
    model::Weights,
    program::{Program, Stage},
    size::MIB,
};

const LOOKAHEAD: u64 = 4;

/// The bytes that nothing has claimed yet.
struct Unclaimed(u64);

impl Unclaimed {
    fn take(&mut self, bytes: u64) -> Option<()> {
        self.0 = self.0.checked_sub(bytes)?;
        Some(())
    }

    /// Gives the transit more staging buffers, up to `wanted` in all.
    fn deepen(&mut self, transit: &mut Transit, wanted: u64) {
        let affordable = self.0.checked_div(transit.bucket_bytes).unwrap_or(0);
        let more = wanted.saturating_sub(transit.lookahead).min(affordable);
        transit.lookahead += more;
        self.0 -= more * transit.bucket_bytes;
    }
}

/// The buffers that one kind of weight passes through. With no slots, all of them are resident.
#[derive(Clone, Copy)]
struct Transit {
    bucket_bytes: u64,
    slots: u64,
    lookahead: u64,
}

impl Transit {
    fn least(buckets: &Buckets, slots: u64) -> Self {
        Self { bucket_bytes: buckets.largest_bytes(), slots, lookahead: 1 }
    }

    fn layout(&self, buckets: &Arc<Buckets>, tiers: Vec<Tier>) -> Layout {
        Layout {
            buckets: buckets.clone(),
            tiers,
            slots: self.slots as usize,
            lookahead: self.lookahead as usize,
        }
    }

    /// With the weights, if they are resident.
    fn bytes(&self, buckets: &Buckets) -> u64 {
        (self.slots + self.lookahead) * self.bucket_bytes
            + if self.slots == 0 { buckets.total_bytes() } else { 0 }
    }
}

/// Which kinds of weight stay on the device whole.
#[derive(Clone, Copy, PartialEq)]
enum Resident {
    All,
    Dense,
    Neither,
}

pub struct Allotment<'a> {
    pub program: &'a Program,
    pub weights: &'a Weights,
    pub cache: &'a CacheShape,
    pub settings: &'a Settings,
    pub machine: &'a Machine,
    pub help: Option<&'a Help>,
    pub demand: &'a Demand,
    pub partition: &'a Partition,
    pub capacity: Capacity,
}

impl Allotment<'_> {
    /// The least device memory with which there is a plan.
    pub fn minimum_bytes(&self) -> u64 {
        self.options().map(|resident| self.least_bytes(resident)).min().unwrap_or(u64::MAX / 2)
    }

    pub fn can_be_resident(&self) -> bool {
        self.options().next() == Some(Resident::All)
            && self.least_bytes(Resident::All) <= self.machine.vram_bytes
    }

    pub fn plan(&self) -> Option<Plan> {
        if Scratch::sizes(self.program, self.cache, self.capacity).largest_bytes()
            > self.machine.max_binding_bytes
        {
            return None;
        }
        let resident =
            self.options().find(|&resident| self.least_bytes(resident) <= self.machine.vram_bytes)?;
        let (mut dense, mut experts) = self.least_transits(resident);
        let mut unclaimed = Unclaimed(self.machine.vram_bytes - self.least_bytes(resident));
        if !self.settings.no_prefetch && resident == Resident::Neither {
            unclaimed.deepen(&mut dense, 2);
        }
        if let Some(help) = self.help.filter(|_| resident == Resident::Neither) {
            return self.place_stages(help, [dense, experts], unclaimed);
        }
        let spilled = self.claim_cache(resident, &mut unclaimed)?;
        if !self.settings.no_prefetch {
            unclaimed.deepen(&mut experts, self.expert_lookahead());
            let wanted = self.dense_lookahead(resident, dense.slots);
            unclaimed.deepen(&mut dense, wanted);
        }
        self.place_weights(resident, [dense, experts], spilled, unclaimed)
    }

    /// Those that the settings allow, the best first.
    fn options(&self) -> impl Iterator<Item = Resident> {
        let Partition { dense, experts } = self.partition;
        let is_allowed = move |resident: &Resident| match (resident, self.settings.mode) {
            (Resident::All, _) => dense.total_bytes() + experts.total_bytes() <= self.resident_cap(),
            (_, Mode::Resident) => false,
            (Resident::Dense, _) => experts.total_bytes() > 0 && dense.total_bytes() <= self.resident_cap(),
            (Resident::Neither, _) => true,
        };
        [Resident::All, Resident::Dense, Resident::Neither].into_iter().filter(is_allowed)
    }

    fn resident_cap(&self) -> u64 {
        match self.settings.mode {
            Mode::Stream => 0,
            Mode::Auto if self.machine.is_cpu => self.settings.ram_bytes.unwrap_or(u64::MAX),
            _ => u64::MAX,
        }
    }

    fn least_transits(&self, resident: Resident) -> (Transit, Transit) {
        let Partition { dense, experts } = self.partition;
        let most_held = self.holds().iter().flatten().map(Range::len).max().unwrap_or(1) as u64;
        let expert_slots = match resident {
            Resident::All => 0,
            _ if self.capacity.is_chunked() => experts.most_in_a_group as u64,
            _ => experts.most_in_a_group.min(1) as u64,
        };
        let dense_slots = if resident == Resident::Neither { most_held } else { 0 };
        (Transit::least(dense, dense_slots), Transit::least(experts, expert_slots))
    }

    fn least_bytes(&self, resident: Resident) -> u64 {
        let (dense, experts) = self.least_transits(resident);
        self.scratch_bytes(resident)
            + dense.bytes(&self.partition.dense)
            + experts.bytes(&self.partition.experts)
            + self.cache_bytes(&self.most_spilled(resident)).0
    }

    fn transfer_bytes(&self) -> u64 {
        if self.machine.is_cpu { 0 } else { self.partition.dense.largest_bytes().min(2 * MIB) }
    }

    fn directory_bytes(&self, resident: Resident) -> u64 {
        let tiles = self.weights.experts.len() * self.partition.experts.most_tiles_of_a_matrix;
        let is_wanted = resident == Resident::All && self.machine.routes_experts && tiles > 0;
        if is_wanted { Buffer::padded((tiles * size_of::<ExpertTile>()) as u64) } else { 0 }
    }

    fn scratch_bytes(&self, resident: Resident) -> u64 {
        self.machine.backend_bytes
            + self.transfer_bytes()
            + self.directory_bytes(resident)
            + Buffer::padded(self.weights.vector_bytes())
            + Scratch::sizes(self.program, self.cache, self.capacity).total_bytes()
    }

    fn units(&self) -> Vec<u32> {
        self.demand.units_for(self.cache, self.capacity.rows)
    }

    fn cache_bytes(&self, spilled: &[bool]) -> (u64, u64) {
        self.cache.bytes(&self.units(), spilled)
    }

    /// A byte of cache costs the link what a byte of weights does, but it never touches the disk. So
    /// the cache spills only if the dense weights stream.
    fn most_spilled(&self, resident: Resident) -> Vec<bool> {
        let has_room = self.machine.spill_bytes > 0 || self.help.is_some();
        vec![resident == Resident::Neither && has_room; self.cache.layers.len()]
    }

    /// Spills layers, the last first, until the rest fit.
    fn claim_cache(&self, resident: Resident, unclaimed: &mut Unclaimed) -> Option<Vec<bool>> {
        unclaimed.0 += self.cache_bytes(&self.most_spilled(resident)).0;
        let mut spilled = vec![false; self.cache.layers.len()];
        for layer in (0..spilled.len()).rev() {
            if self.cache_bytes(&spilled).0 <= unclaimed.0 {
                break;
            }
            spilled[layer] = true;
        }
        unclaimed.take(self.cache_bytes(&spilled).0)?;
        Some(spilled)
    }

    /// All of a token's experts are read at once, unless they are large beside the budget.
    fn expert_lookahead(&self) -> u64 {
        let experts = &self.partition.experts;
        let chosen = u64::from(self.program.most_chosen()) * experts.most_in_a_group as u64;
        let affordable = (self.machine.vram_bytes / 16).checked_div(experts.largest_bytes()).unwrap_or(0);
        chosen.min(affordable).max(LOOKAHEAD)
    }

    fn dense_lookahead(&self, resident: Resident, slots: u64) -> u64 {
        match self.settings.layers_per_batch {
            // These buffers serve only the first pass, and experts can use the room.
            _ if resident == Resident::Dense => 2,
            // A batch of layers is read while the one before it computes.
            Some(_) => slots.max(LOOKAHEAD),
            None => LOOKAHEAD,
        }
    }

    /// By stage, the buckets that it needs together.
    fn holds(&self) -> Option<Vec<Range<usize>>> {
        // Where the CPU helps, a layer's stages may go to different processors.
        let batch_layers =
            self.settings.layers_per_batch.filter(|_| self.help.is_none()).map(|layers| layers as usize);
        let together =
            |a: &Stage, b: &Stage| batch_layers.is_some_and(|layers| a.layer / layers == b.layer / layers);
        let spans = |batch: &[Stage]| {
            vec![self.partition.dense.spanning(batch.iter().flat_map(Stage::matrices)); batch.len()]
        };
        (self.capacity.is_chunked() || batch_layers.is_some())
            .then(|| self.program.stages.chunk_by(together).flat_map(spans).collect())
    }

    /// Where the CPU helps. The link needs slots for a whole stage, to fill while the CPU computes.
    fn place_stages(
        &self,
        help: &Help,
        [mut dense, mut experts]: [Transit; 2],
        mut left: Unclaimed,
    ) -> Option<Plan> {
        let Self { program, cache, .. } = *self;
        let buckets = &self.partition.dense;
        if !self.settings.no_prefetch && !matches!(help, Help::Share(1.0)) {
            let widest = program.stages.iter().map(|stage| buckets.spanning(stage.matrices()).len()).max();
            let affordable = left.0.min(self.machine.vram_bytes / 8) / dense.bucket_bytes;
            let more = (widest.unwrap_or(0) as u64).saturating_sub(dense.slots).min(affordable);
            dense.slots += more;
            left.take(more * dense.bucket_bytes)?;
            left.deepen(&mut experts, self.expert_lookahead());
        }
        let candidates = Candidates { program, buckets, cache, units: &self.units() };
        let residents = candidates.choose(left.0.min(self.resident_cap()));
        let dense = dense.layout(buckets, residents.tiers);
        left.0 += self.cache_bytes(&self.most_spilled(Resident::Neither)).0;
        left.take(dense.memory_in(Tier::Vram) + self.cache_bytes(&residents.spilled).0)?;
        // A stage on the CPU could not reach an expert in VRAM.
        let experts = experts.layout(&self.partition.experts, place(&self.partition.experts, 0, 0));
        self.fill_host(Resident::Neither, [dense, experts], residents.spilled, left)
    }

    /// Gives what is left of the device to weights.
    fn place_weights(
        &self,
        resident: Resident,
        transits: [Transit; 2],
        spilled: Vec<bool>,
        mut left: Unclaimed,
    ) -> Option<Plan> {
        let mut cap = Unclaimed(self.resident_cap());
        let mut in_vram = |buckets: &Arc<Buckets>, transit: Transit| {
            let room = if transit.slots == 0 { u64::MAX } else { left.0.min(cap.0) };
            let layout = transit.layout(buckets, place(buckets, room, 0));
            cap.take(layout.memory_in(Tier::Vram))?;
            left.take(if layout.streams() { layout.memory_in(Tier::Vram) } else { 0 })?;
            Some(layout)
        };
        let layouts =
            [in_vram(&self.partition.dense, transits[0])?, in_vram(&self.partition.experts, transits[1])?];
        self.fill_host(resident, layouts, spilled, left)
    }

    /// Gives the host's memory to the spilled cache, a helping CPU's buffers, and weights.
    fn fill_host(
        &self,
        resident: Resident,
        mut layouts: [Layout; 2],
        spilled: Vec<bool>,
        left: Unclaimed,
    ) -> Option<Plan> {
        let vram_bytes = self.machine.vram_bytes - left.0;
        let is_helped = self.help.is_some() && resident != Resident::All;
        let (cache_bytes, host_cache_bytes) = self.cache_bytes(&spilled);
        let mut host = Unclaimed(self.machine.host_bytes_beside(vram_bytes));
        host.take(host_cache_bytes).filter(|()| is_helped || host_cache_bytes <= self.machine.spill_bytes)?;
        if is_helped {
            let transit_bytes: u64 = layouts.iter().map(|layout| layout.for_helper().transit_bytes()).sum();
            host.0 = host.0.saturating_sub(self.scratch_bytes(resident) + transit_bytes);
        }
        let mut ram_tier = Unclaimed(if self.machine.is_cpu {
            0
        } else {
            host.0.min(self.settings.ram_bytes.unwrap_or(u64::MAX))
        });
        for layout in &mut layouts {
            fill_ram(&layout.buckets, &mut layout.tiers, ram_tier.0);
            ram_tier.take(layout.memory_in(Tier::Ram))?;
            host.take(layout.memory_in(Tier::Ram))?;
        }
        let [dense, experts] = layouts;
        Some(Plan {
            demand: self.demand.clone(),
            capacity: self.capacity,
            dense,
            experts,
            holds: self.holds(),
            units: self.units(),
            spilled,
            is_helped,
            transfer_bytes: self.transfer_bytes(),
            directory_bytes: self.directory_bytes(resident),
            scratch_bytes: self.scratch_bytes(resident),
            cache_bytes,
            host_cache_bytes,
            vram_bytes,
            spare_host_bytes: host.0,
        })
    }
}
