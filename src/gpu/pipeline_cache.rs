//! Keeps the driver's compiled pipelines from one start to the next. Only Vulkan gives them out.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::remembered::Remembered;

pub struct PipelineCache {
    raw: wgpu::PipelineCache,
    file: Remembered,
    has_changed: AtomicBool,
}

impl PipelineCache {
    pub fn load(adapter: &wgpu::Adapter, device: &wgpu::Device) -> Option<Self> {
        let is_offered = device.features().contains(wgpu::Features::PIPELINE_CACHE);
        let file = Remembered::of(adapter, "pipelines").filter(|_| is_offered)?;
        let data = file.read_bytes();
        let descriptor = wgpu::PipelineCacheDescriptor { label: None, data: data.as_deref(), fallback: true };
        // SAFETY: by the file's checksum, the data is what `save` got from this driver.
        let raw = unsafe { device.create_pipeline_cache(&descriptor) };
        Some(Self { raw, file, has_changed: false.into() })
    }

    /// For a pipeline that is about to be compiled.
    pub fn for_compiling(&self) -> &wgpu::PipelineCache {
        self.has_changed.store(true, Relaxed);
        &self.raw
    }

    pub fn save(&self) {
        if self.has_changed.swap(false, Relaxed)
            && let Some(data) = self.raw.get_data()
            && self.file.read_bytes().is_none_or(|saved| saved != data)
            && let Err(error) = self.file.write_bytes(&data)
        {
            tracing::debug!("the pipelines will be compiled again: {error}");
        }
    }
}
