//! Opens the device that the user asked for.

use std::sync::Arc;

use super::{gpu::GpuDevice, info::DeviceChoice, seam::Device};
use crate::error::Result;

pub fn open(choice: &DeviceChoice) -> Result<Arc<dyn Device>> {
    Ok(GpuDevice::open(choice)?)
}
