//! Proof that submitted work ran.
//!
//! Metal reports no failed command buffer, and a driver that resets a GPU may signal the work that it
//! dropped. So each compute pass, and each run of copies, ends by writing its number into a log,
//! and no result is used before the log is found whole.

use std::ops::Range;

use super::{
    buffer::{GpuBuffer, Usage},
    device::Gpu,
};
use crate::error::Result;

const ENTRIES: u32 = 1024;
const LOG_BYTES: u64 = 4 * ENTRIES as u64;

pub struct Receipts {
    pub log: GpuBuffer,
    pub readback: GpuBuffer,
    /// They start at 1, since the log starts as zeros.
    unverified: Range<u32>,
}

pub struct Receipt {
    pub number: u32,
    pub entry: u32,
}

impl Receipts {
    pub const BYTES: u64 = 2 * LOG_BYTES;

    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self {
            log: gpu.allocate("receipts", LOG_BYTES, Usage::Storage)?,
            readback: gpu.allocate("receipts", LOG_BYTES, Usage::Readback)?,
            unverified: 1..1,
        })
    }

    fn unverified_count(&self) -> u32 {
        self.unverified.end.wrapping_sub(self.unverified.start)
    }

    /// The rest of the log is for what one more submission can add.
    pub fn is_nearly_full(&self) -> bool {
        self.unverified_count() > ENTRIES - 128
    }

    pub fn issue(&mut self) -> Receipt {
        let number = self.unverified.end;
        self.unverified.end = number.wrapping_add(1);
        Receipt { number, entry: number % ENTRIES }
    }

    /// The log must have been copied to `readback` after every receipt, and the GPU must be idle.
    pub fn verify(&mut self, gpu: &Gpu) -> Result<()> {
        let mut log = [0u32; ENTRIES as usize];
        gpu.read_mapped(&self.readback, &mut [bytemuck::cast_slice_mut(&mut log)])?;
        let mut numbers = (0..self.unverified_count()).map(|turn| self.unverified.start.wrapping_add(turn));
        if numbers.any(|number| log[(number % ENTRIES) as usize] != number) {
            gpu.health.fail("it dropped some of its work, as after a timeout or a reset".into());
        }
        self.unverified.start = self.unverified.end;
        gpu.check()
    }
}
