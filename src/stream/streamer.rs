//! Keeps the parcels that have a home in memory, and brings the others in ahead of their use.
//!
//! The first pass fills the tiers as it goes, so there is no separate load. Any parcel can be asked
//! for at any time; reading ahead only pays while they are asked for in order: all of them in a
//! cycle or, on demand, those that were just wanted.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use super::{
    kept::Kept,
    parcels::Tile,
    placement::{Home, Layout},
    popular::Popular,
    readers::{Readers, Route, Ticket},
    transit::{Transit, Upload},
};
use crate::{
    checkpoint::Caching,
    error::{Error, Result},
    gpu::{Claim, Commands, Gpu, HostBlock, Usage},
    kernels::product::DeviceTile,
    program::MatrixId,
    trace::Activity,
};

/// While it waits for a read, the host looks this often for an interrupt or a landing to refill.
const POLL: Duration = Duration::from_millis(2);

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
    /// For the parcels that are read once, into VRAM or RAM.
    pub fill_caching: Caching,
    /// For those that are read on every pass.
    pub disk_caching: Caching,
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
        }
    }
}

struct Flight {
    parcel: usize,
    landing: usize,
    ticket: Arc<Ticket>,
}

#[derive(Clone, Copy)]
enum Place {
    Resident,
    Slot(usize),
    Landing(usize),
}

pub struct Streamer {
    layout: Layout,
    options: StreamOptions,
    kept: Vec<Kept>,
    transit: Option<Transit>,
    flights: VecDeque<Flight>,
    /// Where reading ahead goes on from.
    cursor: usize,
    /// Consecutive parcels that kernels may read.
    held: VecDeque<(usize, Place)>,
    readers: Arc<Readers>,
    /// For parcels that are fetched on demand.
    popular: Option<Popular>,
}

impl Streamer {
    /// Holds no memory until [`Self::allocate`].
    pub fn new(commands: &Commands, layout: Layout, read_limit: Option<u64>) -> Result<Self> {
        Ok(Self::with(Arc::new(Readers::start(read_limit, &commands.trace)?), layout, None))
    }

    /// For parcels of which a pass reads only those it [wants](Self::want). It shares the readers.
    pub fn on_demand(&self, layout: Layout) -> Self {
        let popular = Popular::new(&layout.parcels);
        Self::with(self.readers.clone(), layout, Some(popular))
    }

    fn with(readers: Arc<Readers>, layout: Layout, popular: Option<Popular>) -> Self {
        Self {
            kept: layout.homes.iter().map(|_| Kept::Nowhere).collect(),
            readers,
            popular,
            layout,
            options: StreamOptions::default(),
            transit: None,
            flights: VecDeque::new(),
            cursor: 0,
            held: VecDeque::new(),
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn free_transit(&mut self, commands: &mut Commands) -> Result<()> {
        self.hold(commands, 0..0)?;
        self.cancel_flights(commands)?;
        commands.release_buffers()?;
        self.transit = None;
        Ok(())
    }

    /// Takes on a layout of the same parcels, and frees what that has no use for.
    pub fn rearrange(&mut self, commands: &mut Commands, layout: Layout) -> Result<()> {
        if (layout.slots, layout.lookahead) != (self.layout.slots, self.layout.lookahead) {
            self.free_transit(commands)?;
        } else if layout.homes != self.layout.homes {
            self.hold(commands, 0..0)?;
            self.cancel_flights(commands)?;
            commands.release_buffers()?;
        }
        match &mut self.popular {
            Some(popular) => popular.shrink(&mut self.kept, &layout),
            None => (self.kept.iter_mut().zip(&layout.homes))
                .filter(|(kept, home)| kept.home() != **home)
                .for_each(|(kept, _)| *kept = Kept::Nowhere),
        }
        self.layout = layout;
        Ok(())
    }

    /// Makes the buffers that the layout lacks. The upload path changes only with the transit buffers.
    pub fn allocate(&mut self, commands: &Commands, options: StreamOptions) -> Result<()> {
        self.options = options;
        if self.transit.is_none() {
            self.transit = Some(self.make_transit(&commands.gpu)?);
        }
        let Layout { parcels, homes, .. } = &self.layout;
        if let Some(popular) = &mut self.popular {
            return popular.grow(&commands.gpu, &mut self.kept, &self.layout);
        }
        for ((kept, home), parcel) in self.kept.iter_mut().zip(homes).zip(&parcels.parcels) {
            *kept = match home {
                _ if kept.home() == *home => continue,
                Home::Vram => Kept::Vram {
                    buffer: Arc::new(commands.gpu.allocate("weights", parcel.bytes, Usage::Storage)?),
                    offset: 0,
                    filled: false,
                },
                Home::Ram => Kept::Ram { block: HostBlock::new(parcel.bytes)?, filled: false },
                Home::Disk => Kept::Nowhere,
            };
        }
        Ok(())
    }

    fn make_transit(&self, gpu: &Gpu) -> Result<Transit> {
        let StreamOptions { upload, may_fall_back, least_transit_bytes, .. } = self.options;
        let bytes = self.layout.parcels.largest_bytes().max(least_transit_bytes);
        let with = |upload| Transit::new(gpu, upload, bytes, self.layout.slots, self.layout.lookahead);
        let mut transit = with(upload)?;
        if transit.is_none() && may_fall_back {
            if !gpu.has_refused_upload.swap(true, Ordering::Relaxed) {
                tracing::warn!("the driver pins no more memory, so some weights take the ring path instead");
            }
            transit = with(Upload::Ring)?;
        }
        transit.ok_or_else(|| {
            let card = &gpu.info.name;
            let path = upload.name();
            Error::InvalidInput(format!("{card} cannot use --upload {path}; leave the flag out"))
        })
    }

    /// The path in use, once there is one.
    pub fn upload(&self) -> Option<Upload> {
        self.transit.as_ref().map(|transit| transit.upload)
    }

    fn transit(&mut self) -> &mut Transit {
        self.transit.as_mut().expect("allocated before use")
    }

    pub fn begin_pass(&mut self, commands: &mut Commands) -> Result<()> {
        self.popular.iter_mut().for_each(|popular| popular.begin_pass(&self.kept));
        self.hold(commands, 0..0)
    }

    /// Starts on the parcels that will be held next, in this ascending order.
    pub fn want(&mut self, commands: &mut Commands, wanted: Vec<usize>) -> Result<()> {
        self.hold(commands, 0..0)?;
        self.cancel_flights(commands)?;
        let popular = self.popular.as_mut().expect("made on demand");
        let parcels = &self.layout.parcels;
        popular.want(&mut self.kept, parcels, wanted);
        commands.trace.count(|counts| {
            for &parcel in &popular.wanted {
                let bytes = parcels.parcels[parcel].stored_bytes;
                let source = self.kept[parcel].source();
                counts.expert_bytes += bytes;
                counts.expert_vram_bytes += if source == Home::Vram { bytes } else { 0 };
                counts.expert_ram_bytes += if source == Home::Ram { bytes } else { 0 };
            }
        });
        self.cursor = 0;
        self.read_ahead(commands, true)
    }

    /// Gives `work` each of a matrix's tiles. Unless it `is_held`, each is held for its turn alone.
    pub fn visit(
        &mut self,
        commands: &mut Commands,
        matrix: MatrixId,
        is_held: bool,
        mut work: impl FnMut(&mut Commands, DeviceTile) -> Result<()>,
    ) -> Result<()> {
        self.layout.parcels.clone().tiles_of(matrix).iter().try_for_each(|tile| {
            if !is_held {
                self.hold(commands, tile.parcel..tile.parcel + 1)?;
            }
            work(commands, self.tile(tile))
        })
    }

    /// Makes exactly these parcels readable by the commands that follow.
    pub fn hold(&mut self, commands: &mut Commands, parcels: Range<usize>) -> Result<()> {
        let keeps_any = self.held.iter().any(|held| held.0 == parcels.start) && !parcels.is_empty();
        while let Some((_, place)) = self.held.pop_front_if(|held| !keeps_any || held.0 < parcels.start) {
            match place {
                Place::Resident => {}
                Place::Slot(slot) => {
                    self.transit().free_slots.push(slot);
                    commands.submit()?;
                }
                Place::Landing(landing) => self.transit().retire(commands, landing)?,
            }
        }
        for parcel in parcels.start + self.held.len()..parcels.end {
            let place = self.bring(commands, parcel)?;
            self.held.push_back((parcel, place));
            self.read_ahead(commands, false)?;
        }
        Ok(())
    }

    /// A tile of a parcel that is held.
    pub fn tile<'a>(&'a self, tile: &'a Tile) -> DeviceTile<'a> {
        let transit = self.transit.as_ref().expect("allocated before use");
        let (buffer, offset) = match (self.held[tile.parcel - self.held[0].0].1, &self.kept[tile.parcel]) {
            (Place::Slot(slot), _) => (&transit.slots[slot], 0),
            (Place::Landing(landing), _) => (transit.landing(landing), 0),
            (Place::Resident, Kept::Vram { buffer, offset, .. }) => (&**buffer, *offset),
            (Place::Resident, _) => unreachable!("homes change only while nothing is held"),
        };
        DeviceTile { buffer, offset: offset + tile.offset, layout: &tile.layout }
    }

    /// Lets go of everything, and sets the readers on the next pass as the GPU frees their landings.
    pub fn end_pass(&mut self, commands: &mut Commands) -> Result<()> {
        self.hold(commands, 0..0)?;
        commands.submit()?;
        self.popular.iter_mut().for_each(|popular| popular.wanted.clear());
        self.read_ahead(commands, true)
    }

    fn bring(&mut self, commands: &mut Commands, parcel: usize) -> Result<Place> {
        if let Kept::Vram { filled: true, .. } = self.kept[parcel] {
            return Ok(Place::Resident);
        }
        let landing =
            self.kept[parcel].needs_landing().then(|| self.await_landing(commands, parcel)).transpose()?;
        let bytes = self.layout.parcels.parcels[parcel].bytes;
        let stored_bytes = self.layout.parcels.parcels[parcel].stored_bytes;
        commands.trace.count(|counts| counts.upload_bytes += stored_bytes);
        let transit = self.transit.as_mut().expect("allocated before use");
        let kept = &mut self.kept[parcel];
        if let Kept::Ram { block, filled: filled @ false } = kept {
            *filled = true;
            // A block that may pass to another parcel must stay the readers' to write.
            if transit.upload == Upload::Imported && self.options.pins_tier && self.popular.is_none() {
                // One that is refused goes on travelling through the landings.
                block.import(&commands.gpu, Claim::Spare);
            }
        }
        let (place, target, offset) = match (&*kept, landing) {
            (Kept::Vram { buffer, offset, .. }, _) => (Place::Resident, &**buffer, *offset),
            (_, Some(landing)) if transit.upload == Upload::Mapped => return Ok(Place::Landing(landing)),
            _ => {
                let slot = transit.free_slots.pop().expect("the plan has a slot for every parcel held");
                (Place::Slot(slot), &transit.slots[slot], 0)
            }
        };
        let source = match (landing, &*kept) {
            (Some(landing), _) => transit.landing(landing),
            (None, Kept::Ram { block, .. }) => block.imported().expect("it needed no landing"),
            (None, _) => unreachable!("only imported memory needs no landing"),
        };
        commands.upload(source, 0..bytes, target, offset)?;
        if let Kept::Vram { filled, .. } = kept {
            *filled = true;
        }
        landing.map_or(Ok(()), |landing| transit.retire(commands, landing))?;
        Ok(place)
    }

    fn await_landing(&mut self, commands: &mut Commands, parcel: usize) -> Result<usize> {
        if self.flights.front().is_none_or(|flight| flight.parcel != parcel) {
            self.cancel_flights(commands)?;
            if !self.options.prefetch {
                commands.finish()?;
            }
            self.launch(commands, parcel)?;
        }
        let ticket = self.flights[0].ticket.clone();
        let start = Instant::now();
        let mut outcome = ticket.wait(Duration::ZERO);
        if outcome.is_none() {
            commands.submit()?;
            while outcome.is_none() {
                commands.check_interrupt()?;
                self.read_ahead(commands, false)?;
                outcome = ticket.wait(POLL);
            }
            commands.trace.record(Activity::WaitForWeights, start, start.elapsed());
        }
        let landing = self.flights[0].landing;
        self.flights.pop_front();
        self.transit().close(&commands.gpu, landing);
        if let Some(Err(error)) = outcome {
            self.transit().retire(commands, landing)?;
            return Err(error);
        }
        Ok(landing)
    }

    /// Fills every landing that is free or, if `patient`, that will be when the GPU is done.
    fn read_ahead(&mut self, commands: &mut Commands, patient: bool) -> Result<()> {
        while let Some(submission) = self.transit().next_free().filter(|_| self.options.prefetch) {
            let count = self.kept.len();
            let travels = |&parcel: &usize| self.kept[parcel].needs_landing();
            let next = match &self.popular {
                Some(Popular { wanted, .. }) => wanted
                    [wanted.partition_point(|&parcel| parcel < self.cursor)..]
                    .iter()
                    .copied()
                    .find(travels),
                None => (self.cursor..self.cursor + count).map(|parcel| parcel % count).find(travels),
            };
            match next {
                Some(parcel)
                    if self.flights.iter().all(|flight| flight.parcel != parcel)
                        && (patient || commands.is_done(submission)?) =>
                {
                    self.launch(commands, parcel)?;
                }
                _ => break,
            }
        }
        Ok(())
    }

    fn launch(&mut self, commands: &mut Commands, parcel: usize) -> Result<()> {
        let bytes = self.layout.parcels.parcels[parcel].bytes;
        let (index, landing) = self.transit().open(commands, bytes)?;
        let (read, ram) = match &self.kept[parcel] {
            Kept::Ram { block, filled } => {
                ((!filled).then_some(self.options.fill_caching), Some(block.window()))
            }
            Kept::Vram { .. } => (Some(self.options.fill_caching), None),
            Kept::Nowhere => (Some(self.options.disk_caching), None),
        };
        // SAFETY: the GPU is done with the landing, and gets it back only after the ticket is done.
        // A parcel has one flight at a time, and its RAM block is imported only once it is filled.
        let ticket =
            unsafe { self.readers.fetch(&self.layout.parcels, parcel, Route { read, ram, landing }) };
        self.flights.push_back(Flight { parcel, landing: index, ticket });
        self.cursor = parcel + 1;
        Ok(())
    }

    /// Stops reading ahead, and forgets what was read.
    pub fn cancel_flights(&mut self, commands: &mut Commands) -> Result<()> {
        if self.flights.is_empty() {
            return Ok(());
        }
        self.flights.iter().for_each(|flight| flight.ticket.cancel());
        while let Some(Flight { landing, ticket, .. }) = self.flights.pop_front() {
            while ticket.wait(POLL).is_none() {}
            self.transit().close(&commands.gpu, landing);
            self.transit().retire(commands, landing)?;
        }
        self.readers.forget_cancelled();
        Ok(())
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        self.flights.iter().for_each(|flight| flight.ticket.cancel());
        self.flights.iter().for_each(|flight| drop(flight.ticket.wait(Duration::MAX)));
    }
}
