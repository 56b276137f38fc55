//! Buffers, each charged to the heaps that it takes from.

use std::ops::Range;

use wgpu::BufferUsages as Uses;

use super::device::Gpu;
use crate::{
    backend::{
        buffer::Buffer,
        ledger::{Charge, Claim},
        memory::StagingHeap,
    },
    error::{Error, Result},
    size::Size,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// Read and written by kernels and copies.
    Storage,
    /// Written by the host, then copied from.
    Staging,
    /// Written by the host and read by kernels where it lies.
    MappedStorage,
    /// Copied to, then read by the host.
    Readback,
    /// Likewise, but large, and so charged to the host alone.
    Results,
    /// In host memory, and copied to and from.
    Spill,
    Uniform,
    QueryResults,
}

pub struct GpuBuffer {
    pub(super) raw: wgpu::Buffer,
    /// Never reused, so it can key a cache.
    pub(super) id: u64,
    _charges: [Option<Charge>; 2],
}

#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub(super) buffer: &'a GpuBuffer,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    pub(super) writable: bool,
}

impl GpuBuffer {
    pub fn bytes(&self) -> u64 {
        self.raw.size()
    }

    pub fn read_range(&self, range: Range<u64>) -> Binding<'_> {
        Binding { buffer: self, offset: range.start, bytes: range.end - range.start, writable: false }
    }
}

impl From<GpuBuffer> for Buffer {
    fn from(buffer: GpuBuffer) -> Self {
        let bytes = buffer.bytes();
        Self::new(buffer, bytes)
    }
}

/// Gives a whole buffer to a shader.
pub trait Bind {
    fn on_gpu(&self) -> &GpuBuffer;

    fn read(&self) -> Binding<'_> {
        self.on_gpu().read_range(0..self.on_gpu().bytes())
    }

    fn write(&self) -> Binding<'_> {
        Binding { writable: true, ..self.read() }
    }
}

impl Bind for GpuBuffer {
    fn on_gpu(&self) -> &GpuBuffer {
        self
    }
}

impl Bind for Buffer {
    fn on_gpu(&self) -> &GpuBuffer {
        self.memory()
    }
}

impl Gpu {
    pub fn allocate(&self, label: &str, bytes: u64, usage: Usage) -> Result<GpuBuffer> {
        self.allocate_with(label, bytes, usage, Claim::Needed)
    }

    /// `bar_claim` matters to a buffer that the driver would put in a small BAR.
    pub(super) fn allocate_with(
        &self,
        label: &str,
        bytes: u64,
        usage: Usage,
        bar_claim: Claim,
    ) -> Result<GpuBuffer> {
        let size = Buffer::padded(bytes);
        let is_on_host = matches!(usage, Usage::Results | Usage::Spill);
        let charge = (!is_on_host).then(|| self.ledger.charge_device(label, size)).transpose()?;
        let mapped_charge = match (usage, self.ledger.staging) {
            (Usage::Staging | Usage::MappedStorage, StagingHeap::Bar { .. }) => {
                Some(self.ledger.charge_bar(label, size, bar_claim)?)
            }
            (Usage::Staging | Usage::MappedStorage, StagingHeap::Host)
            | (Usage::Readback | Usage::Results | Usage::Spill, _) => {
                Some(self.ledger.charge_host(label, size, Claim::Needed)?)
            }
            _ => None,
        };
        let usage = match usage {
            Usage::Storage => Uses::STORAGE | Uses::COPY_SRC | Uses::COPY_DST,
            Usage::Staging => Uses::MAP_WRITE | Uses::COPY_SRC,
            Usage::MappedStorage => Uses::MAP_WRITE | Uses::COPY_SRC | Uses::STORAGE,
            Usage::Readback | Usage::Results => Uses::MAP_READ | Uses::COPY_DST,
            // It is never mapped, but wgpu puts what could be in the host's heap.
            Usage::Spill if self.capabilities.mappable_storage => {
                Uses::MAP_READ | Uses::COPY_SRC | Uses::COPY_DST
            }
            Usage::Spill => Uses::COPY_SRC | Uses::COPY_DST,
            Usage::Uniform => Uses::UNIFORM | Uses::STORAGE | Uses::COPY_SRC | Uses::COPY_DST,
            Usage::QueryResults => Uses::QUERY_RESOLVE | Uses::COPY_SRC,
        };
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        let raw = self.device.create_buffer(&descriptor);
        if pollster::block_on(scope.pop()).is_some() {
            return Err(Error::OutOfMemory(format!(
                "the driver refused {} for {label}; lower --vram, or close other programs that use the GPU",
                Size(size)
            )));
        }
        self.check()?;
        Ok(GpuBuffer { raw, id: self.ledger.next_buffer_id(), _charges: [charge, mapped_charge] })
    }

    /// Wraps a buffer that lies in host memory, and so costs no device memory.
    #[cfg(not(target_vendor = "apple"))]
    pub(super) fn adopt(&self, raw: wgpu::Buffer, host_charge: Charge) -> GpuBuffer {
        GpuBuffer { raw, id: self.ledger.next_buffer_id(), _charges: [None, Some(host_charge)] }
    }
}
