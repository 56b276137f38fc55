//! Compiles WGSL with RADV's null device, which wgpu cannot open.

use std::{collections::HashMap, error::Error};

use ash::{khr::pipeline_executable_properties as executables, vk};
use naga::back::spv;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub struct Compiled {
    pub statistics: HashMap<String, u64>,
    pub assembly: String,
}

/// Its Vulkan objects live until the process ends.
pub struct Compiler {
    pub name: String,
    device: ash::Device,
    executables: executables::Device,
    _loader: ash::Entry,
}

impl Compiler {
    pub fn open() -> Result<Self> {
        // SAFETY: each call gets handles that the one before it made.
        unsafe {
            let loader = ash::Entry::load()?;
            let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
            let instance = loader
                .create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
            let card = *instance.enumerate_physical_devices()?.first().ok_or("RADV shows no device")?;
            let name = instance
                .get_physical_device_properties(card)
                .device_name_as_c_str()?
                .to_string_lossy()
                .into_owned();
            if !name.to_lowercase().contains("navi24") {
                return Err(
                    format!("the device is {name}; run scripts/rx6400-stats, which selects Navi 24").into()
                );
            }
            let mut statistics = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default()
                .pipeline_executable_info(true);
            let mut half = vk::PhysicalDeviceShaderFloat16Int8Features::default().shader_float16(true);
            let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
            let extensions = [executables::NAME.as_ptr()];
            let info = vk::DeviceCreateInfo::default()
                .queue_create_infos(&queues)
                .enabled_extension_names(&extensions);
            let device =
                instance.create_device(card, &info.push_next(&mut statistics).push_next(&mut half), None)?;
            Ok(Self {
                name,
                executables: executables::Device::new(&instance, &device),
                device,
                _loader: loader,
            })
        }
    }

    pub fn compile(&self, wgsl: &str) -> Result<Compiled> {
        let module = naga::front::wgsl::parse_str(wgsl).map_err(|error| error.emit_to_string(wgsl))?;
        let info = naga::valid::Validator::new(
            naga::valid::ValidationFlags::all(),
            naga::valid::Capabilities::all(),
        )
        .validate(&module)?;
        // As a release build compiles it: with no checks.
        let options = spv::Options {
            lang_version: (1, 3),
            force_loop_bounding: false,
            emit_int_div_checks: false,
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            ..spv::Options::default()
        };
        let code = spv::write_vec(&module, &info, &options, None)?;
        let bindings =
            module.global_variables.iter().filter_map(|(_, variable)| variable.binding).map(|bound| {
                let kind = if bound.binding == 0 {
                    vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC
                } else {
                    vk::DescriptorType::STORAGE_BUFFER
                };
                let binding =
                    vk::DescriptorSetLayoutBinding::default().binding(bound.binding).descriptor_type(kind);
                binding.descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE)
            });
        let bindings: Vec<_> = bindings.collect();
        // SAFETY: naga validated the code, and the layout is the module's own.
        unsafe {
            let sets = [self.device.create_descriptor_set_layout(
                &vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings),
                None,
            )?];
            let layout = self
                .device
                .create_pipeline_layout(&vk::PipelineLayoutCreateInfo::default().set_layouts(&sets), None)?;
            let shader =
                self.device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(shader)
                .name(c"main");
            let capture = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR
                | vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
            let pipeline =
                vk::ComputePipelineCreateInfo::default().flags(capture).stage(stage).layout(layout);
            let pipelines = self
                .device
                .create_compute_pipelines(vk::PipelineCache::null(), &[pipeline], None)
                .map_err(|failure| failure.1)?;
            let executable = vk::PipelineExecutableInfoKHR::default().pipeline(pipelines[0]);
            let mut statistics = HashMap::new();
            for statistic in self.executables.get_pipeline_executable_statistics(&executable)? {
                statistics
                    .insert(statistic.name_as_c_str()?.to_string_lossy().into_owned(), statistic.value.u64);
            }
            Ok(Compiled { statistics, assembly: self.assembly(&executable)? })
        }
    }

    fn assembly(&self, executable: &vk::PipelineExecutableInfoKHR) -> Result<String> {
        // SAFETY: the first call gives each text's size, and the second fills buffers of those sizes.
        unsafe {
            let mut forms = self.executables.get_pipeline_executable_internal_representations(executable)?;
            let mut texts: Vec<Vec<u8>> = forms.iter().map(|form| vec![0; form.data_size]).collect();
            forms.iter_mut().zip(&mut texts).for_each(|(form, text)| form.p_data = text.as_mut_ptr().cast());
            let fill = self.executables.fp().get_pipeline_executable_internal_representations_khr;
            fill(self.device.handle(), executable, &mut (forms.len() as u32), forms.as_mut_ptr()).result()?;
            let assembly = forms
                .iter()
                .position(|form| form.name_as_c_str() == Ok(c"Assembly"))
                .ok_or("the driver gives no assembly")?;
            Ok(String::from_utf8_lossy(&texts[assembly]).trim_end_matches('\0').to_owned())
        }
    }
}
