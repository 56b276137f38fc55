//! Compiling, recording and submitting, and the ways in which they fail.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use ash::vk;

use crate::{counts, lavapipe::function, memory, settings};

static SUBGROUP_SHADERS: Mutex<BTreeSet<vk::ShaderModule>> = Mutex::new(BTreeSet::new());
/// Each command buffer that has work in it, with its place among all that ever had.
static WORKING: Mutex<BTreeMap<vk::CommandBuffer, usize>> = Mutex::new(BTreeMap::new());

pub unsafe extern "system" fn create_shader_module(
    device: vk::Device,
    info: *const vk::ShaderModuleCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::ShaderModule,
) -> vk::Result {
    const HEADER_WORDS: usize = 5;
    const OP_CAPABILITY: u32 = 2 << 16 | 17;
    const GROUP_NON_UNIFORM: u32 = 61;
    const COOPERATIVE_MATRIX: u32 = 6022;

    let result =
        function::<vk::PFN_vkCreateShaderModule>("vkCreateShaderModule")(device, info, allocator, out);
    let spirv = std::slice::from_raw_parts((*info).p_code, (*info).code_size / 4);
    let capabilities = spirv[HEADER_WORDS..].chunks(2).take_while(|words| words[0] == OP_CAPABILITY);
    let needs = |capability| capabilities.clone().any(|words| words[1] == capability);
    counts::update(|counts| counts.matrix_unit_shaders += u64::from(needs(COOPERATIVE_MATRIX)));
    let mut shaders = SUBGROUP_SHADERS.lock().unwrap();
    // Handles are used again.
    shaders.remove(&*out);
    shaders.extend(needs(GROUP_NON_UNIFORM).then_some(*out));
    result
}

pub unsafe extern "system" fn create_pipeline_cache(
    device: vk::Device,
    info: *const vk::PipelineCacheCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::PipelineCache,
) -> vk::Result {
    counts::update(|counts| counts.restored_cache_bytes += (*info).initial_data_size as u64);
    function::<vk::PFN_vkCreatePipelineCache>("vkCreatePipelineCache")(device, info, allocator, out)
}

pub unsafe extern "system" fn create_compute_pipelines(
    device: vk::Device,
    cache: vk::PipelineCache,
    count: u32,
    infos: *const vk::ComputePipelineCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::Pipeline,
) -> vk::Result {
    assert_eq!(count, 1, "wgpu compiles one at a time");
    if settings::get().fails_subgroup_shaders
        && SUBGROUP_SHADERS.lock().unwrap().contains(&(*infos).stage.module)
    {
        counts::update(|counts| counts.failed_pipelines += 1);
        *out = vk::Pipeline::null();
        return vk::Result::ERROR_UNKNOWN;
    }
    counts::update(|counts| counts.pipelines_without_cache += u64::from(cache == vk::PipelineCache::null()));
    function::<vk::PFN_vkCreateComputePipelines>("vkCreateComputePipelines")(
        device, cache, count, infos, allocator, out,
    )
}

pub unsafe extern "system" fn begin_command_buffer(
    buffer: vk::CommandBuffer,
    info: *const vk::CommandBufferBeginInfo,
) -> vk::Result {
    WORKING.lock().unwrap().remove(&buffer);
    function::<vk::PFN_vkBeginCommandBuffer>("vkBeginCommandBuffer")(buffer, info)
}

fn is_dropped(buffer: vk::CommandBuffer) -> bool {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let place =
        *WORKING.lock().unwrap().entry(buffer).or_insert_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    let is_dropped = settings::get().drops_command_buffer == Some(place);
    counts::update(|counts| counts.dropped_commands += u64::from(is_dropped));
    is_dropped
}

pub unsafe extern "system" fn dispatch(buffer: vk::CommandBuffer, x: u32, y: u32, z: u32) {
    if [x, y, z] != [1; 3] {
        let pinned_bytes = memory::pinned_bytes();
        counts::update(|counts| {
            counts.peak_pinned_bytes_at_work = counts.peak_pinned_bytes_at_work.max(pinned_bytes)
        });
    }
    if !is_dropped(buffer) {
        function::<vk::PFN_vkCmdDispatch>("vkCmdDispatch")(buffer, x, y, z);
    }
}

pub unsafe extern "system" fn copy_buffer(
    buffer: vk::CommandBuffer,
    source: vk::Buffer,
    target: vk::Buffer,
    count: u32,
    regions: *const vk::BufferCopy,
) {
    // Smaller copies are parameters.
    if (*regions).size > 16 << 10 && memory::is_in_bar(source) {
        std::thread::sleep(Duration::from_millis(settings::get().staged_copy_milliseconds));
    }
    if !is_dropped(buffer) {
        function::<vk::PFN_vkCmdCopyBuffer>("vkCmdCopyBuffer")(buffer, source, target, count, regions);
    }
}

pub unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    infos: *const vk::SubmitInfo,
    fence: vk::Fence,
) -> vk::Result {
    if memory::is_overcommitted() {
        return vk::Result::ERROR_DEVICE_LOST;
    }
    std::thread::sleep(Duration::from_micros(
        settings::get().walk_microseconds_per_mib * (memory::pinned_bytes() >> 20),
    ));
    function::<vk::PFN_vkQueueSubmit>("vkQueueSubmit")(queue, count, infos, fence)
}
