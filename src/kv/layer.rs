//! One layer's cache: a list of buffers in one memory, so it grows by adding one.

use std::ops::Range;

use crate::{
    backend::{Backends, Buffer, BufferCopy, Place, Processor, kernel::Segment},
    error::Result,
    plan::Pool,
};

/// A copy within each of a pool's layers. Its ends are a unit and a byte offset into that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnitCopy {
    pub pool: usize,
    pub from: (u32, u64),
    pub to: (u32, u64),
    pub bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    Device,
    /// Host memory that the device can copy to and from.
    Host,
    /// The memory of a helping CPU.
    Helper,
}

impl Home {
    pub fn processor(self) -> Processor {
        if self == Self::Helper { Processor::Helper } else { Processor::Main }
    }
}

pub struct Layer {
    pool: Pool,
    pub home: Home,
    /// The most units in one buffer.
    pub segment_units: u32,
    pub segments: Vec<Segment>,
}

impl Layer {
    pub fn new(pool: Pool, max_binding_bytes: u64) -> Self {
        let bindable = (max_binding_bytes / pool.unit_bytes()).clamp(1, u32::MAX.into()) as u32;
        let segment_units =
            if bindable < pool.step() { bindable } else { bindable / pool.step() * pool.step() };
        Self { pool, home: Home::Device, segment_units, segments: Vec::new() }
    }

    pub fn units(&self) -> u32 {
        self.segments.last().map_or(0, |last| last.first_unit + last.units)
    }

    /// Adds buffers until it has so many units.
    pub fn grow(&mut self, backends: &mut Backends, units: u32) -> Result<()> {
        let place = if self.home == Home::Host { Place::Host } else { Place::Device };
        while self.units() < units {
            let first_unit = self.units();
            let units = self.segment_units.min(units - first_unit);
            let bytes = u64::from(units) * self.pool.unit_bytes();
            let buffer = backends.of(self.home.processor()).allocate("cache", bytes, place)?;
            self.segments.push(Segment { buffer, first_unit, units });
        }
        Ok(())
    }

    /// Makes it anew in another home, with so many units, of which the first `used` are kept.
    pub fn remake(&mut self, backends: &mut Backends, home: Home, units: u32, used: u32) -> Result<()> {
        let mut new = Self { home, segments: Vec::new(), ..*self };
        new.grow(backends, units)?;
        self.copy_to(backends, &new, std::iter::once(0..used.min(self.units())))?;
        let old = std::mem::replace(self, new);
        if old.segments.is_empty() { Ok(()) } else { backends.main.release_buffers() }
    }

    pub fn locate(&self, unit: u32) -> (&Segment, u64) {
        let segment = &self.segments[self.segments.partition_point(|segment| segment.first_unit <= unit) - 1];
        (segment, u64::from(unit - segment.first_unit) * self.pool.unit_bytes())
    }

    fn copy_to(
        &self,
        backends: &mut Backends,
        other: &Self,
        runs: impl Iterator<Item = Range<u32>>,
    ) -> Result<()> {
        let mut copies = Vec::new();
        for mut units in runs {
            while !units.is_empty() {
                let (source, start) = self.locate(units.start);
                let (target, offset) = other.locate(units.start);
                let end = [source, target]
                    .iter()
                    .fold(units.end, |end, segment| end.min(segment.first_unit + segment.units));
                let range = start..start + u64::from(end - units.start) * self.pool.unit_bytes();
                copies.push(BufferCopy { source: &source.buffer, range, target: &target.buffer, offset });
                units.start = end;
            }
        }
        backends.copy([self.home.processor(), other.home.processor()], &copies)
    }

    /// `units` ascend.
    pub fn copy_each_to(&self, backends: &mut Backends, other: &Self, units: &[u32]) -> Result<()> {
        let runs = units.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len() as u32);
        self.copy_to(backends, other, runs)
    }

    /// By way of `bounce`, which is of the same processor, since a buffer cannot be copied onto itself.
    pub fn copy_within(&self, backends: &mut Backends, copy: &UnitCopy, bounce: &Buffer) {
        let backend = backends.of(self.home.processor());
        let (source, start) = self.locate(copy.from.0);
        let (target, offset) = self.locate(copy.to.0);
        for done in (0..copy.bytes).step_by(bounce.bytes() as usize) {
            let piece = bounce.bytes().min(copy.bytes - done);
            let start = start + copy.from.1 + done;
            backend.copy(&source.buffer, start..start + piece, bounce, 0);
            backend.copy(bounce, 0..piece, &target.buffer, offset + copy.to.1 + done);
        }
    }
}
