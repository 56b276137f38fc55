//! Opens an adapter with as many optional features as its driver will really give.

use wgpu::Features;

use crate::size::MIB;

/// What is tried without, in this order, if the driver refuses the whole.
const OPTIONAL: [(&str, Features); 7] = [
    ("matrix units", Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
    ("half precision", Features::SHADER_F16),
    ("64-bit integers", Features::SHADER_INT64),
    ("subgroups", Features::SUBGROUP),
    ("timestamps", Features::TIMESTAMP_QUERY.union(Features::TIMESTAMP_QUERY_INSIDE_ENCODERS)),
    ("mapped weights", Features::MAPPABLE_PRIMARY_BUFFERS),
    ("a pipeline cache", Features::PIPELINE_CACHE),
];

pub struct Opened {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub imports_host_memory: bool,
    /// What it had to do without, and why.
    pub shortfall: Option<String>,
}

/// The optional features that the adapter offers and Sluice has a use for.
pub fn offered_features(adapter: &wgpu::Adapter) -> Features {
    let offered =
        adapter.features() & OPTIONAL.iter().fold(Features::empty(), |all, feature| all | feature.1);
    #[cfg(not(target_vendor = "apple"))]
    if offered.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
        && super::vulkan::device::has_matrix_units(adapter) == Some(false)
    {
        return offered - Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
    }
    offered
}

/// The error is the driver's reason.
pub fn open(adapter: &wgpu::Adapter) -> Result<Opened, String> {
    let offered = offered_features(adapter);
    #[cfg(not(target_vendor = "apple"))]
    let imports = super::vulkan::device::can_import(adapter);
    #[cfg(target_vendor = "apple")]
    let imports = false;
    let cause = match open_with(adapter, offered, imports) {
        Ok(opened) => return Ok(opened),
        Err(cause) => cause,
    };
    let without_one = OPTIONAL.into_iter().filter(|(_, feature)| offered.intersects(*feature));
    let attempts = (without_one.map(|(name, feature)| (name, offered - feature, imports)))
        .chain(imports.then_some(("pinned memory", offered, false)))
        .chain([("its optional features", Features::empty(), false)]);
    for (missing, features, imports) in attempts {
        if let Ok(opened) = open_with(adapter, features, imports) {
            return Ok(Opened {
                shortfall: Some(format!("opens only without {missing} ({cause})")),
                ..opened
            });
        }
    }
    Err(cause)
}

fn open_with(adapter: &wgpu::Adapter, features: Features, imports: bool) -> Result<Opened, String> {
    let descriptor = wgpu::DeviceDescriptor {
        required_features: features,
        required_limits: adapter.limits(),
        // SAFETY: cooperative matrices run only after a tuning run has checked their results.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        // With the smallest blocks a large buffer is an allocation of its own, so the driver
        // reserves what the ledger counts and frees it when the ledger does.
        memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: 4 * MIB..4 * MIB },
        ..Default::default()
    };
    let (device, queue) = match adapter.get_info().backend {
        #[cfg(not(target_vendor = "apple"))]
        wgpu::Backend::Vulkan => super::vulkan::device::open_device(adapter, &descriptor, imports)?,
        _ => pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| error.to_string())?,
    };
    Ok(Opened { device, queue, imports_host_memory: imports, shortfall: None })
}
