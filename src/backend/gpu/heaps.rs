//! Asks each backend's driver about its heaps. wgpu has no portable call for it.

use crate::backend::memory::{DeviceMemory, StagingHeap};

pub fn query(adapter: &wgpu::Adapter) -> Option<DeviceMemory> {
    match adapter.get_info().backend {
        #[cfg(not(target_vendor = "apple"))]
        wgpu::Backend::Vulkan => vulkan(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => dx12(adapter),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => metal(adapter),
        _ => None,
    }
}

#[cfg(not(target_vendor = "apple"))]
fn vulkan(adapter: &wgpu::Adapter) -> Option<DeviceMemory> {
    use ash::vk;

    // SAFETY: the handles are only queried, while `adapter` keeps them alive.
    let hal = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = hal.shared_instance().raw_instance();
    let card = hal.raw_physical_device();
    // wgpu hides this extension on RADV, so the driver is asked directly.
    // SAFETY: `card` belongs to `instance`.
    let extensions = unsafe { instance.enumerate_device_extension_properties(card) }.ok()?;
    let has_budget = hal.shared_instance().instance_api_version() >= vk::API_VERSION_1_1
        && extensions.iter().any(|e| e.extension_name_as_c_str() == Ok(ash::ext::memory_budget::NAME));

    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    // SAFETY: as above; the chained structure is used only where the driver has its extension.
    let memory = unsafe {
        if has_budget {
            let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            instance.get_physical_device_memory_properties2(card, &mut properties);
            properties.memory_properties
        } else {
            instance.get_physical_device_memory_properties(card)
        }
    };
    let heaps = memory.memory_heaps_as_slice();
    let size = |heap: usize| heaps[heap].size;
    let free = |heap: usize| match has_budget {
        true => budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]),
        false => size(heap),
    };
    let is_local = |heap: usize| heaps[heap].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
    let largest = |local| (0..heaps.len()).filter(|&heap| is_local(heap) == local).max_by_key(|&h| size(h));
    let device = largest(true)?;
    let host = largest(false);

    // wgpu's allocator takes the first such type.
    let mappable = vk::MemoryPropertyFlags::DEVICE_LOCAL
        | vk::MemoryPropertyFlags::HOST_VISIBLE
        | vk::MemoryPropertyFlags::HOST_COHERENT;
    let mappable = memory.memory_types_as_slice().iter().find(|kind| kind.property_flags.contains(mappable));
    let staging = match mappable.map(|kind| kind.heap_index as usize) {
        Some(heap) if size(heap) >= size(device) / 10 * 9 => StagingHeap::Device,
        Some(heap) => StagingHeap::Bar { free_bytes: free(heap) },
        None => StagingHeap::Host,
    };
    Some(DeviceMemory {
        total_bytes: size(device),
        free_bytes: free(device),
        is_live: has_budget,
        carve_out_bytes: carve_out_bytes(&adapter.get_info(), size(device)),
        staging,
        free_host_bytes: host.map(free),
    })
}

/// Vulkan names no carve-out, but a heap larger than all of the host's RAM proves one. Not so on
/// amdgpu, whose heaps count host memory by a setting that may pass the RAM; it tells the size itself.
#[cfg(not(target_vendor = "apple"))]
fn carve_out_bytes(info: &wgpu::AdapterInfo, heap_bytes: u64) -> u64 {
    const AMD: u32 = 0x1002;
    if cfg!(target_os = "linux") && info.vendor == AMD {
        let file = format!("/sys/bus/pci/devices/{}/mem_info_vram_total", info.device_pci_bus_id);
        return std::fs::read_to_string(file).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
    }
    heap_bytes.saturating_sub(crate::system::total_memory())
}

#[cfg(windows)]
fn dx12(adapter: &wgpu::Adapter) -> Option<DeviceMemory> {
    use windows::Win32::Graphics::Dxgi;

    // SAFETY: the handle is only queried, while `adapter` keeps it alive.
    let hal = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    let local = hal.raw_adapter().query_video_memory_info(Dxgi::DXGI_MEMORY_SEGMENT_GROUP_LOCAL).ok()?;
    let host = hal.raw_adapter().query_video_memory_info(Dxgi::DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL).ok()?;
    // SAFETY: as above.
    let dedicated = unsafe { hal.raw_adapter().GetDesc1() }.ok()?.DedicatedVideoMemory as u64;
    // With unified memory, all of it is local.
    let free_host_bytes = (host.Budget > 0).then(|| host.Budget.saturating_sub(host.CurrentUsage));
    Some(DeviceMemory {
        total_bytes: dedicated.max(local.Budget),
        free_bytes: local.Budget.saturating_sub(local.CurrentUsage),
        is_live: true,
        carve_out_bytes: dedicated,
        staging: if free_host_bytes.is_some() { StagingHeap::Host } else { StagingHeap::Device },
        free_host_bytes,
    })
}

#[cfg(target_vendor = "apple")]
fn metal(adapter: &wgpu::Adapter) -> Option<DeviceMemory> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only queried, while `adapter` keeps it alive.
    let hal = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = hal.raw_device();
    let total_bytes = device.recommendedMaxWorkingSetSize();
    Some(DeviceMemory {
        total_bytes,
        free_bytes: total_bytes.saturating_sub(device.currentAllocatedSize() as u64),
        is_live: true,
        carve_out_bytes: 0,
        staging: if device.hasUnifiedMemory() { StagingHeap::Device } else { StagingHeap::Host },
        free_host_bytes: None,
    })
}
