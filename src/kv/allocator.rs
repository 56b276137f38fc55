//! Numbers one pool's units, and counts who holds each.

use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// It cannot do without the unit.
    Sequence,
    /// It gives the unit up when memory is short.
    PrefixCache,
}

/// The lowest free number goes first, so that the units in use stay in the first buffers.
#[derive(Default)]
pub struct Allocator {
    /// By unit, then by kind of holder.
    holders: Vec<[u32; 2]>,
    free: BTreeSet<u32>,
    live: u32,
}

impl Allocator {
    pub fn allocate(&mut self, holder: Holder) -> u32 {
        let unit = self.free.pop_first().unwrap_or(self.end());
        self.holders.resize(self.holders.len().max(unit as usize + 1), [0; 2]);
        self.share(unit, holder)
    }

    pub fn share(&mut self, unit: u32, holder: Holder) -> u32 {
        self.live += u32::from(holder == Holder::Sequence && !self.is_live(unit));
        self.holders[unit as usize][holder as usize] += 1;
        unit
    }

    pub fn release(&mut self, unit: u32, holder: Holder) {
        self.holders[unit as usize][holder as usize] -= 1;
        self.live -= u32::from(holder == Holder::Sequence && !self.is_live(unit));
        if self.holder_count(unit) == 0 {
            self.free.insert(unit);
        }
        self.trim();
    }

    fn trim(&mut self) {
        while self.holders.pop_if(|holders| *holders == [0; 2]).is_some() {
            self.free.remove(&self.end());
        }
    }

    pub fn holder_count(&self, unit: u32) -> u32 {
        self.holders[unit as usize].iter().sum()
    }

    pub fn is_live(&self, unit: u32) -> bool {
        self.holders[unit as usize][Holder::Sequence as usize] > 0
    }

    /// The units that some sequence holds.
    pub fn live(&self) -> u32 {
        self.live
    }

    /// Those that only the prefix cache holds.
    pub fn idle(&self) -> u32 {
        self.end() - self.free.len() as u32 - self.live
    }

    /// Every unit in use is below this.
    pub fn end(&self) -> u32 {
        self.holders.len() as u32
    }

    /// Gives the highest unit a free number, if it is not below `end`. Returns its old and new numbers.
    pub fn lower_last(&mut self, end: u32) -> Option<(u32, u32)> {
        let from = self.end().checked_sub(1).filter(|&last| last >= end)?;
        let to = self.free.pop_first()?;
        self.holders.swap(from as usize, to as usize);
        self.trim();
        Some((from, to))
    }
}
