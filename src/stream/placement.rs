//! Gives each parcel a home.
//!
//! A pass sweeps the weights in a cycle, where evicting the least recently used would hit nothing,
//! so homes are fixed between plans. Only experts trade theirs.

use std::sync::Arc;

use super::parcels::Parcels;
use crate::{gpu::HOST_ALIGNMENT, random::GOLDEN_RATIO};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Vram,
    Ram,
    Disk,
}

/// All that the streamer needs to know of a plan.
#[derive(Clone)]
pub struct Layout {
    pub parcels: Arc<Parcels>,
    pub homes: Vec<Home>,
    /// How many travelling parcels kernels can use at once.
    pub slots: usize,
    /// How many more can be on their way.
    pub lookahead: usize,
}

impl Layout {
    /// The memory that the parcels take there.
    pub fn memory_in(&self, home: Home) -> u64 {
        let alignment = if home == Home::Ram { HOST_ALIGNMENT } else { 1 };
        let homed = self.parcels.parcels.iter().zip(&self.homes).filter(|(_, at)| **at == home);
        homed.map(|(parcel, _)| parcel.bytes.next_multiple_of(alignment)).sum()
    }

    pub fn transit_bytes(&self) -> u64 {
        (self.slots + self.lookahead) as u64 * self.parcels.largest_bytes()
    }

    /// The stored bytes of the weights that live there.
    pub fn bytes_in(&self, home: Home) -> u64 {
        (self.parcels.parcels.iter().zip(&self.homes))
            .filter(|(_, at)| **at == home)
            .map(|(p, _)| p.stored_bytes)
            .sum()
    }
}

/// Any first or last part of the golden-ratio order is spread evenly over the sweep, so the link
/// works while resident parcels compute. VRAM fills from its front and RAM from its back, so a
/// change in one budget moves few parcels.
pub fn place(parcels: &Parcels, mut vram_bytes: u64, mut ram_bytes: u64) -> Vec<Home> {
    let mut order: Vec<usize> = (0..parcels.parcels.len()).collect();
    order.sort_by_key(|&index| (index as u64 + 1).wrapping_mul(GOLDEN_RATIO));
    let mut homes = vec![Home::Disk; order.len()];
    for &index in &order {
        if let Some(left) = vram_bytes.checked_sub(parcels.parcels[index].bytes) {
            homes[index] = Home::Vram;
            vram_bytes = left;
        }
    }
    for &index in order.iter().rev() {
        let left = ram_bytes.checked_sub(parcels.parcels[index].bytes.next_multiple_of(HOST_ALIGNMENT));
        if let (Home::Disk, Some(left)) = (homes[index], left) {
            homes[index] = Home::Ram;
            ram_bytes = left;
        }
    }
    homes
}
