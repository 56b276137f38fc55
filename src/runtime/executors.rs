//! The executors of a pass, and what is handed from one to the other.

use std::ops::Range;

use super::{batch::Chunk, executor::Executor};
use crate::{
    backend::{Backends, BufferCopy, Processor},
    error::Result,
    weights::{Order, divide},
};

pub struct Executors<'a> {
    pub main: Executor<'a>,
    /// If the plan is a helped one.
    pub helper: Option<Executor<'a>>,
}

impl<'a> Executors<'a> {
    pub fn of(&mut self, processor: Processor) -> &mut Executor<'a> {
        match processor {
            Processor::Main => &mut self.main,
            Processor::Helper => self.helper.as_mut().expect("only a helped plan names the helper"),
        }
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Executor<'a>> {
        [&mut self.main].into_iter().chain(&mut self.helper)
    }

    pub fn backends(&mut self) -> Backends<'_> {
        Backends { main: self.main.backend, helper: self.helper.as_mut().map(|helper| &mut *helper.backend) }
    }

    /// Sets each one's streamer on the stages that it is to run.
    pub fn divide_stages(&mut self, processors: &[Processor]) -> Result<()> {
        let Self { main, helper: Some(helper) } = self else { return Ok(()) };
        let order = |own| {
            let stages = main.stage_buckets().zip(processors).filter(|(_, processor)| **processor == own);
            Order::cycle(stages.flat_map(|(buckets, _)| buckets).collect())
        };
        let orders = [Processor::Main, Processor::Helper].map(order);
        let mut backends = Backends { main: main.backend, helper: Some(helper.backend) };
        divide(&mut backends, [&mut main.streamers.dense, &mut helper.streamers.dense], orders)
    }

    /// The buckets of the first stage after this one that the GPU streams.
    pub fn next_streamed(&self, processors: &[Processor], stage: usize) -> Range<usize> {
        let later = self.main.stage_buckets().zip(processors).skip(stage + 1);
        let mut on_gpu =
            later.filter(|(_, processor)| **processor == Processor::Main).map(|(buckets, _)| buckets);
        on_gpu
            .find(|buckets| !buckets.is_empty() && !self.main.streamers.dense.is_in_vram(buckets.start))
            .unwrap_or(0..0)
    }

    /// Moves all that one stage leaves to the next.
    pub fn hand_over(&mut self, [from, to]: [Processor; 2], chunks: &[Chunk]) -> Result<()> {
        let [source, target] = [from, to].map(|processor| self.of(processor).scratch);
        let copy = |(activation, chunk): (_, &Chunk)| BufferCopy {
            source: source.activation(activation, chunk.index),
            range: 0..self.main.row_bytes(activation, chunk.rows),
            target: target.activation(activation, chunk.index),
            offset: 0,
        };
        let carried = self.main.planner.program.carried();
        let copies = Vec::from_iter(
            carried.flat_map(|activation| chunks.iter().map(move |chunk| (activation, chunk))).map(copy),
        );
        self.main.backend.monitor().trace.count(|counts| counts.hand_overs += 1);
        self.backends().copy([from, to], &copies)
    }
}
