//! One stage's memory: its KV pages or its sequences' recurrent states, on the device or the host.

use super::{
    plan::Plan,
    sequences::{Move, Sequences},
};
use crate::{
    error::Result,
    gpu::{Buffer, Commands, Courier, Gpu, Usage},
    kernels::{Segment, attention::PAGE_TOKENS},
    program::Memory,
};

/// So many units, pages or sequences, across as many buffers as the binding limit needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub memory: Memory,
    pub units: u32,
    units_per_buffer: u32,
}

impl Extent {
    pub fn new(memory: Memory, pages: u32, sequences: u32, max_binding_bytes: u64) -> Self {
        let units = if matches!(memory, Memory::Cache { .. }) { pages } else { sequences };
        let mut extent = Self { memory, units, units_per_buffer: 0 };
        extent.units_per_buffer = (max_binding_bytes / extent.unit_bytes()).max(1) as u32;
        extent
    }

    pub fn unit_bytes(&self) -> u64 {
        match self.memory {
            Memory::Cache { token_bytes } => token_bytes * u64::from(PAGE_TOKENS),
            Memory::Recurrent { sequence_bytes } => sequence_bytes,
        }
    }

    /// The first unit of each buffer, and how many it holds.
    fn buffers(&self) -> impl Iterator<Item = (u32, u32)> {
        (0..self.units)
            .step_by(self.units_per_buffer as usize)
            .map(|first| (first, self.units_per_buffer.min(self.units - first)))
    }

    pub fn bytes(&self) -> u64 {
        self.buffers().map(|(_, units)| Buffer::padded(u64::from(units) * self.unit_bytes())).sum()
    }
}

pub struct Buffers {
    pub extent: Extent,
    buffers: Vec<Buffer>,
}

impl Buffers {
    pub fn allocate(gpu: &Gpu, extent: Extent) -> Result<Self> {
        let buffers = extent
            .buffers()
            .map(|(_, units)| gpu.allocate("cache", u64::from(units) * extent.unit_bytes(), Usage::Storage));
        Ok(Self { extent, buffers: buffers.collect::<Result<_>>()? })
    }

    /// Those that hold any of the first `used` units.
    pub fn segments(&self, used: u32) -> Vec<Segment<'_>> {
        (self.extent.buffers().zip(&self.buffers))
            .take_while(|((first_unit, _), _)| *first_unit < used)
            .map(|((first_unit, units), buffer)| Segment { buffer, first_unit, units })
            .collect()
    }

    fn buffer_bytes(&self) -> usize {
        self.extent.units_per_buffer as usize * self.extent.unit_bytes() as usize
    }

    /// `content` is the first units.
    pub fn upload(&self, commands: &mut Commands, courier: &Courier, content: &[u8]) -> Result<()> {
        (self.buffers.iter().zip(content.chunks(self.buffer_bytes())))
            .try_for_each(|(buffer, part)| courier.write(commands, buffer, 0, part))
    }

    /// Reads these units, which ascend, into their places in `content`.
    pub fn download(
        &self,
        commands: &mut Commands,
        courier: &Courier,
        units: &[u32],
        content: &mut Vec<u8>,
    ) -> Result<()> {
        let unit_bytes = self.extent.unit_bytes() as usize;
        let per_buffer = self.extent.units_per_buffer;
        for run in units.chunk_by(|&a, &b| a + 1 == b && b % per_buffer != 0) {
            let range = run[0] as usize * unit_bytes..(run[0] as usize + run.len()) * unit_bytes;
            content.resize(content.len().max(range.end), 0);
            let offset = (range.start % self.buffer_bytes()) as u64;
            courier.read(
                commands,
                &self.buffers[(run[0] / per_buffer) as usize],
                offset,
                &mut content[range],
            )?;
        }
        Ok(())
    }
}

pub enum Store {
    Device(Buffers),
    /// The first units. They travel to the device with their stage.
    Host(Vec<u8>),
}

impl Store {
    /// Frees the device memory, keeping the first `used` units. A cache grows by way of the host,
    /// so that the old and the new buffers never count against the budget together.
    pub fn move_to_host(&mut self, commands: &mut Commands, courier: &Courier, used: u32) -> Result<()> {
        if let Self::Device(buffers) = self {
            let mut content = Vec::new();
            buffers.download(
                commands,
                courier,
                &Vec::from_iter(0..used.min(buffers.extent.units)),
                &mut content,
            )?;
            *self = Self::Host(content);
        }
        Ok(())
    }

    pub fn move_to_device(
        &mut self,
        commands: &mut Commands,
        courier: &Courier,
        extent: Extent,
    ) -> Result<()> {
        if let Self::Host(content) = self {
            let buffers = Buffers::allocate(&commands.gpu, extent)?;
            content.truncate(extent.units as usize * extent.unit_bytes() as usize);
            buffers.upload(commands, courier, content)?;
            *self = Self::Device(buffers);
        }
        Ok(())
    }
}

/// Every stage's memory, while work is recorded.
pub struct Memories<'a> {
    pub stores: &'a mut [Store],
    pub plan: &'a Plan,
    pub travelling: &'a [Buffers],
    pub sequences: &'a Sequences,
    pub courier: &'a Courier,
}

impl<'a> Memories<'a> {
    /// The buffers that a stage's memory visits, if it lives on the host.
    fn visited(&self, stage: usize) -> Option<&'a Buffers> {
        let (extent, on_device) = self.plan.stores[stage]?;
        self.travelling.iter().find(|buffers| buffers.extent == extent && !on_device)
    }

    /// Gives a stage's memory on the device, bringing it there if need be.
    pub fn arrive(&self, commands: &mut Commands, stage: usize) -> Result<Vec<Segment<'_>>> {
        let used = |buffers: &Buffers| self.sequences.used(buffers.extent.memory);
        match (&self.stores[stage], self.visited(stage)) {
            (Store::Device(buffers), _) => Ok(buffers.segments(used(buffers))),
            (Store::Host(content), Some(buffers)) => {
                let bytes = used(buffers) as usize * buffers.extent.unit_bytes() as usize;
                buffers.upload(commands, self.courier, &content[..bytes.min(content.len())])?;
                Ok(buffers.segments(used(buffers)))
            }
            (Store::Host(_), None) => Ok(Vec::new()),
        }
    }

    /// Takes the units that changed back to the host, if that is their home.
    pub fn depart(&mut self, commands: &mut Commands, stage: usize, changed: &[u32]) -> Result<()> {
        match (self.visited(stage), &mut self.stores[stage]) {
            (Some(buffers), Store::Host(content)) => {
                buffers.download(commands, self.courier, changed, content)
            }
            _ => Ok(()),
        }
    }

    /// In order. Device copies go by way of `bounce`, since a buffer cannot be copied onto itself.
    pub fn carry_out(&mut self, commands: &mut Commands, moves: &[Move], bounce: &Buffer) {
        for (store, extent) in self
            .stores
            .iter_mut()
            .zip(&self.plan.stores)
            .filter_map(|(store, planned)| Some((store, (*planned)?.0)))
        {
            for step in moves {
                let [from, to, bytes] = match (*step, extent.memory) {
                    (Move::Tokens { from, to, count }, Memory::Cache { token_bytes }) => {
                        [from, to, count].map(|n| u64::from(n) * token_bytes)
                    }
                    (Move::State { from, to }, Memory::Recurrent { sequence_bytes }) => {
                        [from, to, 1].map(|n| u64::from(n) * sequence_bytes)
                    }
                    _ => continue,
                };
                match store {
                    Store::Host(content) => {
                        content.resize(
                            content
                                .len()
                                .max((from.max(to) + bytes).next_multiple_of(extent.unit_bytes()) as usize),
                            0,
                        );
                        content.copy_within(from as usize..(from + bytes) as usize, to as usize);
                    }
                    Store::Device(buffers) => {
                        let size = buffers.buffer_bytes() as u64;
                        let place = |at: u64| (&buffers.buffers[(at / size) as usize], at % size);
                        for done in (0..bytes).step_by(bounce.bytes() as usize) {
                            let (source, start) = place(from + done);
                            let (target, offset) = place(to + done);
                            let piece = bounce.bytes().min(bytes - done);
                            commands.copy(source, start..start + piece, bounce, 0);
                            commands.copy(bounce, 0..piece, target, offset);
                        }
                    }
                }
            }
        }
    }
}
