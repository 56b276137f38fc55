//! Keeps compiled pipelines for the run and, since Vulkan gives them out, from one start to the next.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{adapter::remembered, variant::Variant};
use crate::backend::remembered::Remembered;

pub struct PipelineCache {
    raw: wgpu::PipelineCache,
    file: Remembered,
    has_changed: AtomicBool,
}

impl PipelineCache {
    pub fn load(adapter: &wgpu::Adapter, device: &wgpu::Device) -> Option<Self> {
        let is_offered = device.features().contains(wgpu::Features::PIPELINE_CACHE);
        let file = remembered(adapter, "pipelines").filter(|_| is_offered)?;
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

pub struct Pipeline {
    pub id: u64,
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub struct Pipelines {
    pub known: Mutex<HashMap<Variant, Arc<Pipeline>>>,
    pub cache: Option<PipelineCache>,
    pub fallbacks: AtomicUsize,
}

impl Pipelines {
    pub fn new(adapter: &wgpu::Adapter, device: &wgpu::Device) -> Self {
        Self { known: Mutex::default(), cache: PipelineCache::load(adapter, device), fallbacks: 0.into() }
    }
}
