//! One sweep of the weights over a ragged batch of rows, and what can be read after it.

use std::{ops::Range, time::Instant};

use super::{
    ops::Recorder,
    resources::Executor,
    rows::{Rows, Run},
    sequences::{Move, SequenceId},
    store::Memories,
    weights::unknown_token,
};
use crate::{
    error::{Error, Result},
    gpu::{Buffer, Courier},
    kernels::{
        logits::{CANDIDATES, Candidate, Summary},
        recurrent::{Chain, ChainTable},
    },
    program::{ActivationId, Memory, Op, RESIDUAL},
    trace::Activity,
};

impl Executor {
    /// The parts that recording needs, once [`Self::reserve`] has made them.
    fn parts(&mut self) -> (Recorder<'_>, Memories<'_>, &Courier) {
        let (Some(plan), Some(streamer), Some(courier), Some(vectors), Some((_, workspace))) =
            (&self.plan, &mut self.streamer, &self.courier, &self.vectors, &self.workspace)
        else {
            unreachable!("work follows a reservation")
        };
        let program = &*self.planner.program;
        let weights = &*self.planner.weights;
        let recorder = Recorder {
            commands: &mut self.commands,
            streamer,
            experts: self.experts.as_mut(),
            plan,
            program,
            weights,
            workspace,
            vectors,
            tuning: &self.tuning,
        };
        let memories = Memories {
            stores: &mut self.stores,
            plan,
            travelling: &self.travelling,
            sequences: &self.sequences,
            courier,
        };
        (recorder, memories, courier)
    }

    /// Runs rows for which [`Self::reserve`] made room, and summarizes the logits that they asked
    /// for. `progress` hears what share is done. After an error their recurrent state is unusable.
    pub fn pass(&mut self, runs: &[Run], progress: &mut dyn FnMut(f32)) -> Result<Vec<Summary>> {
        let start = Instant::now();
        let program = self.planner.program.clone();
        let moves = self.sequences.take_moves();
        self.carry_out(&moves);
        let chunk_rows = self.parts().0.plan.capacity.chunk_rows;
        self.load_inputs(runs, chunk_rows)?;
        let rows = Rows::describe(&program, &mut self.sequences, runs, chunk_rows);

        let (mut recorder, mut memories, courier) = self.parts();
        recorder.streamer.begin_pass(recorder.commands)?;
        recorder.experts.iter_mut().try_for_each(|experts| experts.begin_pass(recorder.commands))?;
        courier.write(
            recorder.commands,
            &recorder.workspace.tables,
            0,
            bytemuck::cast_slice(&rows.tables),
        )?;
        let steps = (program.stages.len() * rows.chunks.len() + 1) as f32;
        for (index, stage) in program.stages.iter().enumerate() {
            if let Some(holds) = &recorder.plan.holds {
                recorder.streamer.hold(recorder.commands, holds[index].clone())?;
            }
            let segments = memories.arrive(recorder.commands, program.memory_owner(index))?;
            for (done, chunk) in rows.chunks.iter().enumerate() {
                stage.ops.iter().try_for_each(|op| recorder.record(op, chunk, index, &segments))?;
                progress((index * rows.chunks.len() + done + 1) as f32 / steps);
            }
            stage.routed.iter().try_for_each(|routed| recorder.route(routed, &rows.chunks, courier))?;
            let is_cache = matches!(stage.memory(), Some(Memory::Cache { .. }));
            memories.depart(
                recorder.commands,
                program.memory_owner(index),
                if is_cache { &rows.changed_pages } else { &rows.changed_states },
            )?;
        }
        if !rows.selected.is_empty() {
            recorder.head(&rows.selected)?;
        }
        let Recorder { commands, streamer, experts, workspace, .. } = recorder;
        experts.into_iter().chain([streamer]).try_for_each(|streamer| streamer.end_pass(commands))?;

        let mut summaries = vec![Summary::default(); rows.selected.len()];
        courier.read(commands, &workspace.summaries, 0, bytemuck::cast_slice_mut(&mut summaries))?;
        commands.finish()?;
        commands.gpu.save_pipelines();
        let activity = if program.pixels.is_some() { Activity::TowerPass } else { Activity::Pass };
        commands.trace.record(activity, start, start.elapsed());
        if summaries.iter().any(|summary| summary.non_finite != 0 || summary.best >= program.vocabulary()) {
            return Err(Error::NonFiniteLogits);
        }
        Ok(summaries)
    }

    fn load_inputs(&mut self, runs: &[Run], chunk_rows: u32) -> Result<()> {
        let rows = runs.iter().flat_map(|run| {
            let width = run.hidden.len() / run.tokens.len();
            let start = self.sequences.get(run.sequence).length;
            run.tokens.iter().enumerate().map(move |(row, &token)| {
                let given = run.overlay.and_then(|overlay| overlay.embedding(start + row as u32));
                (token, given, &run.hidden[row * width..][..width])
            })
        });
        let input = self.planner.program.input;
        let pixels = self.planner.program.pixels;
        for (chunk, rows) in Vec::from_iter(rows).chunks(chunk_rows as usize).enumerate() {
            let mut values = [Vec::new(), Vec::new()];
            for &(token, given, hidden) in rows {
                match given {
                    Some(embedding) => values[0].extend_from_slice(embedding),
                    None => self.planner.weights.embed(token, &mut self.files, &mut values[0])?,
                }
                values[usize::from(pixels.is_some())].extend_from_slice(hidden);
            }
            let (recorder, _, courier) = self.parts();
            for (activation, values) in [input].into_iter().chain(pixels).zip(&values) {
                let buffer = recorder.workspace.activation(activation, Some(chunk));
                courier.write(recorder.commands, buffer, 0, bytemuck::cast_slice(values))?;
            }
        }
        Ok(())
    }

    fn carry_out(&mut self, moves: &[Move]) {
        let (recorder, mut memories, _) = self.parts();
        memories.carry_out(recorder.commands, moves, &recorder.workspace.partials);
    }

    /// Makes a path through the branch, from its root, part of the sequence, and drops the rest.
    /// That needs no weights: keys and values move up, and recurrent layers replay their inputs.
    pub fn accept(&mut self, id: SequenceId, path: &[u32]) -> Result<()> {
        let sequence = self.sequences.get(id);
        let program = self.planner.program.clone();
        let slot = |index| sequence.slot(sequence.length + index);
        let displaced = (0..).zip(path).filter(|&(place, &node)| place != node);
        let moves: Vec<_> = displaced
            .map(|(place, &node)| Move::Tokens { from: slot(node), to: slot(place), count: 1 })
            .collect();
        let chain = Chain { unit: id.0, rows: path.to_vec(), fresh: sequence.length == 0, commit: true };
        self.carry_out(&moves);
        if program.is_recurrent() {
            let (mut recorder, mut memories, courier) = self.parts();
            let mut tables = Vec::new();
            let chains = ChainTable::append(&mut tables, &[chain]);
            courier.write(recorder.commands, &recorder.workspace.tables, 0, bytemuck::cast_slice(&tables))?;
            for (index, stage) in program.stages.iter().enumerate() {
                if let Some(op) = stage.ops.iter().find(|op| matches!(op, Op::DeltaNet { .. })) {
                    let segments = memories.arrive(recorder.commands, index)?;
                    recorder.delta_net(op, &chains, Some(index), &segments)?;
                    memories.depart(recorder.commands, index, &[id.0])?;
                }
            }
        }
        self.sequences.grow(id, path.len() as u32);
        self.commands.submit().map(drop)
    }

    fn read<T: bytemuck::Pod>(
        &mut self,
        buffer: impl for<'a> Fn(&Recorder<'a>) -> &'a Buffer,
        items: Range<u64>,
    ) -> Result<Vec<T>> {
        let (recorder, _, courier) = self.parts();
        let source = buffer(&recorder);
        let mut values = vec![T::zeroed(); (items.end - items.start) as usize];
        courier.read(
            recorder.commands,
            source,
            items.start * size_of::<T>() as u64,
            bytemuck::cast_slice_mut(&mut values),
        )?;
        Ok(values)
    }

    /// Some of the last pass's logits, for the `row`th row that asked for them.
    pub fn logits(&mut self, row: usize, tokens: Range<u32>) -> Result<Vec<f32>> {
        let vocabulary = self.planner.program.vocabulary();
        if tokens.end > vocabulary {
            return Err(unknown_token(tokens.end - 1, vocabulary.into()));
        }
        let start = row as u64 * u64::from(vocabulary);
        self.read(
            |parts| parts.workspace.activation(parts.program.logits, None),
            start + u64::from(tokens.start)..start + u64::from(tokens.end),
        )
    }

    /// For each of the first rows of logits, [`CANDIDATES`] tokens among which nearly all the likely ones are.
    pub fn candidates(&mut self, rows: usize) -> Result<Vec<Candidate>> {
        self.read(|parts| &parts.workspace.candidates, 0..(rows * CANDIDATES) as u64)
    }

    /// These rows of the last pass, of an activation that is kept.
    pub fn kept_rows(&mut self, activation: ActivationId, rows: Range<u32>) -> Result<Vec<f32>> {
        let chunk_rows = self.parts().0.plan.capacity.chunk_rows;
        let mut all = Vec::new();
        let width = u64::from(self.planner.program.width(activation));
        for run in Vec::from_iter(rows).chunk_by(|_, next| next % chunk_rows != 0) {
            let chunk = (run[0] / chunk_rows) as usize;
            let first = u64::from(run[0] % chunk_rows);
            let values = first * width..(first + run.len() as u64) * width;
            all.extend(
                self.read::<f32>(|parts| parts.workspace.activation(activation, Some(chunk)), values)?,
            );
        }
        Ok(all)
    }

    /// Appends what the head's matrix would be given for these rows of the last pass.
    pub fn hidden(&mut self, rows: Range<u32>, hidden: &mut Vec<f32>) -> Result<()> {
        let Op::Norm { weight, width, epsilon, .. } = self.planner.program.head.ops[0] else {
            unreachable!("a head starts with the final norm")
        };
        let weight = self.planner.weights.read_vector(weight, &mut self.files)?;
        for row in self.kept_rows(RESIDUAL, rows)?.chunks(width as usize) {
            let scale =
                (row.iter().map(|value| value * value).sum::<f32>() / width as f32 + epsilon).sqrt().recip();
            hidden.extend(row.iter().zip(&weight).map(|(value, weight)| value * scale * weight));
        }
        Ok(())
    }
}
