//! What only Vulkan can do, or needs done.

pub mod device;
pub mod host_memory;
