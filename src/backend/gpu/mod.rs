//! The wgpu back end: adapters, their memory, and the recording of work. All wgpu-hal code is here.

mod adapter;
mod backend;
mod buffer;
mod capabilities;
mod commands;
mod device;
mod health;
mod heaps;
pub mod kernels;
mod listing;
mod mapping;
mod opening;
mod pipeline_cache;
mod pipelines;
mod receipts;
mod staging;
mod timer;
mod transfers;
mod variant;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

#[cfg(test)]
pub use adapter::CardKind;
pub use adapter::has_real_card;
pub use backend::{GpuBackend, GpuDevice};
#[cfg(test)]
pub use capabilities::Capabilities;
pub use device::Gpu;
pub use listing::{CardDescription, describe_cards};
