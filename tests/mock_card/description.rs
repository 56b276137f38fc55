//! What the card says it is, and what it then refuses.

use std::ffi::{CStr, c_char};

use ash::{ext, khr, vk};

use crate::{
    enumerate, find_in_chain,
    lavapipe::function,
    settings::{self, Refusal},
};

fn pose(properties: &mut vk::PhysicalDeviceProperties) {
    // The name stays true, and pairs it with the same driver's OpenGL.
    *properties = properties.device_name(c"llvmpipe (mock card)").unwrap();
    properties.device_type = match settings::get().integrated {
        true => vk::PhysicalDeviceType::INTEGRATED_GPU,
        false => vk::PhysicalDeviceType::DISCRETE_GPU,
    };
}

pub unsafe extern "system" fn properties(card: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceProperties) {
    function::<vk::PFN_vkGetPhysicalDeviceProperties>("vkGetPhysicalDeviceProperties")(card, out);
    pose(&mut *out);
}

pub unsafe extern "system" fn properties2(card: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceProperties2) {
    function::<vk::PFN_vkGetPhysicalDeviceProperties2>("vkGetPhysicalDeviceProperties2")(card, out);
    pose(&mut (*out).properties);
    if let Some(size) = settings::get().least_subgroup_size
        && let Some(subgroups) =
            find_in_chain::<vk::PhysicalDeviceSubgroupSizeControlProperties>((*out).p_next)
    {
        subgroups.min_subgroup_size = size;
    }
}

pub unsafe extern "system" fn extensions(
    card: vk::PhysicalDevice,
    layer: *const c_char,
    count: *mut u32,
    out: *mut vk::ExtensionProperties,
) -> vk::Result {
    let own =
        function::<vk::PFN_vkEnumerateDeviceExtensionProperties>("vkEnumerateDeviceExtensionProperties");
    let mut all = vec![vk::ExtensionProperties::default(); 1024];
    let mut own_count = all.len() as u32;
    own(card, layer, &mut own_count, all.as_mut_ptr()).result().unwrap();
    all.truncate(own_count as usize);
    let habits = settings::get();
    all.retain(|known| known.extension_name_as_c_str() != Ok(ext::memory_budget::NAME));
    let added = [
        (ext::memory_budget::NAME, habits.reports_budget),
        (khr::cooperative_matrix::NAME, habits.lists_matrix_units),
    ];
    for (name, _) in added.into_iter().filter(|&(_, is_listed)| is_listed) {
        all.push(vk::ExtensionProperties::default().extension_name(name).unwrap().spec_version(1));
    }
    enumerate(&all, count, out)
}

pub unsafe extern "system" fn matrix_properties(
    _: vk::PhysicalDevice,
    count: *mut u32,
    out: *mut vk::CooperativeMatrixPropertiesKHR,
) -> vk::Result {
    let unit = vk::CooperativeMatrixPropertiesKHR {
        m_size: 16,
        n_size: 16,
        k_size: 16,
        a_type: vk::ComponentTypeKHR::FLOAT16,
        b_type: vk::ComponentTypeKHR::FLOAT16,
        c_type: vk::ComponentTypeKHR::FLOAT32,
        result_type: vk::ComponentTypeKHR::FLOAT32,
        scope: vk::ScopeKHR::SUBGROUP,
        ..Default::default()
    };
    enumerate(&[unit], count, out)
}

pub unsafe extern "system" fn create_device(
    card: vk::PhysicalDevice,
    info: *const vk::DeviceCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::Device,
) -> vk::Result {
    let info = *info;
    let mut names = Vec::from_iter(
        (0..info.enabled_extension_count as usize).map(|at| *info.pp_enabled_extension_names.add(at)),
    );
    let enables = |wanted: &CStr| names.iter().any(|&name| CStr::from_ptr(name) == wanted);
    let is_refused = match settings::get().refuses {
        Some(Refusal::Half) => find_in_chain::<vk::PhysicalDeviceShaderFloat16Int8Features>(info.p_next)
            .is_some_and(|features| features.shader_float16 == vk::TRUE),
        Some(Refusal::Pinning) => enables(ext::external_memory_host::NAME),
        Some(Refusal::Everything) => true,
        None => settings::get().lists_matrix_units && enables(khr::cooperative_matrix::NAME),
    };
    if is_refused {
        return vk::Result::ERROR_FEATURE_NOT_PRESENT;
    }
    // An older lavapipe does not know it.
    names.retain(|&name| CStr::from_ptr(name) != ext::memory_budget::NAME);
    function::<vk::PFN_vkCreateDevice>("vkCreateDevice")(
        card,
        &info.enabled_extension_names(&names),
        allocator,
        out,
    )
}
