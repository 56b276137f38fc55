//! A device's back end with that of the CPU that helps it, and copies between the two.

use std::ops::Range;

use super::{
    buffer::Buffer,
    seam::{Backend, Read},
};
use crate::{error::Result, size::MIB};

/// What passes between the two is held on the host in batches of this size.
const BATCH_BYTES: u64 = 32 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processor {
    /// The device that was opened: a GPU, or the CPU alone.
    Main,
    /// The CPU beside a GPU.
    Helper,
}

/// Whole words.
pub struct BufferCopy<'a> {
    pub source: &'a Buffer,
    pub range: Range<u64>,
    pub target: &'a Buffer,
    pub offset: u64,
}

impl BufferCopy<'_> {
    fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn in_batches(&self) -> impl Iterator<Item = Self> {
        self.range.clone().step_by(BATCH_BYTES as usize).map(|start| Self {
            range: start..self.range.end.min(start + BATCH_BYTES),
            offset: self.offset + start - self.range.start,
            ..*self
        })
    }
}

pub struct Backends<'a> {
    pub main: &'a mut dyn Backend,
    pub helper: Option<&'a mut dyn Backend>,
}

impl Backends<'_> {
    pub fn of(&mut self, processor: Processor) -> &mut dyn Backend {
        match processor {
            Processor::Main => self.main,
            Processor::Helper => self.helper.as_deref_mut().expect("only a helped plan names the helper"),
        }
    }

    pub fn processors(&self) -> impl Iterator<Item = Processor> + use<> {
        [Processor::Main].into_iter().chain(self.helper.is_some().then_some(Processor::Helper))
    }

    /// Between two processors, each batch costs one wait for the source.
    pub fn copy(&mut self, [from, to]: [Processor; 2], copies: &[BufferCopy]) -> Result<()> {
        if from == to {
            let backend = self.of(from);
            copies
                .iter()
                .for_each(|copy| backend.copy(copy.source, copy.range.clone(), copy.target, copy.offset));
            return Ok(());
        }
        let mut pieces = copies.iter().flat_map(BufferCopy::in_batches).peekable();
        while pieces.peek().is_some() {
            let mut batch = Vec::new();
            let mut room = BATCH_BYTES;
            while let Some(piece) = pieces.next_if(|piece| piece.bytes() <= room) {
                room -= piece.bytes();
                batch.push((vec![0; piece.bytes() as usize], piece));
            }
            let reads = batch.iter_mut().map(|(target, piece)| Read {
                source: piece.source,
                offset: piece.range.start,
                target,
            });
            self.of(from).read(&mut Vec::from_iter(reads))?;
            batch
                .iter()
                .try_for_each(|(bytes, piece)| self.of(to).write(piece.target, piece.offset, bytes))?;
        }
        Ok(())
    }
}
