//! Turns a shader variant into a pipeline, once.

use std::sync::{Arc, PoisonError, atomic::Ordering::Relaxed};

use super::{
    buffer::Binding,
    device::Gpu,
    pipeline_cache::{Pipeline, PipelineCache},
    variant::Variant,
};
use crate::{
    backend::info::Api,
    error::{Error, Result},
};

impl Gpu {
    /// Binding 0 is the dispatch's parameters, and `bindings` follow it in order.
    pub(super) fn pipeline(&self, variant: &Variant, bindings: &[Binding]) -> Result<Arc<Pipeline>> {
        let mut known = self.pipelines.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pipeline) = known.get(variant) {
            return Ok(pipeline.clone());
        }
        let id = known.len() as u64;
        let pipeline = self.compile(id, variant, bindings).or_else(|error| {
            let baseline = variant.as_baseline();
            if baseline == *variant {
                return Err(error);
            }
            let pipeline = self.compile(id, &baseline, bindings)?;
            tracing::debug!("{error}, with {:?}", variant.parameters);
            if self.pipelines.fallbacks.fetch_add(1, Relaxed) == 0 && !self.is_spare {
                tracing::warn!(
                    "the driver cannot compile some of the fast kernels, so plainer ones run instead"
                );
            }
            Ok(pipeline)
        });
        let pipeline = Arc::new(pipeline?);
        known.insert(variant.clone(), pipeline.clone());
        Ok(pipeline)
    }

    /// Work during which this grows is slower than it will be again.
    pub fn pipeline_count(&self) -> usize {
        self.pipelines.known.lock().unwrap_or_else(PoisonError::into_inner).len()
    }

    /// How many variants have given way to their baselines.
    pub fn fallback_count(&self) -> usize {
        self.pipelines.fallbacks.load(Relaxed)
    }

    /// Keeps any new pipelines for the next start.
    pub fn save_pipelines(&self) {
        self.pipelines.cache.iter().for_each(PipelineCache::save);
    }

    /// Mesa 22's software Vulkan copies some shaders at every dispatch, to build their uniforms in,
    /// and never frees the copies.
    fn leaks_with_uniforms(&self) -> bool {
        self.info.backend == Api::Vulkan && self.driver().starts_with("llvmpipe Mesa 22.")
    }

    fn compile(&self, id: u64, variant: &Variant, bindings: &[Binding]) -> Result<Pipeline> {
        let wgsl = variant.wgsl()?;
        let filters = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::Internal];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let pipeline = self.create_pipeline(id, variant.shader, wgsl, bindings);
        let mut cause = None;
        for scope in scopes.into_iter().rev() {
            let error = pollster::block_on(scope.pop());
            cause = cause.or(error.map(|error| error.to_string()));
        }
        #[cfg(not(target_vendor = "apple"))]
        let cause = super::vulkan::device::take_compiler_error().or(cause);
        self.check()?;
        match cause {
            Some(cause) => {
                Err(Error::Device(format!("{} does not compile: {}", variant.shader, cause.trim_end())))
            }
            None => Ok(pipeline),
        }
    }

    fn create_pipeline(&self, id: u64, shader: &str, mut wgsl: String, bindings: &[Binding]) -> Pipeline {
        let label = Some(shader);
        let mut parameters = wgpu::BufferBindingType::Uniform;
        if self.leaks_with_uniforms() {
            wgsl = wgsl.replace("var<uniform>", "var<storage, read>");
            parameters = wgpu::BufferBindingType::Storage { read_only: true };
        }
        let source = wgpu::ShaderSource::Wgsl(wgsl.into());
        // Index clamps and loop bounds add a quarter to the hot loops' instructions on a GPU.
        let checks = match cfg!(debug_assertions) {
            true => wgpu::ShaderRuntimeChecks::checked(),
            false => wgpu::ShaderRuntimeChecks::unchecked(),
        };
        // SAFETY: the shaders are this crate's own; their loops end, and their indices follow from
        // shapes that the host checked against the buffers.
        let module = unsafe {
            self.device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
        };

        let storage = bindings.iter().map(|b| wgpu::BufferBindingType::Storage { read_only: !b.writable });
        let entries: Vec<_> = (std::iter::once(parameters).chain(storage).zip(0..))
            .map(|(ty, binding)| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty,
                    has_dynamic_offset: binding == 0,
                    min_binding_size: None,
                },
                count: None,
            })
            .collect();
        let layout = self
            .device
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let pipeline_layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        });
        let raw = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: self.pipelines.cache.as_ref().map(PipelineCache::for_compiling),
        });
        Pipeline { id, raw, layout }
    }
}
