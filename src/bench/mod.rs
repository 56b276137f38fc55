//! Measurements of this machine: its kernels, its disk and link, and whole models.

pub mod forecast;
pub mod kernels;
pub mod link;
pub mod model;
pub mod sheet;

use serde::Serialize;

use crate::backend::{Device, DeviceInfo};

/// What every report starts with.
#[derive(Serialize)]
pub struct Adapter {
    #[serde(flatten)]
    pub info: DeviceInfo,
    pub driver: String,
}

impl Adapter {
    pub fn of(device: &dyn Device) -> Self {
        Self { info: device.info().clone(), driver: device.driver() }
    }
}

impl std::fmt::Display for Adapter {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = if self.info.software { "a software adapter, " } else { "" };
        write!(out, "{} ({kind}{}, {})", self.info.name, self.info.backend, self.driver)
    }
}
