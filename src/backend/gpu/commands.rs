//! Records dispatches and copies, and submits them in pieces of bounded work.

use std::{
    collections::{HashMap, VecDeque},
    num::NonZeroU64,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use super::{
    buffer::{Bind, Binding, GpuBuffer, Usage},
    device::Gpu,
    pipeline_cache::Pipeline,
    receipts::Receipts,
    timer::Timer,
    variant::Variant,
};
use crate::{
    backend::seam::Submission,
    error::{Error, Result},
    trace::{Activity, Monitor},
};

/// The largest uniform offset alignment of any adapter.
const PARAMETER_BYTES: usize = 256;
/// Few enough that the GPU starts on a pass while the host still records it.
const DISPATCHES_PER_SUBMISSION: usize = 64;
/// Beside a dispatch come the receipts of the copies before it, of its pass and of the copies after it.
const PARAMETER_BLOCKS: usize = DISPATCHES_PER_SUBMISSION + 3;
/// Bind groups are cached up to this number, then made afresh.
const MAX_BIND_GROUPS: usize = 1 << 16;

pub struct Dispatch<'a> {
    pub variant: &'a Variant,
    /// The shader's `Parameters`, field by field.
    pub parameters: &'a [u32],
    pub bindings: &'a [Binding<'a>],
    pub workgroups: [u32; 3],
    /// Roughly, the multiply-adds.
    pub work: u64,
}

pub struct Commands {
    pub gpu: Arc<Gpu>,
    pub monitor: Monitor,
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    /// Copies or writes were recorded since the last receipt.
    copies_lack_receipt: bool,
    receipts: Receipts,
    receipt_kernel: (Arc<Pipeline>, wgpu::BindGroup),
    parameters: Vec<u8>,
    parameter_buffer: GpuBuffer,
    bind_groups: HashMap<Vec<u64>, wgpu::BindGroup>,
    bind_key: Vec<u64>,
    timer: Option<Timer>,
    recorded_work: u64,
    submitted: Submission,
    completed: Arc<AtomicU64>,
    in_flight: VecDeque<(Submission, wgpu::SubmissionIndex, u64)>,
}

impl Commands {
    /// The device memory that a `Commands` takes, at most.
    pub const BYTES: u64 = (PARAMETER_BYTES * PARAMETER_BLOCKS) as u64 + Timer::BYTES + Receipts::BYTES;

    pub fn new(gpu: &Arc<Gpu>, monitor: Monitor) -> Result<Self> {
        let parameter_buffer =
            gpu.allocate("parameters", (PARAMETER_BYTES * PARAMETER_BLOCKS) as u64, Usage::Uniform)?;
        let receipts = Receipts::new(gpu)?;
        let log = [receipts.log.write()];
        let pipeline = gpu.pipeline(&Variant::new("receipt.wgsl", &[]), &log)?;
        let bind_group = create_bind_group(gpu, &pipeline, &parameter_buffer, &log);
        Ok(Self {
            parameter_buffer,
            receipts,
            receipt_kernel: (pipeline, bind_group),
            copies_lack_receipt: false,
            timer: gpu.capabilities.timestamps.then(|| Timer::new(gpu)).transpose()?,
            gpu: gpu.clone(),
            monitor,
            pass: None,
            encoder: None,
            parameters: Vec::new(),
            bind_groups: HashMap::new(),
            bind_key: Vec::new(),
            recorded_work: 0,
            submitted: Submission(0),
            completed: Arc::default(),
            in_flight: VecDeque::new(),
        })
    }

    pub fn dispatch(&mut self, dispatch: Dispatch) -> Result<()> {
        self.monitor.check_interrupt()?;
        if self.parameters.len() >= PARAMETER_BYTES * DISPATCHES_PER_SUBMISSION
            || self.recorded_work + dispatch.work > self.gpu.capabilities.work_limit()
        {
            self.submit()?;
        }
        let pipeline = self.gpu.pipeline(dispatch.variant, dispatch.bindings)?;
        let bind_group = self.bind_group(&pipeline, dispatch.bindings);
        let mut pass = match self.pass.take() {
            Some(pass) => pass,
            None => self.begin_pass()?,
        };
        let offset = self.add_parameters(dispatch.parameters);
        pass.set_pipeline(&pipeline.raw);
        pass.set_bind_group(0, &bind_group, &[offset]);
        let [x, y, z] = dispatch.workgroups;
        pass.dispatch_workgroups(x, y, z);
        self.pass = Some(pass);
        self.recorded_work += dispatch.work;
        self.monitor.trace.count(|counts| counts.dispatches += 1);
        Ok(())
    }

    /// Gives their place in the parameter buffer.
    fn add_parameters(&mut self, words: &[u32]) -> u32 {
        let offset = self.parameters.len();
        self.parameters.extend_from_slice(bytemuck::cast_slice(words));
        self.parameters.resize(offset + PARAMETER_BYTES, 0);
        offset as u32
    }

    fn bind_group(&mut self, pipeline: &Pipeline, bindings: &[Binding]) -> wgpu::BindGroup {
        self.bind_key.clear();
        self.bind_key.push(pipeline.id);
        self.bind_key.extend(bindings.iter().flat_map(|b| [b.buffer.id, b.offset, b.bytes]));
        if let Some(known) = self.bind_groups.get(&self.bind_key) {
            return known.clone();
        }
        if self.bind_groups.len() == MAX_BIND_GROUPS {
            self.bind_groups.clear();
        }
        let group = create_bind_group(&self.gpu, pipeline, &self.parameter_buffer, bindings);
        self.bind_groups.insert(self.bind_key.clone(), group.clone());
        group
    }

    fn begin_span(&mut self, activity: Activity) -> Result<Option<(wgpu::QuerySet, u32)>> {
        if self.timer.as_ref().is_some_and(Timer::is_full) {
            self.finish_verified()?;
        }
        Ok(self.timer.as_mut().map(|timer| (timer.queries.clone(), timer.begin(activity))))
    }

    fn begin_pass(&mut self) -> Result<wgpu::ComputePass<'static>> {
        let span = self.begin_span(Activity::Compute)?;
        self.end_copies();
        let timestamp_writes = span.as_ref().map(|(query_set, start)| wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: Some(*start),
            end_of_pass_write_index: Some(start + 1),
        });
        let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
        Ok(self.encoder().begin_compute_pass(&descriptor).forget_lifetime())
    }

    fn end_pass(&mut self) {
        let Some(mut pass) = self.pass.take() else { return };
        let receipt = self.receipts.issue();
        let offset = self.add_parameters(&[receipt.number, receipt.entry]);
        let (pipeline, bind_group) = &self.receipt_kernel;
        pass.set_pipeline(&pipeline.raw);
        pass.set_bind_group(0, bind_group, &[offset]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// The number travels with the parameters, so its arrival proves the queue's writes too.
    fn end_copies(&mut self) {
        if std::mem::take(&mut self.copies_lack_receipt) {
            let receipt = self.receipts.issue();
            let offset = self.add_parameters(&[receipt.number]);
            let source = self.parameter_buffer.raw.clone();
            let log = self.receipts.log.raw.clone();
            self.encoder().copy_buffer_to_buffer(
                &source,
                offset.into(),
                &log,
                4 * u64::from(receipt.entry),
                4,
            );
        }
    }

    /// Ends any compute pass.
    fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.end_pass();
        self.encoder.get_or_insert_with(|| self.gpu.device.create_command_encoder(&Default::default()))
    }

    pub fn copy(&mut self, source: &GpuBuffer, range: Range<u64>, target: &GpuBuffer, offset: u64) {
        self.copies_lack_receipt = true;
        self.encoder().copy_buffer_to_buffer(
            &source.raw,
            range.start,
            &target.raw,
            offset,
            range.end - range.start,
        );
    }

    /// A copy of weights across the link, timed where the adapter can.
    pub fn upload(
        &mut self,
        source: &GpuBuffer,
        range: Range<u64>,
        target: &GpuBuffer,
        offset: u64,
    ) -> Result<()> {
        let timed = self.gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY_INSIDE_ENCODERS);
        let span = if timed { self.begin_span(Activity::Upload)? } else { None };
        if let Some((queries, start)) = &span {
            self.encoder().write_timestamp(queries, *start);
        }
        self.copy(source, range, target, offset);
        if let Some((queries, start)) = &span {
            self.encoder().write_timestamp(queries, start + 1);
        }
        Ok(())
    }

    /// Writes a few bytes, after everything recorded so far. wgpu stages them outside the ledger.
    pub(super) fn write_small(&mut self, buffer: &GpuBuffer, offset: u64, bytes: &[u8]) -> Result<()> {
        self.submit()?;
        self.gpu.queue.write_buffer(&buffer.raw, offset, bytes);
        // Opens an encoder, so that the next `submit` carries the write.
        self.encoder();
        self.copies_lack_receipt = true;
        Ok(())
    }

    /// Submits what is recorded. Blocks while much work is queued, so that an interrupt is seen soon.
    pub fn submit(&mut self) -> Result<Submission> {
        if self.receipts.is_nearly_full() {
            self.finish_verified()?;
        }
        self.submit_recorded()
    }

    fn submit_recorded(&mut self) -> Result<Submission> {
        self.end_pass();
        self.end_copies();
        let Some(encoder) = self.encoder.take() else { return Ok(self.submitted) };
        let parameters = std::mem::take(&mut self.parameters);
        let work = std::mem::take(&mut self.recorded_work);
        self.gpu.check()?;
        if !parameters.is_empty() {
            self.gpu.queue.write_buffer(&self.parameter_buffer.raw, 0, &parameters);
        }
        self.parameters = parameters;
        self.parameters.clear();
        let index = self.gpu.queue.submit([encoder.finish()]);
        self.gpu.check()?;
        let index = index.ok_or_else(|| Error::Device("it refused a submission".into()))?;
        self.submitted.0 += 1;
        let completed = self.completed.clone();
        let number = self.submitted.0;
        self.gpu.queue.on_submitted_work_done(move || _ = completed.fetch_max(number, Ordering::Relaxed));
        self.in_flight.push_back((self.submitted, index, work));
        self.monitor.trace.count(|counts| counts.submissions += 1);

        let limit = 2 * self.gpu.capabilities.work_limit();
        while self.in_flight.len() > 32
            || self.in_flight.len() > 1 && self.in_flight.iter().map(|flight| flight.2).sum::<u64>() > limit
        {
            self.wait(self.in_flight[0].0)?;
        }
        Ok(self.submitted)
    }

    pub fn is_done(&self, submission: Submission) -> Result<bool> {
        let done = || self.completed.load(Ordering::Relaxed) >= submission.0;
        Ok(done() || self.gpu.poll(wgpu::PollType::Poll).map(|()| done())?)
    }

    /// The profile counts the wait unless the work was done already.
    pub fn wait(&mut self, submission: Submission) -> Result<()> {
        if !self.is_done(submission)? {
            self.monitor.trace.count(|counts| counts.gpu_waits += 1);
        }
        self.block_until(submission)
    }

    fn block_until(&mut self, submission: Submission) -> Result<()> {
        let finished = self.in_flight.iter().take_while(|flight| flight.0 <= submission).count();
        let Some((_, index, _)) = self.in_flight.drain(..finished).next_back() else { return Ok(()) };
        let start = Instant::now();
        self.gpu.poll(wgpu::PollType::Wait { submission_index: Some(index), timeout: None })?;
        self.completed.fetch_max(submission.0, Ordering::Relaxed);
        self.monitor.trace.record(Activity::WaitForGpu, start, start.elapsed());
        if self.timer.is_none() {
            self.monitor.trace.record(Activity::Compute, start, start.elapsed());
        }
        Ok(())
    }

    /// Submits what is recorded, waits for all of it, and brings the trace's GPU times up to date.
    pub fn finish(&mut self) -> Result<()> {
        if self.timer.as_ref().is_some_and(|timer| !timer.is_empty()) {
            return self.finish_verified();
        }
        let last = self.submit()?;
        self.wait(last)
    }

    /// Finishes, and fails unless all the work so far really ran.
    pub fn finish_verified(&mut self) -> Result<()> {
        self.end_pass();
        self.end_copies();
        // wgpu may begin a command buffer here. The log's copy comes last, so that it shows that one's loss.
        self.encoder();
        if let (Some(timer), Some(encoder)) = (&self.timer, &mut self.encoder) {
            timer.resolve(encoder);
        }
        let log = self.receipts.log.raw.clone();
        let readback = self.receipts.readback.raw.clone();
        self.encoder().copy_buffer_to_buffer(&log, 0, &readback, 0, None);
        let last = self.submit_recorded()?;
        self.monitor.trace.count(|counts| counts.gpu_waits += 1);
        self.block_until(last)?;
        self.receipts.verify(&self.gpu)?;
        self.timer.as_mut().map_or(Ok(()), |timer| timer.collect(&self.gpu, &self.monitor.trace))
    }

    /// Finishes, and lets go of every buffer that was bound, so that dropping one frees it.
    pub fn release_buffers(&mut self) -> Result<()> {
        self.finish()?;
        self.bind_groups.clear();
        Ok(())
    }
}

fn create_bind_group(
    gpu: &Gpu,
    pipeline: &Pipeline,
    parameters: &GpuBuffer,
    bindings: &[Binding],
) -> wgpu::BindGroup {
    let parameters = parameters.read_range(0..PARAMETER_BYTES as u64);
    let entries: Vec<_> = (std::iter::once(&parameters).chain(bindings).zip(0..))
        .map(|(b, binding)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer: &b.buffer.raw,
                offset: b.offset,
                size: NonZeroU64::new(b.bytes),
            }),
        })
        .collect();
    let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
    gpu.device.create_bind_group(&descriptor)
}
