//! A card's three heaps, over lavapipe's one.

use std::{collections::BTreeMap, ffi::c_void, sync::Mutex};

use ash::vk::{self, MemoryPropertyFlags as Flags};

use crate::{counts, find_in_chain, lavapipe::function, settings};

const VRAM: usize = 0;
const HOST: usize = 1;
const BAR: usize = 2;
/// The index of the one type that imported memory can have.
const CACHED_HOST_TYPE: u32 = 3;

struct Allocation {
    heap: usize,
    bytes: u64,
    is_pinned: bool,
}

static ALLOCATIONS: Mutex<BTreeMap<vk::DeviceMemory, Allocation>> = Mutex::new(BTreeMap::new());

static BOUND: Mutex<BTreeMap<vk::Buffer, vk::DeviceMemory>> = Mutex::new(BTreeMap::new());

fn heap_sizes() -> Vec<u64> {
    let card = settings::get();
    let sizes = [card.vram_mib - card.bar_mib, card.host_mib, card.bar_mib];
    sizes.into_iter().filter(|&mib| mib > 0).map(|mib| mib << 20).collect()
}

/// In RADV's order.
fn types() -> [(Flags, usize); 4] {
    let mappable = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
    let bar = if settings::get().bar_mib > 0 { BAR } else { VRAM };
    [
        (Flags::DEVICE_LOCAL, VRAM),
        (mappable, HOST),
        (mappable | Flags::DEVICE_LOCAL, bar),
        (mappable | Flags::HOST_CACHED, HOST),
    ]
}

fn sum(counts: impl Fn(&Allocation) -> bool) -> u64 {
    ALLOCATIONS
        .lock()
        .unwrap()
        .values()
        .filter(|allocation| counts(allocation))
        .map(|allocation| allocation.bytes)
        .sum()
}

fn used_bytes(heap: usize) -> u64 {
    sum(|allocation| allocation.heap == heap)
}

pub fn pinned_bytes() -> u64 {
    sum(|allocation| allocation.is_pinned)
}

pub fn is_in_bar(buffer: vk::Buffer) -> bool {
    let memory = BOUND.lock().unwrap()[&buffer];
    ALLOCATIONS.lock().unwrap()[&memory].heap == BAR
}

pub fn is_overcommitted() -> bool {
    heap_sizes().into_iter().enumerate().any(|(heap, size)| used_bytes(heap) > size)
}

pub unsafe extern "system" fn properties(
    _: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties,
) {
    let heaps = heap_sizes().into_iter().enumerate().map(|(heap, size)| {
        let flags =
            if heap == HOST { vk::MemoryHeapFlags::empty() } else { vk::MemoryHeapFlags::DEVICE_LOCAL };
        vk::MemoryHeap { size, flags }
    });
    let types =
        types().map(|(property_flags, heap)| vk::MemoryType { property_flags, heap_index: heap as u32 });
    *out = vk::PhysicalDeviceMemoryProperties::default()
        .memory_heaps(&Vec::from_iter(heaps))
        .memory_types(&types);
}

pub unsafe extern "system" fn properties2(
    card: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties2,
) {
    properties(card, &raw mut (*out).memory_properties);
    let Some(budget) = find_in_chain::<vk::PhysicalDeviceMemoryBudgetPropertiesEXT>((*out).p_next) else {
        return;
    };
    for (heap, size) in heap_sizes().into_iter().enumerate() {
        budget.heap_budget[heap] = size;
        budget.heap_usage[heap] = used_bytes(heap);
    }
    if settings::get().rival_file.as_ref().is_some_and(|file| file.exists()) {
        budget.heap_budget[VRAM] = budget.heap_usage[VRAM];
    }
}

pub unsafe extern "system" fn buffer_requirements(
    device: vk::Device,
    buffer: vk::Buffer,
    out: *mut vk::MemoryRequirements,
) {
    function::<vk::PFN_vkGetBufferMemoryRequirements>("vkGetBufferMemoryRequirements")(device, buffer, out);
    (*out).memory_type_bits = (1 << types().len()) - 1;
}

pub unsafe extern "system" fn host_pointer_properties(
    _: vk::Device,
    _: vk::ExternalMemoryHandleTypeFlags,
    _: *const c_void,
    out: *mut vk::MemoryHostPointerPropertiesEXT,
) -> vk::Result {
    (*out).memory_type_bits = 1 << CACHED_HOST_TYPE;
    vk::Result::SUCCESS
}

pub unsafe extern "system" fn allocate(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    let card = settings::get();
    let heap = types()[(*info).memory_type_index as usize].1;
    let bytes = (*info).allocation_size;
    let is_pinned = find_in_chain::<vk::ImportMemoryHostPointerInfoEXT>((*info).p_next).is_some();
    if !card.overcommits && used_bytes(heap) + bytes > heap_sizes()[heap]
        || is_pinned && (pinned_bytes() + bytes) >> 10 > card.most_pinned_kib
    {
        return vk::Result::ERROR_OUT_OF_DEVICE_MEMORY;
    }
    let result = function::<vk::PFN_vkAllocateMemory>("vkAllocateMemory")(
        device,
        &(*info).memory_type_index(0),
        allocator,
        out,
    );
    if result == vk::Result::SUCCESS {
        ALLOCATIONS.lock().unwrap().insert(*out, Allocation { heap, bytes, is_pinned });
        counts::update(|counts| {
            counts.peak_vram_bytes = counts.peak_vram_bytes.max(used_bytes(VRAM));
            counts.peak_host_bytes = counts.peak_host_bytes.max(used_bytes(HOST));
            counts.peak_bar_bytes = counts.peak_bar_bytes.max(used_bytes(BAR));
            counts.peak_pinned_bytes = counts.peak_pinned_bytes.max(pinned_bytes());
        });
    }
    result
}

pub unsafe extern "system" fn bind(
    device: vk::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    offset: u64,
) -> vk::Result {
    BOUND.lock().unwrap().insert(buffer, memory);
    function::<vk::PFN_vkBindBufferMemory>("vkBindBufferMemory")(device, buffer, memory, offset)
}

pub unsafe extern "system" fn free(
    device: vk::Device,
    memory: vk::DeviceMemory,
    allocator: *const vk::AllocationCallbacks,
) {
    ALLOCATIONS.lock().unwrap().remove(&memory);
    function::<vk::PFN_vkFreeMemory>("vkFreeMemory")(device, memory, allocator);
}
