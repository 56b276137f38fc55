//! Creates the Vulkan device in wgpu's place.
//!
//! wgpu panics if the driver refuses a feature, and gives the device up if the driver cannot compile
//! a shader. Here both are errors that a caller can go on from.

use std::{
    cell::Cell,
    collections::BTreeMap,
    ffi::{CStr, c_void},
    sync::{Mutex, PoisonError},
};

use ash::{ext::external_memory_host, vk};
use wgpu::hal::api::Vulkan;

/// The driver's own function, for each device.
static COMPILERS: Mutex<BTreeMap<vk::Device, vk::PFN_vkCreateComputePipelines>> = Mutex::new(BTreeMap::new());

thread_local! {
    static COMPILER_ERROR: Cell<Option<vk::Result>> = const { Cell::new(None) };
}

/// Why the pipeline that this thread made last is void, and must not be used.
pub fn take_compiler_error() -> Option<String> {
    COMPILER_ERROR.take().map(|error| format!("the driver said {error:?}"))
}

/// Stands in for `vkCreateComputePipelines`. A failed call leaves null handles, which may be destroyed.
unsafe extern "system" fn compile_without_loss(
    device: vk::Device,
    cache: vk::PipelineCache,
    count: u32,
    infos: *const vk::ComputePipelineCreateInfo<'_>,
    allocator: *const vk::AllocationCallbacks<'_>,
    pipelines: *mut vk::Pipeline,
) -> vk::Result {
    let compile = COMPILERS.lock().unwrap_or_else(PoisonError::into_inner).get(&device).copied();
    let Some(compile) = compile else { return vk::Result::ERROR_UNKNOWN };
    // SAFETY: the arguments are wgpu's, for this very function, and `pipelines` has room for `count`.
    unsafe {
        if let Err(error) = compile(device, cache, count, infos, allocator, pipelines).result() {
            std::slice::from_raw_parts_mut(pipelines, count as usize).fill(vk::Pipeline::null());
            COMPILER_ERROR.set(Some(error));
        }
    }
    vk::Result::SUCCESS
}

pub fn can_import(adapter: &wgpu::Adapter) -> bool {
    // SAFETY: the handle is only queried, while `adapter` keeps it alive.
    unsafe { adapter.as_hal::<Vulkan>() }.is_some_and(|hal| {
        let card = hal.physical_device_capabilities();
        card.supports_extension(external_memory_host::NAME)
            && card.properties().api_version >= vk::API_VERSION_1_1
    })
}

/// wgpu lists cooperative matrices without reading this feature bit. Ask only where it lists them.
pub fn has_matrix_units(adapter: &wgpu::Adapter) -> Option<bool> {
    let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
    // SAFETY: the handles are only queried, and the card has the chained structure's extension.
    unsafe {
        let hal = adapter.as_hal::<Vulkan>()?;
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut matrices);
        let instance = hal.shared_instance().raw_instance();
        instance.get_physical_device_features2(hal.raw_physical_device(), &mut features);
    }
    Some(matrices.cooperative_matrix == vk::TRUE)
}

/// `imports` adds VK_EXT_external_memory_host.
pub fn open_device(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor,
    imports: bool,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    const FAMILY: u32 = 0;
    let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = descriptor;
    // SAFETY: the device is made with the extensions and features that wgpu asks for, and one more
    // extension that the card has. wgpu then owns it, through the adapter that it was made on.
    unsafe {
        let hal = adapter.as_hal::<Vulkan>().ok_or("it is no Vulkan adapter")?;
        let mut extensions = hal.required_device_extensions(*required_features);
        let mut features = hal.physical_device_features(&extensions, *required_features);
        extensions.extend(imports.then_some(external_memory_host::NAME));
        let names = Vec::from_iter(extensions.iter().map(|name| name.as_ptr()));
        let queues =
            [vk::DeviceQueueCreateInfo::default().queue_family_index(FAMILY).queue_priorities(&[1.0])];
        let info =
            vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&names);

        let instance = hal.shared_instance().raw_instance();
        let plain = instance
            .create_device(hal.raw_physical_device(), &features.add_to_device_create(info), None)
            .map_err(|error| error.to_string())?;
        let handle = plain.handle();
        let compile = plain.fp_v1_0().create_compute_pipelines;
        COMPILERS.lock().unwrap_or_else(PoisonError::into_inner).insert(handle, compile);
        let function = |name: &CStr| match name == c"vkCreateComputePipelines" {
            true => compile_without_loss as *const c_void,
            false => (instance.get_device_proc_addr(handle, name.as_ptr()))
                .map_or(std::ptr::null(), |function| function as *const c_void),
        };
        let device = ash::Device::load_with(function, handle);
        let opened = hal
            .device_from_raw(
                device,
                None,
                &extensions,
                *required_features,
                required_limits,
                memory_hints,
                FAMILY,
                0,
            )
            .map_err(|error| error.to_string())?;
        adapter.create_device_from_hal(opened, descriptor).map_err(|error| error.to_string())
    }
}
