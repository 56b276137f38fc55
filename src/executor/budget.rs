//! What the user asked of memory and streaming, and the budgets that follow on this machine.

use crate::{
    checkpoint::Caching,
    gpu::Gpu,
    size::{GIB, MIB, Size},
    stream::{Home, Layout, Upload},
    system,
};

/// Which weights stay in device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Mode {
    /// Those that fit.
    #[default]
    Auto,
    /// All of them, or fail.
    Resident,
    /// No matrix.
    Stream,
}

/// Whether weights are read through the operating system's file cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum PageCache {
    /// If they fit in the RAM that is spare.
    #[default]
    Auto,
    On,
    Off,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub vram_bytes: Option<u64>,
    pub ram_bytes: Option<u64>,
    pub mode: Mode,
    pub layers_per_batch: Option<u32>,
    pub no_prefetch: bool,
    pub read_limit: Option<u64>,
    pub upload: Option<Upload>,
    pub page_cache: PageCache,
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub vram_bytes: u64,
    /// The rest of the user's budget, which a drafting model has.
    pub drafter_bytes: u64,
    /// The host memory that is available, less a margin.
    pub host_bytes: u64,
    /// Device memory beyond this comes out of `host_bytes`: a discrete card's never does.
    pub dedicated_bytes: u64,
    pub max_binding_bytes: u64,
}

impl Budget {
    pub fn find(gpu: &Gpu, settings: &Settings) -> Self {
        let device = gpu.memory();
        let is_shared = gpu.capabilities.shares_host_memory();
        let dedicated_bytes =
            if is_shared { device.map_or(0, |memory| memory.carve_out_bytes) } else { u64::MAX };
        let free = device.map(|memory| memory.free_bytes);
        let mut budget = Self::from_figures(system::available_memory(), free, dedicated_bytes);
        budget.max_binding_bytes = gpu.capabilities.max_binding_bytes;
        let free = free.or(is_shared.then_some(budget.host_bytes));
        match (settings.vram_bytes, free) {
            (Some(cap), Some(free)) if cap > free + GIB / 2 => {
                tracing::warn!(
                    "only {} is free for the GPU, so --vram is taken as {}",
                    Size(free),
                    Size(budget.vram_bytes)
                );
            }
            (Some(cap), _) => budget.vram_bytes = cap,
            (None, None) => {
                tracing::warn!(
                    "this backend does not say how much VRAM is free; using {}, or set --vram",
                    Size(budget.vram_bytes)
                );
            }
            (None, Some(_)) => {}
        }
        budget
    }

    fn from_figures(available_ram: u64, free_vram: Option<u64>, dedicated_bytes: u64) -> Self {
        let host_bytes = available_ram - (available_ram / 10).max(GIB).min(available_ram / 2);
        let unplanned = Self {
            vram_bytes: 0,
            drafter_bytes: 0,
            host_bytes,
            dedicated_bytes,
            max_binding_bytes: 128 * MIB,
        };
        let guess = if dedicated_bytes == u64::MAX { GIB } else { host_bytes };
        Self { vram_bytes: free_vram.map_or(guess, |free| unplanned.usable_bytes(free)), ..unplanned }
    }

    /// What may be taken of so much free device memory.
    pub fn usable_bytes(&self, free_bytes: u64) -> u64 {
        // For the driver's own allocations and the desktop.
        let margin = (free_bytes / 16).max(256 * MIB).min(free_bytes / 2);
        (free_bytes - margin).min(self.dedicated_bytes.saturating_add(self.host_bytes))
    }

    /// The host memory that is left once a plan has so much device memory.
    pub fn host_bytes_beside(&self, vram_bytes: u64) -> u64 {
        self.host_bytes.saturating_sub((vram_bytes + self.drafter_bytes).saturating_sub(self.dedicated_bytes))
    }
}

impl PageCache {
    /// For the parcels that are read once, and for those read on every pass. A cycle that overflows
    /// the file cache never hits it, and pushes everything else out.
    pub fn caching<'a>(
        self,
        layouts: impl Iterator<Item = &'a Layout>,
        spare_bytes: u64,
    ) -> (Caching, Caching) {
        let choose = |bytes| match self {
            Self::On => Caching::Cached,
            Self::Auto if bytes <= spare_bytes => Caching::Cached,
            _ => Caching::Direct,
        };
        let (all, on_disk) = layouts.fold((0, 0), |(all, on_disk), layout| {
            (all + layout.parcels.total_bytes(), on_disk + layout.bytes_in(Home::Disk))
        });
        (choose(all), choose(on_disk))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_is_counted_once() {
        let card = Budget::from_figures(20 * GIB, Some(4 * GIB), u64::MAX);
        assert_eq!((card.vram_bytes, card.host_bytes_beside(card.vram_bytes)), (3840 * MIB, 18 * GIB));
        let unified = Budget::from_figures(20 * GIB, Some(16 * GIB), 0);
        assert_eq!((unified.vram_bytes, unified.host_bytes_beside(unified.vram_bytes)), (15 * GIB, 3 * GIB));
        let software = Budget::from_figures(20 * GIB, None, 0);
        assert_eq!((software.vram_bytes, software.host_bytes_beside(software.vram_bytes)), (18 * GIB, 0));
        let carved_out = Budget::from_figures(20 * GIB, Some(96 * GIB), 96 * GIB);
        assert_eq!((carved_out.vram_bytes, carved_out.host_bytes_beside(90 * GIB)), (90 * GIB, 18 * GIB));
        let partly = Budget::from_figures(20 * GIB, Some(48 * GIB), 16 * GIB);
        assert_eq!((partly.vram_bytes, partly.host_bytes_beside(20 * GIB)), (34 * GIB, 14 * GIB));
    }
}
