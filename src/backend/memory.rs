//! What a driver says about its heaps.

/// Where the driver puts a buffer that the host maps for writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StagingHeap {
    /// Anywhere in device memory: resizable BAR, or unified memory.
    Device,
    /// In the small part of the card's memory that the host can reach, usually 256 MiB.
    #[cfg_attr(target_vendor = "apple", allow(dead_code, reason = "only Vulkan's heaps are known"))]
    Bar {
        free_bytes: u64,
    },
    Host,
}

#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    pub total_bytes: u64,
    /// What this process may still allocate before the driver starts paging.
    pub free_bytes: u64,
    /// `free_bytes` follows what is allocated. Otherwise it is just the total.
    pub is_live: bool,
    /// Of an integrated GPU: what is sure to be set aside for it, and so no part of the host's RAM.
    pub carve_out_bytes: u64,
    pub staging: StagingHeap,
    /// The host memory that the GPU may still be given, where that is a heap of its own.
    pub free_host_bytes: Option<u64>,
}
