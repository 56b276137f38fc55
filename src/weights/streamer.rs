//! The prefetcher: brings buckets onto the device ahead of their use.
//!
//! The first pass fills the tiers as it goes, so there is no separate load. Any bucket can be asked
//! for at any time, but prefetching pays only while they are asked for in the expected order.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    order::Order,
    readers::{PendingRead, Readers, Route},
    residence::{Pin, Residence},
    transit::Transit,
};
use crate::{
    backend::{Backend, Claim, Upload, kernel::DeviceTile},
    checkpoint::Caching,
    error::{Error, Result},
    plan::{Layout, Tier, Tile},
    program::MatrixId,
    trace::Activity,
};

/// While it waits for a read, the host looks this often for an interrupt or a buffer to refill.
const POLL: Duration = Duration::from_millis(2);
/// Of the reads that need no staging buffer, so many are under way at once.
const DIRECT_PREFETCHES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct StreamOptions {
    pub upload: Upload,
    /// If the driver refuses the path, the ring takes its place.
    pub may_fall_back: bool,
    /// With `imported`, the GPU copies straight from as much of the RAM tier as may be pinned.
    pub pins_tier: bool,
    /// The transit buffers are no smaller, so that a trial takes the memory that a run will.
    pub least_transit_bytes: u64,
    pub prefetch: bool,
    /// For the buckets that are read once, into VRAM or RAM.
    pub fill_caching: Caching,
    /// For those that are read on every pass.
    pub disk_caching: Caching,
    /// It serves the CPU, so nothing crosses the link.
    pub is_for_cpu: bool,
}

impl Default for StreamOptions {
    fn default() -> Self {
        Self {
            upload: Upload::Ring,
            may_fall_back: false,
            pins_tier: true,
            least_transit_bytes: 0,
            prefetch: true,
            fill_caching: Caching::Cached,
            disk_caching: Caching::Cached,
            is_for_cpu: false,
        }
    }
}

struct Prefetch {
    bucket: usize,
    staging: Option<usize>,
    pending: Arc<PendingRead>,
    /// By the cap on the link.
    arrival: Option<Instant>,
}

impl Prefetch {
    fn time_to_arrival(&self) -> Duration {
        self.arrival.map_or(Duration::ZERO, |arrival| arrival.saturating_duration_since(Instant::now()))
    }
}

/// Where kernels find a bucket that is held.
#[derive(Clone, Copy)]
enum Location {
    Resident,
    Slot(usize),
    Staging(usize),
}

pub struct Streamer {
    pub(super) layout: Layout,
    /// By bucket. They may change only while the streamer is paused.
    pub(super) residences: Vec<Residence>,
    options: StreamOptions,
    transit: Transit,
    pub(super) order: Order,
    prefetches: VecDeque<Prefetch>,
    /// Where prefetching goes on from.
    cursor: usize,
    /// Consecutive buckets that kernels may read.
    held: VecDeque<(usize, Location)>,
    /// Later buckets that are in slots already.
    early: VecDeque<(usize, Location)>,
    readers: Arc<Readers>,
}

impl Streamer {
    /// It holds no memory yet.
    pub(super) fn new(readers: Arc<Readers>, layout: Layout, order: Order) -> Self {
        Self {
            residences: layout.tiers.iter().map(|_| Residence::Disk).collect(),
            layout,
            options: StreamOptions::default(),
            transit: Transit::default(),
            order,
            prefetches: VecDeque::new(),
            cursor: 0,
            held: VecDeque::new(),
            early: VecDeque::new(),
            readers,
        }
    }

    /// The path in use, if it streams.
    pub fn upload(&self) -> Option<Upload> {
        self.transit.upload.filter(|_| self.layout.streams())
    }

    pub fn is_in_vram(&self, bucket: usize) -> bool {
        self.residences[bucket].tier() == Tier::Vram
    }

    /// Of what is held, and of what was brought early.
    pub(super) fn let_go(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.held.append(&mut self.early);
        self.hold(backend, 0..0)
    }

    /// Lets go, and forgets what was prefetched.
    pub(super) fn pause(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.let_go(backend)?;
        self.cancel_prefetches(backend)
    }

    pub(super) fn free_transit(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.pause(backend)?;
        backend.release_buffers()?;
        self.transit = Transit::default();
        Ok(())
    }

    /// Takes on another layout of the same buckets, and pauses if that moves any.
    pub(super) fn set_layout(&mut self, backend: &mut dyn Backend, layout: &Layout) -> Result<()> {
        if (layout.slots, layout.lookahead) != (self.layout.slots, self.layout.lookahead) {
            self.free_transit(backend)?;
        } else if layout.tiers != self.layout.tiers {
            self.pause(backend)?;
            backend.release_buffers()?;
        }
        self.layout = layout.clone();
        Ok(())
    }

    /// Frees the buckets that the layout has in another tier.
    pub(super) fn free_misplaced(&mut self) {
        for (residence, &tier) in self.residences.iter_mut().zip(&self.layout.tiers) {
            if residence.tier() != tier {
                *residence = Residence::Disk;
            }
        }
    }

    /// Gives each bucket memory in the layout's tier.
    pub(super) fn allocate_residences(&mut self, backend: &dyn Backend) -> Result<()> {
        let planned = self.layout.tiers.iter().zip(&self.layout.buckets.buckets);
        for (residence, (&tier, bucket)) in self.residences.iter_mut().zip(planned) {
            if residence.tier() != tier {
                *residence = Residence::allocate(backend, tier, bucket.bytes)?;
            }
        }
        Ok(())
    }

    /// Gives the driver's host heap back. Blocks are pinned again as they are used, while there is room.
    pub(super) fn unpin(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.pause(backend)?;
        backend.release_buffers()?;
        for residence in &mut self.residences {
            if let Residence::Ram { pin, .. } = residence {
                *pin = Pin::NotTried;
            }
        }
        Ok(())
    }

    /// The upload path changes only with the transit buffers.
    pub(super) fn allocate_transit(&mut self, backend: &dyn Backend, options: StreamOptions) -> Result<()> {
        self.options = options;
        if self.transit.upload.is_some() || self.residences.is_empty() {
            return Ok(());
        }
        let bytes = self.layout.buckets.largest_bytes().max(options.least_transit_bytes);
        let with = |upload| Transit::new(backend, upload, bytes, self.layout.slots, self.layout.lookahead);
        let mut transit = with(options.upload)?;
        if transit.is_none() && options.may_fall_back {
            static WARNED: std::sync::Once = std::sync::Once::new();
            WARNED.call_once(|| {
                tracing::warn!("the driver pins no more memory, so some weights take the ring path instead")
            });
            transit = with(Upload::Ring)?;
        }
        let path = options.upload.name();
        self.transit = transit.ok_or_else(|| {
            Error::InvalidInput(format!("this device cannot use --upload {path}; leave the flag out"))
        })?;
        Ok(())
    }

    /// Starts on the buckets that will be held next. It must be paused.
    pub fn expect(&mut self, backend: &mut dyn Backend, order: Order) -> Result<()> {
        self.order = order;
        self.cursor = 0;
        self.prefetch(backend, true)
    }

    /// Gives `work` each of a matrix's tiles. Unless it `is_held`, each is held for its turn alone.
    pub fn visit(
        &mut self,
        backend: &mut dyn Backend,
        matrix: MatrixId,
        is_held: bool,
        mut work: impl FnMut(&mut dyn Backend, DeviceTile) -> Result<()>,
    ) -> Result<()> {
        self.layout.buckets.clone().tiles_of(matrix).iter().try_for_each(|tile| {
            if !is_held {
                self.hold(backend, tile.bucket..tile.bucket + 1)?;
            }
            work(backend, self.tile(tile))
        })
    }

    /// Makes exactly these buckets readable by the work that follows.
    pub fn hold(&mut self, backend: &mut dyn Backend, buckets: Range<usize>) -> Result<()> {
        let keeps_any = self.held.iter().any(|held| held.0 == buckets.start) && !buckets.is_empty();
        while let Some((_, location)) = self.held.pop_front_if(|held| !keeps_any || held.0 < buckets.start) {
            match location {
                Location::Resident => {}
                Location::Slot(slot) => {
                    self.transit.free_slots.push(slot);
                    backend.submit()?;
                }
                Location::Staging(index) => self.transit.retire(backend, index)?,
            }
        }
        for bucket in buckets.start + self.held.len()..buckets.end {
            let location = match self.early.pop_front_if(|early| early.0 == bucket) {
                Some((_, location)) => location,
                None => self.bring(backend, bucket)?,
            };
            self.held.push_back((bucket, location));
            self.prefetch(backend, false)?;
        }
        Ok(())
    }

    /// Whether it can be held without a wait for the readers.
    pub fn is_ready(&self, bucket: usize) -> bool {
        let has_come = |next: &Prefetch| {
            next.bucket == bucket && next.pending.is_done() && next.time_to_arrival().is_zero()
        };
        !self.residences[bucket].needs_readers() || self.prefetches.front().is_some_and(has_come)
    }

    /// Keeps the link busy while the device has nothing else to do, and never waits. These are the next buckets
    /// to be held that are not in VRAM.
    pub fn bring_early(&mut self, backend: &mut dyn Backend, buckets: Range<usize>) -> Result<()> {
        self.hold(backend, 0..0)?;
        let first = self.early.back().map_or(buckets.start, |early| early.0 + 1);
        for bucket in first..buckets.end {
            if !self.options.prefetch || self.transit.free_slots.is_empty() || !self.is_ready(bucket) {
                break;
            }
            let location = self.bring(backend, bucket)?;
            self.early.push_back((bucket, location));
            backend.submit()?;
        }
        self.prefetch(backend, false)
    }

    /// A tile of a bucket that is held.
    pub fn tile<'a>(&'a self, tile: &'a Tile) -> DeviceTile<'a> {
        let (buffer, offset) =
            match (self.held[tile.bucket - self.held[0].0].1, &self.residences[tile.bucket]) {
                (_, Residence::Vram { buffer, offset, .. }) => (buffer, *offset),
                (Location::Slot(slot), _) => (&self.transit.slots[slot], 0),
                (Location::Staging(index), _) => (self.transit.staging[index].buffer(), 0),
                (Location::Resident, _) => unreachable!("tiers change only while nothing is held"),
            };
        DeviceTile { buffer, offset: offset + tile.offset, layout: &tile.layout }
    }

    /// Lets go of everything, and sets the readers on the next pass as the device frees their buffers.
    pub fn end_pass(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.let_go(backend)?;
        if !self.order.repeats {
            self.order.buckets.clear();
        }
        self.prefetch(backend, true)
    }

    fn bring(&mut self, backend: &mut dyn Backend, bucket: usize) -> Result<Location> {
        let needs_readers = self.residences[bucket].needs_readers();
        let staging = if needs_readers { self.await_read(backend, bucket)? } else { None };
        let Self { transit, layout, options, residences, order, .. } = self;
        let residence = &mut residences[bucket];
        let source = match (staging, &*residence) {
            (Some(index), _) => transit.staging[index].buffer().clone(),
            (None, Residence::Ram { pin: Pin::Pinned(buffer), .. }) => buffer.clone(),
            (None, _) => {
                residence.set_filled(true);
                return Ok(Location::Resident);
            }
        };
        let planned = &layout.buckets.buckets[bucket];
        if !options.is_for_cpu {
            backend.monitor().trace.count(|counts| counts.upload_bytes += planned.stored_bytes);
        }
        // A block that may pass to another bucket must stay the readers' to write.
        let may_pin = transit.upload == Some(Upload::Imported) && options.pins_tier && order.repeats;
        if let Residence::Ram { block, pin: pin @ Pin::NotTried, .. } = residence
            && may_pin
        {
            *pin = backend.pin(block, Claim::Spare).map_or(Pin::Refused, Pin::Pinned);
        }
        let location = match (&*residence, staging) {
            (Residence::Vram { buffer, offset, .. }, _) => {
                backend.upload(&source, 0..planned.bytes, buffer, *offset).map(|()| Location::Resident)
            }
            (_, Some(index)) if transit.upload == Some(Upload::Mapped) => {
                residence.set_filled(true);
                return Ok(Location::Staging(index));
            }
            _ => {
                let slot = transit.free_slots.pop().expect("the plan has a slot for every bucket held");
                backend
                    .upload(&source, 0..planned.bytes, &transit.slots[slot], 0)
                    .map(|()| Location::Slot(slot))
            }
        }?;
        residence.set_filled(true);
        staging.map_or(Ok(()), |index| transit.retire(backend, index))?;
        Ok(location)
    }

    /// Gives the staging buffer that the bucket was read into, if any.
    fn await_read(&mut self, backend: &mut dyn Backend, bucket: usize) -> Result<Option<usize>> {
        if self.prefetches.front().is_none_or(|prefetch| prefetch.bucket != bucket) {
            self.cancel_prefetches(backend)?;
            if !self.options.prefetch {
                backend.finish()?;
            }
            self.start_read(backend, bucket)?;
        }
        if !self.is_ready(bucket) {
            let start = Instant::now();
            backend.submit()?;
            while !self.is_ready(bucket) {
                backend.monitor().check_interrupt()?;
                self.prefetch(backend, false)?;
                std::thread::sleep(self.prefetches[0].time_to_arrival().min(POLL));
                self.prefetches[0].pending.wait(POLL);
            }
            backend.monitor().trace.record(Activity::WaitForWeights, start, start.elapsed());
        }
        let outcome = self.prefetches[0].pending.finish();
        let staging = self.prefetches.pop_front().and_then(|prefetch| prefetch.staging);
        staging.inspect(|&index| self.transit.staging[index].close());
        if let Err(error) = outcome {
            staging.map_or(Ok(()), |index| self.transit.retire(backend, index))?;
            return Err(error);
        }
        Ok(staging)
    }

    fn next_to_read(&self) -> Option<usize> {
        let next = self.order.upcoming(self.cursor).find(|&bucket| self.residences[bucket].needs_readers());
        next.filter(|&bucket| self.prefetches.iter().all(|prefetch| prefetch.bucket != bucket))
    }

    /// Fills every staging buffer that is free or, if `patient`, that will be when the device is done.
    fn prefetch(&mut self, backend: &mut dyn Backend, patient: bool) -> Result<()> {
        while let Some(bucket) = self.next_to_read().filter(|_| self.options.prefetch) {
            let can_start = match self.transit.next_free() {
                _ if self.residences[bucket].own_window().is_some() => {
                    self.prefetches.len() < DIRECT_PREFETCHES
                }
                Some(submission) => patient || backend.is_done(submission)?,
                None => false,
            };
            if !can_start {
                break;
            }
            self.start_read(backend, bucket)?;
        }
        Ok(())
    }

    fn start_read(&mut self, backend: &mut dyn Backend, bucket: usize) -> Result<()> {
        let residence = &self.residences[bucket];
        let (staging, target) = match residence.own_window() {
            Some(window) => (None, window.clone()),
            None => self
                .transit
                .open(backend, self.layout.buckets.buckets[bucket].bytes)
                .map(|(index, window)| (Some(index), window))?,
        };
        let (read, ram) = match residence {
            Residence::Ram { block, filled, .. } => {
                ((!filled.get()).then_some(self.options.fill_caching), Some(block.window()))
            }
            Residence::Vram { .. } => (Some(self.options.fill_caching), None),
            Residence::Disk => (Some(self.options.disk_caching), None),
        };
        // SAFETY: the device is done with the target, and gets it back only after the read is done. A
        // bucket has one read at a time, and its RAM block is pinned only once it is filled.
        let pending =
            unsafe { self.readers.fetch(&self.layout.buckets, bucket, Route { read, ram, target }) };
        let link = self.readers.link.as_ref().filter(|_| !self.options.is_for_cpu);
        let arrival = link.map(|link| link.reserve(self.layout.buckets.buckets[bucket].stored_bytes));
        self.prefetches.push_back(Prefetch { bucket, staging, pending, arrival });
        self.cursor = bucket + 1;
        Ok(())
    }

    fn cancel_prefetches(&mut self, backend: &mut dyn Backend) -> Result<()> {
        if self.prefetches.is_empty() {
            return Ok(());
        }
        self.prefetches.iter().for_each(|prefetch| prefetch.pending.cancel());
        while let Some(Prefetch { staging, pending, .. }) = self.prefetches.pop_front() {
            pending.wait(Duration::MAX);
            if let Some(index) = staging {
                self.transit.staging[index].close();
                self.transit.retire(backend, index)?;
            }
        }
        self.readers.forget_cancelled();
        Ok(())
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        self.prefetches.iter().for_each(|prefetch| prefetch.pending.cancel());
        self.prefetches.iter().for_each(|prefetch| prefetch.pending.wait(Duration::MAX));
    }
}
