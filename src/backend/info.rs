//! How users name and see a device.

use std::fmt;

use serde::Serialize;

/// A graphics interface through which a card can be reached.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Api {
    /// Vulkan, on Linux and Windows.
    Vulkan,
    /// Metal, on macOS.
    Metal,
    /// Direct3D 12, on Windows.
    Dx12,
    /// OpenGL, the slowest.
    Gl,
    /// No graphics interface: the processor's own instructions.
    #[value(skip)]
    Cpu,
}

impl fmt::Display for Api {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Vulkan => "vulkan",
            Self::Metal => "metal",
            Self::Dx12 => "dx12",
            Self::Gl => "gl",
            Self::Cpu => "cpu",
        })
    }
}

/// How the CPU rounds what it multiplies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Precision {
    /// Activations keep 16 bits or more.
    #[default]
    Exact,
    /// In a long prompt, activations and weights are rounded to 8 bits where that is faster.
    Fast,
}

/// Which processor to use; the default is the best one.
#[derive(Clone, Debug, Default)]
pub struct DeviceChoice {
    /// `cpu`, an index from `sluice devices`, or part of a name.
    pub device: Option<String>,
    pub backend: Option<Api>,
    /// Something was asked for that only a GPU has, so a software adapter is taken before the CPU.
    pub needs_adapter: bool,
    pub threads: Option<usize>,
    pub precision: Precision,
}

/// The processor that does the work.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The driver's name for it.
    pub name: String,
    /// The interface in use.
    pub backend: Api,
    /// Whether it is a CPU imitating a GPU.
    pub software: bool,
}

impl DeviceInfo {
    /// Whether the host's own cores do its work.
    pub(crate) fn runs_on_cpu(&self) -> bool {
        self.software || self.backend == Api::Cpu
    }
}

/// How weights cross from the host to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Upload {
    /// Through a ring of staging buffers, which works everywhere.
    Ring,
    /// The host writes where kernels read, while they run: for resizable BAR and unified memory.
    Mapped,
    /// The GPU copies straight from host memory, the RAM tier's included (Vulkan).
    Imported,
}

impl Upload {
    pub(crate) fn name(self) -> &'static str {
        ["ring", "mapped", "imported"][self as usize]
    }
}
