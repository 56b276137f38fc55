//! The memory of the cache.
//!
//! A layer that is spilled lies in host memory that the device can reach. It is copied in before its stage and
//! back after it by the device's own queue, so the host never waits for it. Where the CPU helps, such a layer is
//! the CPU's instead, and is copied only for a pass in which the GPU runs its stage.

use std::sync::Arc;

use super::layer::{Home, Layer, UnitCopy};
use crate::{
    backend::{Backends, Buffer, Place, Processor, Read, kernel::Segment},
    error::Result,
    plan::{CacheShape, Plan, Pool},
    size::MIB,
};

/// Each costs attention a dispatch, so a layer that has grown in more steps is packed anew.
const MAX_SEGMENTS: usize = 24;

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
    pub fn shrink_to(&mut self, backends: &mut Backends, plan: &Plan, ends: &[u32]) -> Result<()> {
        self.staging.iter_mut().for_each(|staging| staging.segments.clear());
        let spill = if plan.is_helped { Home::Helper } else { Home::Host };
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
            if is_spilled && (layer.home != spill || layer.units() > units) {
                layer.remake(backends, spill, units, used)?;
            } else if layer.home == Home::Device && (layer.units() > units || is_fragmented) {
                layer.remake(backends, spill, used, used)?;
            }
        }
        Ok(())
    }

    /// Makes what the plan needs, after [`Self::shrink_to`].
    pub fn grow_to(&mut self, backends: &mut Backends, plan: &Plan, ends: &[u32]) -> Result<()> {
        for ((layer, &pool), &is_spilled) in self.layers.iter_mut().zip(&self.shape.layers).zip(&plan.spilled)
        {
            let units = plan.units[pool];
            if is_spilled {
                self.staging[pool].grow(backends, units)?;
            } else if layer.home != Home::Device {
                layer.remake(backends, Home::Device, units, ends[pool])?;
            }
            layer.grow(backends, units)?;
        }
        Ok(())
    }

    /// Frees all of its device memory.
    pub fn move_to_host(&mut self, backends: &mut Backends, ends: &[u32]) -> Result<()> {
        self.staging.iter_mut().for_each(|staging| staging.segments.clear());
        for (layer, &pool) in
            self.layers.iter_mut().zip(&self.shape.layers).filter(|(layer, _)| layer.home == Home::Device)
        {
            let used = ends[pool].min(layer.units());
            layer.remake(backends, Home::Host, used, used)?;
        }
        Ok(())
    }

    /// In order, in the layers that one processor holds. A source beyond a layer's end has never been written,
    /// and is passed over.
    pub fn copy(&self, backends: &mut Backends, processor: Processor, copies: &[UnitCopy], bounce: &Buffer) {
        let layers = self.layers.iter().zip(&self.shape.layers);
        for (layer, &pool) in layers.filter(|(layer, _)| layer.home.processor() == processor) {
            for copy in copies.iter().filter(|copy| copy.pool == pool && copy.from.0 < layer.units()) {
                layer.copy_within(backends, copy, bounce);
            }
        }
    }

    /// Like [`Self::copy`] for all layers, when there may be no room on the device.
    pub fn relocate(&self, backends: &mut Backends, copies: &[UnitCopy]) -> Result<()> {
        let Some(bytes) = copies.iter().map(|copy| copy.bytes).max() else { return Ok(()) };
        for processor in backends.processors() {
            let bounce = backends.of(processor).allocate("cache", bytes.min(4 * MIB), Place::Host)?;
            self.copy(backends, processor, copies, &bounce);
            backends.of(processor).release_buffers()?;
        }
        Ok(())
    }

    /// Where a layer is copied for a processor whose kernels cannot use it in its home.
    fn staging_for(&self, layer: usize, processor: Processor) -> Option<&Layer> {
        let is_away = processor == Processor::Main && self.layers[layer].home != Home::Device;
        is_away.then(|| &self.staging[self.shape.layers[layer]])
    }

    /// Brings these ascending units of a layer to the device, unless they lie there.
    pub fn fetch(&self, backends: &mut Backends, layer: usize, units: &[u32]) -> Result<()> {
        let staging = self.staging_for(layer, Processor::Main);
        staging.map_or(Ok(()), |staging| self.layers[layer].copy_each_to(backends, staging, units))
    }

    /// The buffers in which a processor finds these ascending units of a layer, once they are fetched.
    pub fn segments_for(&self, processor: Processor, layer: usize, units: &[u32]) -> Vec<Segment> {
        let staging = self.staging_for(layer, processor);
        let is_used = |segment: &&Segment| {
            let next = units.get(units.partition_point(|&unit| unit < segment.first_unit));
            next.is_some_and(|&unit| unit < segment.first_unit + segment.units)
        };
        staging.unwrap_or(&self.layers[layer]).segments.iter().filter(is_used).cloned().collect()
    }

    /// Copies these ascending units back to the layer's home, if [`Self::fetch`] took them from there.
    pub fn write_back(
        &self,
        backends: &mut Backends,
        processor: Processor,
        layer: usize,
        units: &[u32],
    ) -> Result<()> {
        let staging = self.staging_for(layer, processor);
        staging.map_or(Ok(()), |staging| staging.copy_each_to(backends, &self.layers[layer], units))
    }

    /// Where these units of each pool lie, layer by layer, and their size.
    fn places<'a>(
        &'a self,
        units: &'a [Vec<u32>],
    ) -> impl Iterator<Item = (Processor, &'a Buffer, u64, usize)> {
        self.layers.iter().zip(&self.shape.layers).flat_map(|(layer, &pool)| {
            let bytes = self.shape.pools[pool].unit_bytes() as usize;
            let places = units[pool].iter().map(|&unit| layer.locate(unit));
            places.map(move |(segment, offset)| (layer.home.processor(), &segment.buffer, offset, bytes))
        })
    }

    /// `units` are by pool.
    pub fn read(&self, backends: &mut Backends, units: &[Vec<u32>]) -> Result<Vec<u8>> {
        let mut content = vec![0; self.places(units).map(|place| place.3).sum()];
        for reader in backends.processors() {
            let mut unread = &mut content[..];
            let reads = self.places(units).filter_map(|(processor, source, offset, bytes)| {
                let target = unread.split_off_mut(..bytes)?;
                (processor == reader).then_some(Read { source, offset, target })
            });
            backends.of(reader).read(&mut Vec::from_iter(reads))?;
        }
        Ok(content)
    }

    /// Takes what [`Self::read`] gave for as many units.
    pub fn write(&self, backends: &mut Backends, units: &[Vec<u32>], mut content: &[u8]) -> Result<()> {
        self.places(units).try_for_each(|(processor, target, offset, bytes)| {
            backends.of(processor).write(target, offset, content.split_off(..bytes).unwrap_or_default())
        })
    }

    #[cfg(test)]
    pub fn segments(&self, layer: usize) -> &[Segment] {
        &self.layers[layer].segments
    }
}
