//! A machine that is not here: a preset, or the file that `bench link --save` wrote on it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{
    machine::Machine,
    rates::{AttentionRates, DiskRates, GpuRates, KernelRates, LinkRates, RATED_ROWS, Rates},
    settings::Settings,
};
use crate::{
    backend::{Api, Precision, Upload},
    error::{Error, Result},
    quant::Format,
    size::{GIB, MIB},
    small_file,
};

pub const SHEET_FORMAT: u32 = 1;
/// No machine comes near, and sums of such sizes stay far from overflow.
const MAX_BYTES: u64 = 1 << 50;
type Preset = fn() -> Sheet;
const PRESETS: [(&str, Preset); 3] = [("rx6400", rx6400), ("rtx3070", rtx3070), ("m2", m2)];

#[derive(Clone, Serialize, Deserialize)]
pub struct Sheet {
    pub format: u32,
    pub name: String,
    pub backend: Api,
    /// What is free of each.
    pub ram_bytes: u64,
    pub vram_bytes: Option<u64>,
    pub has_unified_memory: bool,
    pub rates: Rates,
    /// The CPU's with `--precision fast`.
    pub fast_cpu: KernelRates,
}

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

impl Sheet {
    pub fn find(name: &str) -> Result<Self> {
        if let Some((_, preset)) = PRESETS.iter().find(|preset| preset.0.eq_ignore_ascii_case(name)) {
            return Ok(preset());
        }
        if !Path::new(name).exists() {
            let presets = PRESETS.map(|preset| preset.0).join(", ");
            return Err(Error::InvalidInput(format!(
                "{name} is neither a file from `sluice bench link --save` nor one of the machines {presets}"
            )));
        }
        let wrong = |problem: &dyn std::fmt::Display| {
            Error::InvalidInput(format!(
                "{name} describes no machine: {problem}; `sluice bench link --save` writes such a file"
            ))
        };
        let bytes = small_file::read(Path::new(name))?.unwrap_or_default();
        let Versioned { format } = serde_json::from_slice(&bytes).map_err(|error| wrong(&error))?;
        if format != SHEET_FORMAT {
            return Err(wrong(&format!("its format is {format}, and this version reads {SHEET_FORMAT}")));
        }
        let sheet: Self = serde_json::from_slice(&bytes).map_err(|error| wrong(&error))?;
        let is_possible =
            [Precision::Exact, Precision::Fast].iter().all(|&each| sheet.rates_at(each).are_possible())
                && sheet.ram_bytes.max(sheet.vram_bytes.unwrap_or(0)) <= MAX_BYTES;
        if is_possible { Ok(sheet) } else { Err(wrong(&"a rate or a size in it is impossible")) }
    }

    pub fn rates_at(&self, precision: Precision) -> Rates {
        let cpu = if precision == Precision::Fast { &self.fast_cpu } else { &self.rates.cpu };
        Rates { cpu: cpu.clone(), ..self.rates.clone() }
    }

    pub fn machine(&self, settings: &Settings) -> Machine {
        let is_cpu = self.rates.gpu.is_none();
        let dedicated_bytes = if self.has_unified_memory { 0 } else { u64::MAX };
        let free = Machine::from_figures(self.ram_bytes, self.vram_bytes, dedicated_bytes);
        Machine {
            vram_bytes: settings.vram_bytes.unwrap_or(free.vram_bytes),
            spill_bytes: if is_cpu { 0 } else { self.ram_bytes / 8 * 3 },
            max_binding_bytes: GIB,
            is_cpu,
            routes_experts: !is_cpu,
            ..free
        }
    }
}

/// Each weight is read once and multiplied by each row. Decoding it costs about two rows more.
fn roofline(
    bytes_per_second: f64,
    multiply_adds_per_second: impl Fn(u32) -> f64,
    dispatch_seconds: f64,
) -> KernelRates {
    let curve = |format: Format| {
        // With its scales.
        let weight_bytes = format.row_bytes(256) as f64 / 256.0
            * if format.bits() == 4 && format.col_step() == 1 { 1.03 } else { 1.0 };
        let rate = |rows: u32| {
            let seconds =
                (weight_bytes / bytes_per_second).max(f64::from(rows + 2) / multiply_adds_per_second(rows));
            f64::from(rows) / seconds
        };
        (format, RATED_ROWS.map(rate))
    };
    let attention = AttentionRates {
        bytes_per_second: bytes_per_second / 2.0,
        multiply_adds_per_second: multiply_adds_per_second(1) / 3.0,
    };
    KernelRates { products: Format::all().map(curve).collect(), attention, dispatch_seconds }
}

/// The figures of a preset, which docs/choosing.md explains.
struct Figures {
    name: &'static str,
    vram_bytes: u64,
    vram_bytes_per_second: f64,
    gpu_multiply_adds: f64,
    link_bytes_per_second: f64,
    ram_bytes: u64,
    ram_bytes_per_second: f64,
    cpu_multiply_adds: f64,
    /// What `--precision fast` gains on a prompt.
    fast_gain: f64,
}

impl Figures {
    fn sheet(self) -> Sheet {
        let cpu = |gain: f64| {
            roofline(
                self.ram_bytes_per_second,
                |rows| self.cpu_multiply_adds * if rows >= 64 { gain } else { 1.0 },
                2e-6,
            )
        };
        let link = LinkRates {
            upload: Upload::Imported,
            bytes_per_second: self.link_bytes_per_second,
            copied_bytes_per_second: self.ram_bytes_per_second / 2.0,
            pinnable_bytes: self.ram_bytes / 4,
        };
        let kernels = roofline(self.vram_bytes_per_second, |_| self.gpu_multiply_adds, 5e-6);
        Sheet {
            format: SHEET_FORMAT,
            name: self.name.into(),
            backend: Api::Vulkan,
            // The system and the desktop have some of each.
            ram_bytes: self.ram_bytes - 3 * GIB,
            vram_bytes: Some(self.vram_bytes - 256 * MIB),
            has_unified_memory: false,
            rates: Rates {
                gpu: Some(GpuRates { kernels, link, hand_over_seconds: 50e-6, is_software: false }),
                cpu: cpu(1.0),
                ram_bytes_per_second: self.ram_bytes_per_second,
                disk: DiskRates::ASSUMED,
            },
            fast_cpu: cpu(self.fast_gain),
        }
    }
}

fn rx6400() -> Sheet {
    Figures {
        name: "Radeon RX 6400, six AVX2 cores, 32 GB of DDR4",
        vram_bytes: 4 * GIB,
        vram_bytes_per_second: 100e9,
        gpu_multiply_adds: 1e12,
        link_bytes_per_second: 6.5e9,
        ram_bytes: 32 * GIB,
        ram_bytes_per_second: 40e9,
        cpu_multiply_adds: 6.0 * 50e9,
        fast_gain: 1.0,
    }
    .sheet()
}

fn rtx3070() -> Sheet {
    Figures {
        name: "GeForce RTX 3070, eight AVX-512 cores, 64 GB of DDR5",
        vram_bytes: 8 * GIB,
        vram_bytes_per_second: 360e9,
        gpu_multiply_adds: 6e12,
        link_bytes_per_second: 25e9,
        ram_bytes: 64 * GIB,
        ram_bytes_per_second: 55e9,
        cpu_multiply_adds: 8.0 * 90e9,
        fast_gain: 1.3,
    }
    .sheet()
}

fn m2() -> Sheet {
    let mut sheet = Figures {
        name: "Apple M2, 16 GB",
        vram_bytes: 11 * GIB,
        vram_bytes_per_second: 80e9,
        gpu_multiply_adds: 1e12,
        link_bytes_per_second: 30e9,
        ram_bytes: 16 * GIB,
        ram_bytes_per_second: 60e9,
        cpu_multiply_adds: 4.0 * 40e9,
        fast_gain: 1.3,
    }
    .sheet();
    if let Some(gpu) = &mut sheet.rates.gpu {
        gpu.link = LinkRates { upload: Upload::Mapped, pinnable_bytes: 0, ..gpu.link };
        gpu.hand_over_seconds = 200e-6;
    }
    Sheet { backend: Api::Metal, has_unified_memory: true, ..sheet }
}
