//! Times kernels and copies with the GPU's own clock.

use std::time::{Duration, Instant};

use super::{
    buffer::{GpuBuffer, Usage},
    device::Gpu,
};
use crate::{
    error::Result,
    trace::{Activity, Trace},
};

const SPANS: usize = 1024;
const RESULT_BYTES: u64 = SPANS as u64 * 16;

pub struct Timer {
    pub queries: wgpu::QuerySet,
    results: GpuBuffer,
    readback: GpuBuffer,
    /// What each pair of queries measures, and when the host recorded it.
    spans: Vec<(Activity, Instant)>,
}

impl Timer {
    pub const BYTES: u64 = 2 * RESULT_BYTES;

    pub fn new(gpu: &Gpu) -> Result<Self> {
        let descriptor =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 * SPANS as u32 };
        Ok(Self {
            queries: gpu.device.create_query_set(&descriptor),
            results: gpu.allocate("timestamps", RESULT_BYTES, Usage::QueryResults)?,
            readback: gpu.allocate("timestamps", RESULT_BYTES, Usage::Readback)?,
            spans: Vec::new(),
        })
    }

    pub fn is_full(&self) -> bool {
        self.spans.len() == SPANS
    }

    /// The query for a new span's start; the next one is for its end.
    pub fn begin(&mut self, activity: Activity) -> u32 {
        self.spans.push((activity, Instant::now()));
        2 * (self.spans.len() as u32 - 1)
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Records the copies that [`Self::collect`] needs, after every span.
    pub fn resolve(&self, encoder: &mut wgpu::CommandEncoder) {
        if !self.is_empty() {
            encoder.resolve_query_set(&self.queries, 0..2 * self.spans.len() as u32, &self.results.raw, 0);
            encoder.copy_buffer_to_buffer(
                &self.results.raw,
                0,
                &self.readback.raw,
                0,
                16 * self.spans.len() as u64,
            );
        }
    }

    /// Moves the spans into the trace, once they are resolved and the GPU is idle.
    pub fn collect(&mut self, gpu: &Gpu, trace: &Trace) -> Result<()> {
        let Some(&(_, origin)) = self.spans.first() else { return Ok(()) };
        let mut ticks = vec![[0u64; 2]; self.spans.len()];
        gpu.read_mapped(&self.readback, &mut [bytemuck::cast_slice_mut(&mut ticks)])?;

        let period = f64::from(gpu.queue.get_timestamp_period());
        let between =
            |from: u64, to: u64| Duration::from_nanos((to.saturating_sub(from) as f64 * period) as u64);
        // The clocks have no common origin, but no span began before the host recorded it.
        let lag = (self.spans.iter().zip(&ticks))
            .map(|((_, recorded), [start, _])| {
                (*recorded - origin).saturating_sub(between(ticks[0][0], *start))
            })
            .max()
            .unwrap_or_default();
        for ((activity, _), &[start, end]) in self.spans.drain(..).zip(&ticks) {
            trace.record(activity, origin + lag + between(ticks[0][0], start), between(start, end));
        }
        Ok(())
    }
}
