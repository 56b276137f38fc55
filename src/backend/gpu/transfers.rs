//! Moves anything but weights between the host and the device.

use super::{
    buffer::{Bind, GpuBuffer, Usage},
    commands::Commands,
    device::Gpu,
};
use crate::{
    backend::{
        buffer::Buffer,
        seam::{Read, Submission},
    },
    error::Result,
    size::{KIB, MIB},
};

/// Up to this size a write rides along with the next submission and waits for nothing.
const SMALL_WRITE_BYTES: usize = 64 << 10;
/// Holds the logits of 64 rows of the largest vocabulary. Beyond it, a read takes several waits.
const MAX_READBACK_BYTES: u64 = 64 * MIB;

#[derive(Default)]
pub struct Transfers {
    /// Without it, large writes go in small pieces.
    outbound: Option<GpuBuffer>,
    /// After this, it can be filled again.
    outbound_copied: Submission,
    /// In host memory. It grows with the reads.
    readback: Option<GpuBuffer>,
}

impl Transfers {
    pub fn resize(&mut self, gpu: &Gpu, bytes: u64) -> Result<()> {
        self.outbound.take_if(|outbound| bytes == 0 || outbound.bytes() != Buffer::padded(bytes));
        if self.outbound.is_none() && bytes > 0 {
            self.outbound = Some(gpu.allocate("transfers", bytes, Usage::Staging)?);
        }
        Ok(())
    }

    /// Writes whole words, after everything recorded so far.
    pub fn write(
        &mut self,
        commands: &mut Commands,
        target: &GpuBuffer,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let pieces = |size: usize| bytes.chunks(size).zip((offset..).step_by(size));
        let Some(outbound) = self.outbound.as_ref().filter(|_| bytes.len() > SMALL_WRITE_BYTES) else {
            return pieces(SMALL_WRITE_BYTES)
                .try_for_each(|(piece, at)| commands.write_small(target, at, piece));
        };
        for (piece, at) in pieces(outbound.bytes() as usize) {
            commands.wait(self.outbound_copied)?;
            let window = commands.gpu.window(outbound, piece.len() as u64)?;
            // SAFETY: this is the only window, and the buffer's last copy has finished.
            unsafe {
                window.write(0..piece.len(), |mapped| {
                    mapped.copy_from_slice(piece);
                    Ok(())
                })?;
            }
            drop(window);
            commands.gpu.unmap(outbound);
            commands.copy(outbound, 0..piece.len() as u64, target, at);
            self.outbound_copied = commands.submit()?;
        }
        Ok(())
    }

    pub fn read(&mut self, commands: &mut Commands, reads: &mut [Read]) -> Result<()> {
        let total: u64 = reads.iter().map(|read| read.target.len() as u64).sum();
        let wanted = total.next_power_of_two().clamp(64 * KIB, MAX_READBACK_BYTES);
        let readback = match self.readback.take().filter(|readback| readback.bytes() >= wanted) {
            Some(readback) => readback,
            None => commands.gpu.allocate("results", wanted, Usage::Results)?,
        };
        let readback = &*self.readback.insert(readback);
        let size = readback.bytes() as usize;
        let mut targets = Vec::new();
        let mut filled = 0;
        for Read { source, offset, target } in reads {
            for (piece, start) in target.chunks_mut(size).zip((*offset..).step_by(size)) {
                if filled + piece.len() > size {
                    commands.finish_verified()?;
                    commands.gpu.read_mapped(readback, &mut std::mem::take(&mut targets))?;
                    filled = 0;
                }
                commands.copy(source.on_gpu(), start..start + piece.len() as u64, readback, filled as u64);
                filled += piece.len();
                targets.push(piece);
            }
        }
        commands.finish_verified()?;
        commands.gpu.read_mapped(readback, &mut targets)
    }
}
