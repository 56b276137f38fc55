//! The adapter, its memory, and the recording and submission of work. All wgpu-hal code is here.

mod adapter;
mod buffer;
mod capabilities;
mod commands;
mod courier;
mod device;
mod health;
mod heaps;
mod host_block;
mod ledger;
mod listing;
mod mapping;
mod opening;
mod pipeline_cache;
mod pipelines;
mod receipts;
mod remembered;
mod staging;
mod timer;
mod variant;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

pub use adapter::{Backend, CardKind, DeviceChoice};
pub use buffer::{Binding, Buffer, Usage};
pub use capabilities::Capabilities;
pub use commands::{Commands, Dispatch, Submission};
pub use courier::Courier;
pub use device::{DeviceInfo, Gpu};
pub use heaps::StagingHeap;
pub use host_block::{HOST_ALIGNMENT, HostBlock};
pub use ledger::Claim;
pub use listing::{CardDescription, describe_cards};
pub use mapping::Window;
pub use remembered::Remembered;
pub use staging::Staging;
#[cfg(test)]
pub use variant::SHADERS;
pub use variant::Variant;
