//! The memory of the cache. A layer is a list of buffers, so it grows by adding one.
//!
//! A layer that is spilled lies in host memory that the device can reach. It is copied in before its
//! stage and back after it by the device's own queue, so the host never waits for it.

use std::{ops::Range, sync::Arc};

use crate::{
    backend::{Backend, Buffer, Place, kernel::Segment},
    error::Result,
    plan::{CacheShape, Plan, Pool},
    size::MIB,
};

/// Each costs attention a dispatch, so a layer that has grown in more steps is packed anew.
const MAX_SEGMENTS: usize = 24;

/// A copy within each of a pool's layers. Its ends are a unit and a byte offset into that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnitCopy {
    pub pool: usize,
    pub from: (u32, u64),
    pub to: (u32, u64),
    pub bytes: u64,
}

struct Layer {
    pool: Pool,
    place: Place,
    /// The most units in one buffer.
    segment_units: u32,
    segments: Vec<Segment>,
}

impl Layer {
    fn new(pool: Pool, max_binding_bytes: u64) -> Self {
        let bindable = (max_binding_bytes / pool.unit_bytes()).clamp(1, u32::MAX.into()) as u32;
        let segment_units =
            if bindable < pool.step() { bindable } else { bindable / pool.step() * pool.step() };
        Self { pool, place: Place::Device, segment_units, segments: Vec::new() }
    }

    fn units(&self) -> u32 {
        self.segments.last().map_or(0, |last| last.first_unit + last.units)
    }

    /// Adds buffers until it has so many units.
    fn grow(&mut self, backend: &dyn Backend, units: u32) -> Result<()> {
        while self.units() < units {
            let first_unit = self.units();
            let units = self.segment_units.min(units - first_unit);
            let buffer = backend.allocate("cache", u64::from(units) * self.pool.unit_bytes(), self.place)?;
            self.segments.push(Segment { buffer, first_unit, units });
        }
        Ok(())
    }

    /// Makes it anew in another place, with so many units, of which the first `used` are kept.
    fn remake(&mut self, backend: &mut dyn Backend, place: Place, units: u32, used: u32) -> Result<()> {
        let mut new = Self { place, segments: Vec::new(), ..*self };
        new.grow(backend, units)?;
        self.copy_to(backend, &new, 0..used.min(self.units()));
        let old = std::mem::replace(self, new);
        if old.segments.is_empty() { Ok(()) } else { backend.release_buffers() }
    }

    fn locate(&self, unit: u32) -> (&Segment, u64) {
        let segment = &self.segments[self.segments.partition_point(|segment| segment.first_unit <= unit) - 1];
        (segment, u64::from(unit - segment.first_unit) * self.pool.unit_bytes())
    }

    fn copy_to(&self, backend: &mut dyn Backend, other: &Self, mut units: Range<u32>) {
        while !units.is_empty() {
            let (source, start) = self.locate(units.start);
            let (target, offset) = other.locate(units.start);
            let end = [source, target]
                .iter()
                .fold(units.end, |end, segment| end.min(segment.first_unit + segment.units));
            let bytes = u64::from(end - units.start) * self.pool.unit_bytes();
            backend.copy(&source.buffer, start..start + bytes, &target.buffer, offset);
            units.start = end;
        }
    }

    /// `units` ascend.
    fn copy_each_to(&self, backend: &mut dyn Backend, other: &Self, units: &[u32]) {
        for run in units.chunk_by(|a, b| a + 1 == *b) {
            self.copy_to(backend, other, run[0]..run[0] + run.len() as u32);
        }
    }

    /// By way of `bounce`, since a buffer cannot be copied onto itself.
    fn copy_within(&self, backend: &mut dyn Backend, copy: &UnitCopy, bounce: &Buffer) {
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

pub struct KvStore {
    shape: Arc<CacheShape>,
    layers: Vec<Layer>,
    /// By pool: the room on the device in which its spilled layers take turns.
    staging: Vec<Layer>,
}

impl KvStore {
    /// It holds no memory yet.
    pub fn new(shape: Arc<CacheShape>, max_binding_bytes: u64) -> Self {
        let empty = |pool: Pool| Layer::new(pool, max_binding_bytes);
        Self {
            layers: shape.layers.iter().map(|&pool| empty(shape.pools[pool])).collect(),
            staging: shape.pools.iter().copied().map(empty).collect(),
            shape,
        }
    }

    /// Frees what the plan has no use for. By pool, the units in use lie below `ends`.
    pub fn shrink_to(&mut self, backend: &mut dyn Backend, plan: &Plan, ends: &[u32]) -> Result<()> {
        self.staging.iter_mut().for_each(|staging| staging.segments.clear());
        for ((layer, &pool), &is_spilled) in self.layers.iter_mut().zip(&self.shape.layers).zip(&plan.spilled)
        {
            let units = plan.units[pool];
            let used = ends[pool].min(layer.units());
            if layer.units() != units {
                // Empty buffers make way for one that is as large as all of them.
                layer.segments.retain(|segment| segment.first_unit < used);
            }
            let is_fragmented =
                layer.segments.len() > MAX_SEGMENTS + units.div_ceil(layer.segment_units) as usize;
            if is_spilled && (layer.place == Place::Device || layer.units() > units) {
                layer.remake(backend, Place::Host, units, used)?;
            } else if layer.place == Place::Device && (layer.units() > units || is_fragmented) {
                layer.remake(backend, Place::Host, used, used)?;
            }
        }
        Ok(())
    }

    /// Makes what the plan needs, after [`Self::shrink_to`].
    pub fn grow_to(&mut self, backend: &mut dyn Backend, plan: &Plan, ends: &[u32]) -> Result<()> {
        for ((layer, &pool), &is_spilled) in self.layers.iter_mut().zip(&self.shape.layers).zip(&plan.spilled)
        {
            let units = plan.units[pool];
            if is_spilled {
                self.staging[pool].grow(backend, units)?;
            } else if layer.place == Place::Host {
                layer.remake(backend, Place::Device, units, ends[pool])?;
            }
            layer.grow(backend, units)?;
        }
        Ok(())
    }

    /// Frees all of its device memory.
    pub fn move_to_host(&mut self, backend: &mut dyn Backend, ends: &[u32]) -> Result<()> {
        self.staging.iter_mut().for_each(|staging| staging.segments.clear());
        for (layer, &pool) in
            self.layers.iter_mut().zip(&self.shape.layers).filter(|(layer, _)| layer.place == Place::Device)
        {
            let used = ends[pool].min(layer.units());
            layer.remake(backend, Place::Host, used, used)?;
        }
        Ok(())
    }

    /// In order. A source beyond a layer's end has never been written, and is passed over.
    pub fn copy(&self, backend: &mut dyn Backend, copies: &[UnitCopy], bounce: &Buffer) {
        for (layer, &pool) in self.layers.iter().zip(&self.shape.layers) {
            for copy in copies.iter().filter(|copy| copy.pool == pool && copy.from.0 < layer.units()) {
                layer.copy_within(backend, copy, bounce);
            }
        }
    }

    /// Like [`Self::copy`], when there may be no room on the device.
    pub fn relocate(&self, backend: &mut dyn Backend, copies: &[UnitCopy]) -> Result<()> {
        if let Some(bytes) = copies.iter().map(|copy| copy.bytes).max() {
            let bounce = backend.allocate("cache", bytes.min(4 * MIB), Place::Host)?;
            self.copy(backend, copies, &bounce);
            backend.release_buffers()?;
        }
        Ok(())
    }

    /// The buffers on the device that hold these ascending units of a layer, copied there if it is spilled.
    pub fn fetch(&self, backend: &mut dyn Backend, layer: usize, units: &[u32]) -> Vec<Segment> {
        let staging = &self.staging[self.shape.layers[layer]];
        let mut layer = &self.layers[layer];
        if layer.place == Place::Host {
            layer.copy_each_to(backend, staging, units);
            layer = staging;
        }
        let is_used = |segment: &&Segment| {
            let next = units.get(units.partition_point(|&unit| unit < segment.first_unit));
            next.is_some_and(|&unit| unit < segment.first_unit + segment.units)
        };
        layer.segments.iter().filter(is_used).cloned().collect()
    }

    /// Copies these ascending units of a spilled layer back to the host.
    pub fn write_back(&self, backend: &mut dyn Backend, layer: usize, units: &[u32]) {
        if self.layers[layer].place == Place::Host {
            self.staging[self.shape.layers[layer]].copy_each_to(backend, &self.layers[layer], units);
        }
    }

    #[cfg(test)]
    pub fn segments(&self, layer: usize) -> &[Segment] {
        &self.layers[layer].segments
    }
}
