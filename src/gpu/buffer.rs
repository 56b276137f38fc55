//! Buffers, each charged to the heaps that it takes from.

use std::ops::Range;

use wgpu::BufferUsages as Uses;

use super::{
    device::Gpu,
    heaps::StagingHeap,
    ledger::{Charge, Claim},
};
use crate::{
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
    Uniform,
    QueryResults,
}

pub struct Buffer {
    pub(super) raw: wgpu::Buffer,
    /// Never reused, so it can key a cache.
    pub(super) id: u64,
    _charges: [Option<Charge>; 2],
}

#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub(super) buffer: &'a Buffer,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    pub(super) writable: bool,
}

impl Buffer {
    /// What the ledger charges for a buffer of this size. Every binding offset is aligned likewise.
    pub const fn padded(bytes: u64) -> u64 {
        if bytes == 0 { 256 } else { bytes.next_multiple_of(256) }
    }

    pub fn bytes(&self) -> u64 {
        self.raw.size()
    }

    pub fn read(&self) -> Binding<'_> {
        self.read_range(0..self.bytes())
    }

    pub fn read_range(&self, range: Range<u64>) -> Binding<'_> {
        Binding { buffer: self, offset: range.start, bytes: range.end - range.start, writable: false }
    }

    pub fn write(&self) -> Binding<'_> {
        Binding { writable: true, ..self.read() }
    }
}

impl Gpu {
    pub fn allocate(&self, label: &str, bytes: u64, usage: Usage) -> Result<Buffer> {
        self.allocate_with(label, bytes, usage, Claim::Needed)
    }

    /// `bar_claim` matters to a buffer that the driver would put in a small BAR.
    pub(super) fn allocate_with(
        &self,
        label: &str,
        bytes: u64,
        usage: Usage,
        bar_claim: Claim,
    ) -> Result<Buffer> {
        let size = Buffer::padded(bytes);
        let charge = self.ledger.charge_device(label, size)?;
        let mapped_charge = match (usage, self.ledger.staging) {
            (Usage::Staging | Usage::MappedStorage, StagingHeap::Bar { .. }) => {
                Some(self.ledger.charge_bar(label, size, bar_claim)?)
            }
            (Usage::Staging | Usage::MappedStorage, StagingHeap::Host) | (Usage::Readback, _) => {
                Some(self.ledger.charge_host(label, size, Claim::Needed)?)
            }
            _ => None,
        };
        let usage = match usage {
            Usage::Storage => Uses::STORAGE | Uses::COPY_SRC | Uses::COPY_DST,
            Usage::Staging => Uses::MAP_WRITE | Uses::COPY_SRC,
            Usage::MappedStorage => Uses::MAP_WRITE | Uses::COPY_SRC | Uses::STORAGE,
            Usage::Readback => Uses::MAP_READ | Uses::COPY_DST,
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
        Ok(Buffer { raw, id: self.ledger.next_buffer_id(), _charges: [Some(charge), mapped_charge] })
    }

    /// Wraps a buffer that lies in host memory, and so costs no device memory.
    #[cfg(not(target_vendor = "apple"))]
    pub(super) fn adopt(&self, raw: wgpu::Buffer, host_charge: Charge) -> Buffer {
        Buffer { raw, id: self.ledger.next_buffer_id(), _charges: [None, Some(host_charge)] }
    }
}
