//! Moves anything but weights between host and device, through two fixed buffers.

use super::{
    buffer::{Buffer, Usage},
    commands::Commands,
    device::Gpu,
};
use crate::error::Result;

/// Up to this size a write rides along with the next submission and waits for nothing.
const SMALL_WRITE_BYTES: usize = 64 << 10;

pub struct Courier {
    outbound: Buffer,
    inbound: Buffer,
}

impl Courier {
    /// Takes twice `piece_bytes` of device memory.
    pub fn new(gpu: &Gpu, piece_bytes: u64) -> Result<Self> {
        Ok(Self {
            outbound: gpu.allocate("transfers", piece_bytes, Usage::Staging)?,
            inbound: gpu.allocate("transfers", piece_bytes, Usage::Readback)?,
        })
    }

    pub fn piece_bytes(&self) -> u64 {
        self.outbound.bytes()
    }

    /// Writes whole words, after everything recorded so far.
    pub fn write(&self, commands: &mut Commands, target: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        if bytes.len() <= SMALL_WRITE_BYTES {
            return commands.write_small(target, offset, bytes);
        }
        let piece_bytes = self.outbound.bytes() as usize;
        for (piece, at) in bytes.chunks(piece_bytes).zip((offset..).step_by(piece_bytes)) {
            let window = commands.gpu.window(&self.outbound, piece.len() as u64)?;
            // SAFETY: this is the only window, and the buffer's last copy has finished.
            unsafe {
                window.write(0..piece.len(), |mapped| {
                    mapped.copy_from_slice(piece);
                    Ok(())
                })?;
            }
            drop(window);
            commands.gpu.unmap(&self.outbound);
            commands.copy(&self.outbound, 0..piece.len() as u64, target, at);
            commands.finish()?;
        }
        Ok(())
    }

    /// Reads whole words, once everything recorded so far has run.
    pub fn read(
        &self,
        commands: &mut Commands,
        source: &Buffer,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<()> {
        let piece_bytes = self.inbound.bytes() as usize;
        for (piece, at) in bytes.chunks_mut(piece_bytes).zip((offset..).step_by(piece_bytes)) {
            commands.copy(source, at..at + piece.len() as u64, &self.inbound, 0);
            commands.finish_verified()?;
            commands.gpu.read_mapped(&self.inbound, piece)?;
        }
        Ok(())
    }
}
