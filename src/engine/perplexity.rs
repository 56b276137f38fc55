//! Scores a text by how well the model predicts it.

use serde::Serialize;

use super::Engine;
use crate::{
    error::{Error, Result},
    executor::{Logits, Run, SequenceId},
    gpu::DeviceInfo,
};

#[derive(Debug, Serialize)]
pub struct Perplexity {
    pub perplexity: f64,
    /// Every token but each window's first.
    pub scored_tokens: usize,
    pub window: usize,
    pub device: DeviceInfo,
}

impl Engine {
    /// Cuts the tokens into consecutive windows, and scores each from an empty cache.
    pub(crate) fn perplexity(
        &mut self,
        tokens: &[u32],
        window: usize,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Perplexity> {
        if tokens.len() < 2 {
            return Err(Error::InvalidInput(
                "the text has fewer than two tokens, so there is nothing to predict".into(),
            ));
        }
        self.executor.expect_tokens(window.min(tokens.len()) as u32);
        let mut total = 0.0;
        let mut scored_tokens = 0;
        for (index, part) in tokens.chunks(window).enumerate().filter(|(_, part)| part.len() > 1) {
            let sequence = self.executor.sequences.open();
            let scored = self.score(sequence, part, &mut |done| {
                progress(((index * window) as f32 + done) / tokens.len() as f32)
            });
            self.executor.sequences.close(sequence);
            total += scored?;
            scored_tokens += part.len() - 1;
        }
        let perplexity = (-total / scored_tokens as f64).exp();
        Ok(Perplexity { perplexity, scored_tokens, window, device: self.device().clone() })
    }

    /// The sum of the log-probabilities of all the tokens but the first.
    fn score(&mut self, sequence: SequenceId, tokens: &[u32], progress: &mut dyn FnMut(f32)) -> Result<f64> {
        let inputs = &tokens[..tokens.len() - 1];
        let rows = self.executor.reserve(&[(sequence, inputs.len() as u32)], inputs.len() as u32)?.logit_rows;
        let mut total = 0.0;
        let mut done = 0;
        for part in inputs.chunks(rows as usize) {
            let run = Run::new(sequence, part, Logits::All);
            let summaries =
                self.executor.pass(&[run], &mut |share| progress(done as f32 + share * part.len() as f32))?;
            for (row, (summary, &next)) in summaries.iter().zip(&tokens[done + 1..]).enumerate() {
                total += f64::from(summary.logprob(self.executor.logits(row, next..next + 1)?[0]));
            }
            done += part.len();
        }
        Ok(total)
    }
}
