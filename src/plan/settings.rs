//! What the user asked of memory and streaming.

use super::placement::{Layout, Tier};
use crate::{
    backend::{Upload, tables::CacheType},
    checkpoint::Caching,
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
    pub link_limit: Option<u64>,
    pub cpu_share: Option<f64>,
    pub upload: Option<Upload>,
    pub cache_type: CacheType,
    pub page_cache: PageCache,
}

impl PageCache {
    /// For the buckets that are read once, and for those read on every pass. A cycle that overflows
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
            (all + layout.buckets.total_bytes(), on_disk + layout.bytes_in(Tier::Disk))
        });
        (choose(all), choose(on_disk))
    }
}
