//! Buffers in the host heap, which wgpu does not offer: imported from ordinary memory with
//! VK_EXT_external_memory_host, or allocated there.

use std::{ptr::NonNull, sync::Arc};

use ash::{ext::external_memory_host, vk};
use memmap2::MmapRaw;
use wgpu::hal::{api::Vulkan, vulkan};

use crate::{
    backend::{
        gpu::{buffer::GpuBuffer, device::Gpu},
        ledger::Claim,
        window::Window,
    },
    error::{Error, Result},
    size::Size,
};

const HANDLE: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// A buffer and, once that is bound, its memory.
struct RawBuffer {
    device: ash::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    /// Dropped after the Vulkan objects over it.
    _imported: Option<Arc<MmapRaw>>,
}

impl Drop for RawBuffer {
    fn drop(&mut self) {
        // SAFETY: either wgpu never had the buffer or it has let go of it. Null memory may be freed.
        unsafe {
            self.device.destroy_buffer(self.buffer, None);
            self.device.free_memory(self.memory, None);
        }
    }
}

impl RawBuffer {
    /// # Safety
    /// The device must have been opened for importing if there is `imported` memory.
    unsafe fn new(
        gpu: &Gpu,
        size: u64,
        usage: vk::BufferUsageFlags,
        imported: Option<&Arc<MmapRaw>>,
    ) -> Option<Self> {
        // SAFETY: by this function's contract; alignment and memory type are checked before their use.
        unsafe {
            let hal = gpu.device.as_hal::<Vulkan>()?;
            let device = hal.raw_device();
            let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HANDLE);
            let mut source = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HANDLE);
            let mut buffer_info = vk::BufferCreateInfo::default().size(size).usage(usage);
            let mut memory_info = vk::MemoryAllocateInfo::default();
            let mut allowed_types = u32::MAX;
            if let Some(imported) = imported {
                allowed_types = importable_types(&hal, imported)?;
                source = source.host_pointer(imported.as_mut_ptr().cast());
                buffer_info = buffer_info.push_next(&mut external);
                memory_info = memory_info.push_next(&mut source);
            }
            let mut raw = Self {
                buffer: device.create_buffer(&buffer_info, None).ok()?,
                device: device.clone(),
                memory: vk::DeviceMemory::null(),
                _imported: imported.cloned(),
            };
            let needs = device.get_buffer_memory_requirements(raw.buffer);
            if imported.is_some() && needs.size > size {
                return None;
            }
            let kind = host_type(&hal, allowed_types & needs.memory_type_bits)?;
            let memory_info = memory_info.allocation_size(size.max(needs.size)).memory_type_index(kind);
            raw.memory = device.allocate_memory(&memory_info, None).ok()?;
            device.bind_buffer_memory(raw.buffer, raw.memory, 0).ok()?;
            Some(raw)
        }
    }

    /// # Safety
    /// The size and the usage must be those that it was made with.
    unsafe fn wrap(self, gpu: &Gpu, size: u64, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let descriptor =
            wgpu::BufferDescriptor { label: Some("host memory"), size, usage, mapped_at_creation: false };
        // SAFETY: the callback keeps the buffer and its memory until wgpu is done with them.
        unsafe {
            let buffer = vulkan::Buffer::from_raw_externally_owned(self.buffer, Box::new(move || drop(self)));
            gpu.device.create_buffer_from_hal::<Vulkan>(buffer, &descriptor)
        }
    }
}

/// A coherent type among the allowed ones: outside the card, if there is one.
fn host_type(hal: &vulkan::Device, allowed_types: u32) -> Option<u32> {
    let instance = hal.shared_instance().raw_instance();
    // SAFETY: the card belongs to the instance.
    let memory = unsafe { instance.get_physical_device_memory_properties(hal.raw_physical_device()) };
    let flags = |kind: u32| memory.memory_types[kind as usize].property_flags;
    (0..memory.memory_type_count)
        .filter(|&kind| allowed_types & (1 << kind) != 0)
        .filter(|&kind| flags(kind).contains(vk::MemoryPropertyFlags::HOST_COHERENT))
        .min_by_key(|&kind| flags(kind).contains(vk::MemoryPropertyFlags::DEVICE_LOCAL))
}

/// # Safety
/// The device must have been opened for importing.
unsafe fn importable_types(hal: &vulkan::Device, memory: &MmapRaw) -> Option<u32> {
    let instance = hal.shared_instance().raw_instance();
    let pointer = memory.as_mut_ptr().cast();
    let mut limits = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
    let mut host = vk::MemoryHostPointerPropertiesEXT::default();
    // SAFETY: by this function's contract, and the alignment is checked first.
    unsafe {
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut limits);
        instance.get_physical_device_properties2(hal.raw_physical_device(), &mut properties);
        if !(pointer as u64 | memory.len() as u64).is_multiple_of(limits.min_imported_host_pointer_alignment)
        {
            return None;
        }
        let extension = external_memory_host::Device::new(instance, hal.raw_device());
        let query = extension.fp().get_memory_host_pointer_properties_ext;
        query(hal.raw_device().handle(), HANDLE, pointer, &mut host).result().ok()?;
    }
    Some(host.memory_type_bits)
}

/// Pins memory as a source of copies. Gives nothing if the budget or the driver refuses.
pub fn import(gpu: &Gpu, memory: &Arc<MmapRaw>, claim: Claim) -> Option<GpuBuffer> {
    let size = memory.len() as u64;
    let charge = gpu.ledger.charge_host("pinning", size, claim).ok().filter(|_| gpu.imports_host_memory)?;
    // SAFETY: the device imports, as was just checked, and the mapping is initialized.
    let buffer = unsafe {
        let raw = RawBuffer::new(gpu, size, vk::BufferUsageFlags::TRANSFER_SRC, Some(memory))?;
        raw.wrap(gpu, size, wgpu::BufferUsages::COPY_SRC)
    };
    Some(gpu.adopt(buffer, charge))
}

/// A buffer that stays mapped.
pub fn allocate_on_host(gpu: &Gpu, label: &str, size: u64) -> Result<(GpuBuffer, Window)> {
    let charge = gpu.ledger.charge_host(label, size, Claim::Needed)?;
    let refused = || {
        Error::OutOfMemory(format!(
            "the driver refused {} of host memory for {label}; lower --vram or --ram",
            Size(size)
        ))
    };
    let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::STORAGE_BUFFER;
    // SAFETY: nothing is imported. The memory is mapped until it is freed, and is initialized here.
    unsafe {
        let raw = RawBuffer::new(gpu, size, usage, None).ok_or_else(refused)?;
        let start =
            raw.device.map_memory(raw.memory, 0, size, vk::MemoryMapFlags::empty()).map_err(|_| refused())?;
        let start = NonNull::new(start.cast::<u8>()).ok_or_else(refused)?;
        start.write_bytes(0, size as usize);
        let buffer = raw.wrap(gpu, size, wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::STORAGE);
        let window = Window::over_mapped(gpu.health.clone(), start, size as usize, Arc::new(buffer.clone()));
        Ok((gpu.adopt(buffer, charge), window))
    }
}
