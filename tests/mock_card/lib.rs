//! A Vulkan driver for tests: lavapipe posing as a card, with real drivers' habits as settings.
//!
//! The loader opens this library, which passes most calls on to lavapipe. `MOCK_CARD` holds the
//! [settings](settings::Settings), and scripts/mock-card runs a command on it. The kernels really run,
//! at a CPU's speed, so it proves answers and counts, and says nothing of a GPU's times.
//!
//! Every function here is called with Vulkan's own arguments, and is sound if those are valid.

#![cfg(target_os = "linux")]
#![allow(unsafe_op_in_unsafe_fn, reason = "each function is a Vulkan entry point from end to end")]

mod counts;
mod description;
mod lavapipe;
mod memory;
mod settings;
mod work;

use std::ffi::{CStr, c_char, c_void};

use ash::vk;

/// The function that takes the place of the driver's, if any does.
fn replacement(name: &str) -> Option<*const c_void> {
    Some(match name {
        "vkGetDeviceProcAddr" => get_device_proc_addr as _,
        "vkGetPhysicalDeviceProperties" => description::properties as _,
        "vkGetPhysicalDeviceProperties2" => description::properties2 as _,
        "vkEnumerateDeviceExtensionProperties" => description::extensions as _,
        "vkCreateDevice" => description::create_device as _,
        "vkGetPhysicalDeviceMemoryProperties" => memory::properties as _,
        "vkGetPhysicalDeviceMemoryProperties2" => memory::properties2 as _,
        "vkGetBufferMemoryRequirements" => memory::buffer_requirements as _,
        "vkGetMemoryHostPointerPropertiesEXT" => memory::host_pointer_properties as _,
        "vkAllocateMemory" => memory::allocate as _,
        "vkBindBufferMemory" => memory::bind as _,
        "vkFreeMemory" => memory::free as _,
        "vkCreateShaderModule" => work::create_shader_module as _,
        "vkCreatePipelineCache" => work::create_pipeline_cache as _,
        "vkCreateComputePipelines" => work::create_compute_pipelines as _,
        "vkBeginCommandBuffer" => work::begin_command_buffer as _,
        "vkCmdDispatch" => work::dispatch as _,
        "vkCmdCopyBuffer" => work::copy_buffer as _,
        "vkQueueSubmit" => work::submit as _,
        _ => return None,
    })
}

/// Gives the caller our function or else the driver's `own`, and keeps that for ours to call.
unsafe fn intercept(name: *const c_char, own: vk::PFN_vkVoidFunction) -> vk::PFN_vkVoidFunction {
    let name = CStr::from_ptr(name).to_str().ok()?;
    let ours = match name {
        "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR" if settings::get().lists_matrix_units => {
            description::matrix_properties as _
        }
        _ => {
            let core_name = name.trim_end_matches("KHR");
            let Some(ours) = replacement(core_name) else { return own };
            lavapipe::keep(core_name, own?);
            ours
        }
    };
    std::mem::transmute::<*const c_void, vk::PFN_vkVoidFunction>(ours)
}

unsafe extern "system" fn get_device_proc_addr(
    device: vk::Device,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    intercept(name, lavapipe::function::<vk::PFN_vkGetDeviceProcAddr>("vkGetDeviceProcAddr")(device, name))
}

#[unsafe(export_name = "vk_icdGetInstanceProcAddr")]
unsafe extern "system" fn get_instance_proc_addr(
    instance: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    let own = lavapipe::symbol::<vk::PFN_vkGetInstanceProcAddr>(c"vk_icdGetInstanceProcAddr");
    intercept(name, own(instance, name))
}

#[unsafe(export_name = "vk_icdGetPhysicalDeviceProcAddr")]
unsafe extern "system" fn get_physical_device_proc_addr(
    instance: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    let own = lavapipe::symbol::<vk::PFN_vkGetInstanceProcAddr>(c"vk_icdGetPhysicalDeviceProcAddr");
    intercept(name, own(instance, name))
}

#[unsafe(export_name = "vk_icdNegotiateLoaderICDInterfaceVersion")]
unsafe extern "system" fn negotiate(version: *mut u32) -> vk::Result {
    // From version 7 on, the loader may ask lavapipe itself for the functions above.
    *version = (*version).min(6);
    lavapipe::symbol::<unsafe extern "system" fn(*mut u32) -> vk::Result>(
        c"vk_icdNegotiateLoaderICDInterfaceVersion",
    )(version)
}

/// The structure of this type in a chain.
unsafe fn find_in_chain<'a, T: vk::TaggedStructure>(chain: *const c_void) -> Option<&'a mut T> {
    let mut link = chain.cast_mut().cast::<vk::BaseOutStructure>();
    while link.as_ref()?.s_type != T::STRUCTURE_TYPE {
        link = (*link).p_next;
    }
    link.cast::<T>().as_mut()
}

/// Answers a query that is made twice: for the count, and for the items.
unsafe fn enumerate<T: Copy>(items: &[T], count: *mut u32, target: *mut T) -> vk::Result {
    let wanted = if target.is_null() { items.len() } else { items.len().min(*count as usize) };
    if !target.is_null() {
        target.copy_from(items.as_ptr(), wanted);
    }
    *count = wanted as u32;
    if wanted < items.len() { vk::Result::INCOMPLETE } else { vk::Result::SUCCESS }
}
