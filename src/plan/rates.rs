//! A machine's speeds as plain data: measured here, read from a file, or taken from a preset.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{backend::Upload, quant::Format};

/// The counts of rows for which a product's rate is known.
pub const RATED_ROWS: [u32; 5] = [1, 4, 16, 64, 256];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rates {
    /// `None` where the CPU works alone.
    pub gpu: Option<GpuRates>,
    pub cpu: KernelRates,
    pub ram_bytes_per_second: f64,
    pub disk: DiskRates,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuRates {
    pub kernels: KernelRates,
    pub link: LinkRates,
    /// From asking for a result that is ready until the host has it.
    pub hand_over_seconds: f64,
    /// The host's own cores do its work.
    pub is_software: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelRates {
    /// Multiply-adds a second, for each of [`RATED_ROWS`].
    pub products: BTreeMap<Format, [f64; RATED_ROWS.len()]>,
    pub attention: AttentionRates,
    pub dispatch_seconds: f64,
}

/// Recurrent layers are taken to reach the same.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AttentionRates {
    /// For one row.
    pub bytes_per_second: f64,
    /// For many.
    pub multiply_adds_per_second: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LinkRates {
    pub upload: Upload,
    pub bytes_per_second: f64,
    /// At which the readers copy what is not pinned.
    pub copied_bytes_per_second: f64,
    pub pinnable_bytes: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DiskRates {
    pub bytes_per_second: f64,
    /// The file cache serves the reads, so their time is the cores' own.
    pub is_cached: bool,
}

impl DiskRates {
    /// For weights that are not downloaded yet: a middling NVMe drive.
    pub const ASSUMED: Self = Self { bytes_per_second: 3e9, is_cached: false };
}

impl Rates {
    /// Whether every figure is one that a machine could have.
    pub fn are_possible(&self) -> bool {
        let kernels = || self.gpu.iter().map(|gpu| &gpu.kernels).chain([&self.cpu]);
        let links =
            self.gpu.iter().flat_map(|gpu| [gpu.link.bytes_per_second, gpu.link.copied_bytes_per_second]);
        let products = kernels().flat_map(|kernels| kernels.products.values().flatten().copied());
        let attention = kernels()
            .flat_map(|own| [own.attention.bytes_per_second, own.attention.multiply_adds_per_second]);
        let mut rates = links
            .chain(products)
            .chain(attention)
            .chain([self.ram_bytes_per_second, self.disk.bytes_per_second]);
        let mut delays = kernels()
            .map(|kernels| kernels.dispatch_seconds)
            .chain(self.gpu.iter().map(|gpu| gpu.hand_over_seconds));
        kernels().all(|kernels| !kernels.products.is_empty())
            && rates.all(|rate| (1.0..1e18).contains(&rate))
            && delays.all(|seconds| (0.0..1e3).contains(&seconds))
    }
}

impl KernelRates {
    /// A format that was not measured counts as the one nearest in size.
    pub fn product_seconds(&self, format: Format, weights: f64, rows: f64) -> f64 {
        let distance = |known: &Format| (known.bits().abs_diff(format.bits()), *known != format);
        let Some((_, rates)) = self.products.iter().min_by_key(|(known, _)| distance(known)) else {
            return 0.0;
        };
        let point =
            |place: usize| (f64::from(RATED_ROWS[place]), f64::from(RATED_ROWS[place]) / rates[place]);
        let seconds_a_weight = match RATED_ROWS.iter().position(|&rated| f64::from(rated) >= rows) {
            Some(0) => point(0).1,
            Some(above) => {
                let [(fewer, quicker), (more, slower)] = [above - 1, above].map(point);
                quicker + (slower - quicker) * (rows - fewer) / (more - fewer)
            }
            None => rows / rates[rates.len() - 1],
        };
        weights * seconds_a_weight
    }

    pub fn cache_seconds(&self, bytes: f64, multiply_adds: f64) -> f64 {
        (bytes / self.attention.bytes_per_second).max(multiply_adds / self.attention.multiply_adds_per_second)
    }
}
