//! What only Vulkan can do, or needs done.

mod device;
mod host_memory;

pub use device::{can_import, has_matrix_units, open_device, take_compiler_error};
pub use host_memory::{allocate_on_host, import};
