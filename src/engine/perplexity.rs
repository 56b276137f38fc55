//! Scores a text by how well the model predicts it.

use serde::Serialize;

use super::core::Engine;
use crate::{
    backend::DeviceInfo,
    error::{Error, Result},
    kv::SequenceId,
    runtime::{Detail, Logits, PassSize, Run},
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

        let mut total = 0.0;
        let mut scored_tokens = 0;
        for (index, part) in tokens.chunks(window).enumerate().filter(|(_, part)| part.len() > 1) {
            let sequence = self.scheduler.runtime.kv.open(&[], window.min(tokens.len()) as u32);
            let scored = self.score(sequence, part, &mut |done| {
                progress(((index * window) as f32 + done) / tokens.len() as f32)
            });
            self.scheduler.runtime.kv.close(sequence);
            total += scored?;
            scored_tokens += part.len() - 1;
        }
        let perplexity = (-total / scored_tokens as f64).exp();
        Ok(Perplexity { perplexity, scored_tokens, window, device: self.device().clone() })
    }

    /// The sum of the log-probabilities of all the tokens but the first.
    fn score(&mut self, sequence: SequenceId, tokens: &[u32], progress: &mut dyn FnMut(f32)) -> Result<f64> {
        let inputs = &tokens[..tokens.len() - 1];
        let retention = self.scheduler.policy.retention();
        let mut forward =
            self.scheduler.runtime.reserve(&[], PassSize::new(inputs.len(), inputs.len()), retention)?;
        let rows = forward.capacity().logit_rows as usize;
        let mut total = 0.0;
        for ((part, targets), done) in
            inputs.chunks(rows).zip(tokens[1..].chunks(rows)).zip((0..).step_by(rows))
        {
            let run = Run { detail: Detail::Targets(targets), ..Run::new(sequence, part, Logits::All) };
            for output in
                forward.pass(&[run], &mut |share| progress(done as f32 + share * part.len() as f32))?
            {
                let logprobs =
                    output.summaries.iter().zip(output.logits).map(|(summary, logit)| summary.logprob(logit));
                total += logprobs.map(f64::from).sum::<f64>();
            }
        }
        Ok(total)
    }
}
