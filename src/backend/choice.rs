//! Opens the device that the user asked for.

use std::sync::Arc;

use super::{
    cpu::CpuDevice,
    gpu::{self, GpuDevice},
    info::DeviceChoice,
    seam::Device,
};
use crate::error::{Error, Result};

/// With nothing named it is the best GPU or, if there is no real one, the CPU.
pub fn open(choice: &DeviceChoice) -> Result<Arc<dyn Device>> {
    let is_cpu = match choice.device.as_deref().filter(|name| !name.is_empty()) {
        Some(name) if name.eq_ignore_ascii_case("cpu") && choice.backend.is_some() => {
            return Err(Error::InvalidInput("--backend is for a GPU; leave it out with --device cpu".into()));
        }
        Some(name) => name.eq_ignore_ascii_case("cpu"),
        None => !choice.needs_adapter && choice.backend.is_none() && !gpu::has_real_card(),
    };
    if is_cpu { CpuDevice::open(choice.threads, choice.precision) } else { Ok(GpuDevice::open(choice)?) }
}
