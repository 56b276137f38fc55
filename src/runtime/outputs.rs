//! Reads all that a pass's runs asked for, with one wait.

use super::{
    executor::Executor,
    run::{Detail, Output, Run},
};
use crate::{
    backend::{Read, kernel::CANDIDATES},
    checkpoint::FileReader,
    error::{Error, Result},
    model::unknown_token,
    program::{Op, RESIDUAL},
};

impl Executor<'_> {
    pub fn read_outputs(&mut self, runs: &[Run], files: &mut FileReader) -> Result<Vec<Output>> {
        let Self { scratch, planner, .. } = *self;
        let program = &*planner.program;
        let vocabulary = program.vocabulary() as usize;
        let logits = scratch.activation(program.logits, None);
        let hidden = if program.pixels.is_some() { program.logits } else { RESIDUAL };
        let hidden_width = program.width(hidden) as usize;
        let chunk_rows = self.plan.capacity.chunk_rows as usize;

        let mut outputs = Vec::from_iter(runs.iter().map(|_| Output::default()));
        let mut reads = Vec::new();
        let mut logit_row = 0;
        let mut end_row = 0;
        for (run, output) in runs.iter().zip(&mut outputs) {
            let rows = run.logit_rows();
            output.summaries.resize(rows, Default::default());
            reads.push(Read::items(&scratch.summaries, logit_row, &mut output.summaries));
            match run.detail {
                Detail::None => {}
                Detail::Candidates => {
                    output.candidates.resize(rows * CANDIDATES, Default::default());
                    reads.push(Read::items(
                        &scratch.candidates,
                        logit_row * CANDIDATES,
                        &mut output.candidates,
                    ));
                }
                Detail::Whole => {
                    output.logits = vec![0.0; rows * vocabulary];
                    reads.push(Read::items(logits, logit_row * vocabulary, &mut output.logits));
                }
                Detail::Targets(tokens) => {
                    output.logits = vec![0.0; rows];
                    for ((logit, &token), row) in output.logits.chunks_mut(1).zip(tokens).zip(logit_row..) {
                        if token as usize >= vocabulary {
                            return Err(unknown_token(token, vocabulary as u64));
                        }
                        reads.push(Read::items(logits, row * vocabulary + token as usize, logit));
                    }
                }
            }
            logit_row += rows;
            end_row += run.tokens.len();

            output.hidden = vec![0.0; run.hidden_rows * hidden_width];
            let mut unread = &mut output.hidden[..];
            let mut row = end_row - run.hidden_rows;
            while let count @ 1.. = (end_row - row).min(chunk_rows - row % chunk_rows) {
                let source = scratch.activation(hidden, Some(row / chunk_rows));
                reads.extend(
                    unread
                        .split_off_mut(..count * hidden_width)
                        .map(|part| Read::items(source, row % chunk_rows * hidden_width, part)),
                );
                row += count;
            }
        }
        self.backend.read(&mut reads)?;

        let mut summaries = outputs.iter().flat_map(|output| &output.summaries);
        if summaries.any(|summary| summary.non_finite != 0 || summary.best >= program.vocabulary()) {
            return Err(Error::NonFiniteLogits);
        }
        self.apply_final_norm(&mut outputs, files)?;
        Ok(outputs)
    }

    /// The device normalizes only the rows that need logits.
    fn apply_final_norm(&self, outputs: &mut [Output], files: &mut FileReader) -> Result<()> {
        let Some(&Op::Norm { weight: Some(weight), width, epsilon, .. }) =
            self.planner.program.head.ops.first()
        else {
            return Ok(());
        };
        if outputs.iter().all(|output| output.hidden.is_empty()) {
            return Ok(());
        }
        let weights = self.planner.weights.read_vector(weight, files)?;
        for row in outputs.iter_mut().flat_map(|output| output.hidden.chunks_mut(width as usize)) {
            let mean_square = row.iter().map(|value| value * value).sum::<f32>() / width as f32;
            let scale = (mean_square + epsilon).sqrt().recip();
            row.iter_mut().zip(&weights).for_each(|(value, weight)| *value = *value * scale * weight);
        }
        Ok(())
    }
}
