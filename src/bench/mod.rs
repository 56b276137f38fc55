//! Measurements of this machine: its kernels, its disk and link, and whole models.

pub mod kernels;
pub mod link;
pub mod model;
pub mod sheet;

use serde::Serialize;

use crate::{
    backend::{Device, DeviceInfo},
    system,
};

/// Every report names this, and its adapter.
#[derive(Serialize)]
pub struct Host {
    pub version: &'static str,
    pub system: String,
    pub cpu: String,
    pub cores: usize,
    pub ram_bytes: u64,
}

impl Host {
    pub fn here() -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            system: system::name(),
            cpu: system::processor_name(),
            cores: system::usable_cores(),
            ram_bytes: system::total_memory(),
        }
    }
}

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
