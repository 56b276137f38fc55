//! Decides who runs each of a stage's chosen experts, and keeps the GPU and the CPU at work together.

use std::cmp::Reverse;

use super::{
    batch::Chunk,
    directory::Directory,
    executor::Executor,
    executors::Executors,
    routing::{Visit, Visits},
};
use crate::{
    backend::{Backends, Processor, Read, kernel::Mix},
    error::Result,
    plan::Division,
    program::Routed,
    weights::{ExpertCache, Order, divide},
};

/// What routing needs beside the executors.
pub struct Mixture<'a> {
    pub cache: &'a mut ExpertCache,
    pub directory: Option<&'a mut Directory>,
    pub division: &'a Division,
}

impl Mixture<'_> {
    /// Ends a stage that `owner` has run so far.
    pub fn route(
        &mut self,
        executors: &mut Executors,
        owner: Processor,
        stage: usize,
        chunks: &[Chunk],
    ) -> Result<()> {
        let Some(routed) = &executors.main.planner.program.stages[stage].routed else { return Ok(()) };
        let rows = executors.of(owner).choose_experts(routed, chunks)?;
        if let Some(directory) = &mut self.directory
            && routed.router.is_sparse(rows)
            && chunks.len() == 1
            && executors.main.run_on_device(directory, self.cache, routed, rows)?
        {
            return Ok(());
        }
        // The inputs come with the choices, so that the CPU's part costs no second wait.
        let may_share = owner == Processor::Main && executors.helper.is_some();
        let width = executors.main.planner.program.width(routed.input) as usize;
        let mut inputs = vec![0.0; if may_share { rows as usize * width } else { 0 }];
        let visits = executors.of(owner).read_visits(routed, rows, &mut inputs)?;

        let Executors { main, helper } = executors;
        let wanted = main.expert_buckets(routed, &visits);
        self.cache.note_use(&mut main.streamers.experts, main.backend, &wanted)?;
        let is_sparse = routed.router.is_sparse(rows);
        let Some(helper) = helper else {
            main.streamers.experts.expect(main.backend, Order::once(wanted))?;
            return Visits::begin(main, routed, chunks, &visits, &[], is_sparse)?.finish(main);
        };
        let [on_gpu, on_cpu] = match owner {
            Processor::Main => self.share_out(main, routed, stage, &visits),
            Processor::Helper => [Vec::new(), visits],
        };
        let orders = [&on_gpu, &on_cpu].map(|visits| Order::once(main.expert_buckets(routed, visits)));
        let mut backends = Backends { main: main.backend, helper: Some(helper.backend) };
        divide(&mut backends, [&mut main.streamers.experts, &mut helper.streamers.experts], orders)?;
        match owner {
            Processor::Helper => {
                Visits::begin(helper, routed, chunks, &on_cpu, &[], is_sparse)?.finish(helper)
            }
            Processor::Main => run_together([main, helper], routed, chunks, [&on_gpu, &on_cpu], &inputs),
        }
    }

    /// The GPU has the hits and, of the misses, those with the most rows.
    fn share_out(&self, main: &Executor, routed: &Routed, stage: usize, visits: &[Visit]) -> [Vec<Visit>; 2] {
        let is_hit = |visits: &&[Visit]| {
            main.expert_buckets(routed, visits)
                .into_iter()
                .any(|bucket| main.streamers.experts.is_in_vram(bucket))
        };
        let (hits, mut misses): (Vec<_>, Vec<_>) =
            visits.chunk_by(|a, b| a.expert == b.expert).partition(is_hit);
        misses.sort_by_key(|visits| Reverse(visits.len()));
        let rows = |experts: &[&[Visit]]| Vec::from_iter(experts.iter().map(|visits| visits.len() as f64));
        let (sent, kept) =
            misses.split_at(self.division.experts_to_upload(stage, &rows(&hits), &rows(&misses)));
        [[&hits, sent].concat(), kept.to_vec()].map(|mut experts| {
            experts.sort_by_key(|visits| visits[0].expert);
            experts.concat()
        })
    }
}

/// The CPU adds its experts up from zero, and the GPU takes those sums as one more expert's.
fn run_together(
    [gpu, cpu]: [&mut Executor; 2],
    routed: &Routed,
    chunks: &[Chunk],
    [on_gpu, on_cpu]: [&[Visit]; 2],
    inputs: &[f32],
) -> Result<()> {
    let is_sparse = routed.router.is_sparse(chunks.iter().map(|chunk| chunk.rows).sum());
    let mut sums = Vec::from_iter(on_cpu.iter().map(|visit| Visit { weight: 1.0, ..*visit }));
    sums.sort_by_key(|visit| (visit.chunk, visit.row));
    sums.dedup_by_key(|visit| (visit.chunk, visit.row));
    let mut gpu_visits = Visits::begin(gpu, routed, chunks, on_gpu, &sums, is_sparse)?;
    if on_cpu.is_empty() {
        return gpu_visits.finish(gpu);
    }
    gpu_visits.run_ready(gpu)?;

    let chunk_rows = gpu.plan.capacity.chunk_rows as usize;
    let width = gpu.planner.program.width(routed.sum) as usize;
    for (chunk, inputs) in chunks.iter().zip(inputs.chunks(chunk_rows * width)) {
        cpu.backend.write(
            cpu.scratch.activation(routed.input, chunk.index),
            0,
            bytemuck::cast_slice(inputs),
        )?;
        cpu.backend.write(
            cpu.scratch.activation(routed.sum, chunk.index),
            0,
            &vec![0; size_of_val(inputs)],
        )?;
    }
    let mut cpu_visits = Visits::begin(cpu, routed, chunks, on_cpu, &[], is_sparse)?;
    while cpu_visits.run_next(cpu)? {
        gpu_visits.run_ready(gpu)?;
    }
    gpu_visits.finish(gpu)?;

    for (batch, first) in sums.chunks(chunk_rows).zip((on_gpu.len()..).step_by(chunk_rows)) {
        let mut values = vec![0.0f32; batch.len() * width];
        let reads = batch.iter().zip(values.chunks_mut(width)).map(|(visit, row)| {
            Read::items(
                cpu.scratch.activation(routed.sum, Some(visit.chunk)),
                visit.row as usize * width,
                row,
            )
        });
        cpu.backend.read(&mut Vec::from_iter(reads))?;
        gpu.backend.write(gpu.scratch.activation(routed.output, None), 0, bytemuck::cast_slice(&values))?;
        gpu.mix(Mix::Scatter, [routed.output, routed.sum], batch, first as u32)?;
    }
    gpu.backend.monitor().trace.count(|counts| counts.hand_overs += 2);
    Ok(())
}
