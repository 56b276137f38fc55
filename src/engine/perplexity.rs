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
    /// Of each window, every token but the first, or its second half.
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
        second_halves: bool,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Perplexity> {
        if tokens.len() < 2 {
            return Err(Error::InvalidInput(
                "the text has fewer than two tokens, so there is nothing to predict".into(),
            ));
        }

        let least = if second_halves { window.max(3) } else { 2 };
        if tokens.len() < least {
            return Err(Error::InvalidInput(format!(
                "the text's {} tokens fill no window; lower --context",
                tokens.len()
            )));
        }
        let start = if second_halves { self.model.tokenizer.encode_raw("")? } else { Vec::new() };
        let unscored = if second_halves { window / 2 } else { 0 };
        let mut total = 0.0;
        let mut scored_tokens = 0;
        for (index, part) in tokens.chunks(window).enumerate().filter(|(_, part)| part.len() >= least) {
            let part = Vec::from_iter(start.iter().chain(part.iter().skip(start.len())).copied());
            let sequence = self.scheduler.runtime.kv.open_empty(part.len() as u32 - 1);
            let logprobs = self.score(sequence, &part, &mut |done| {
                progress(((index * window) as f32 + done) / tokens.len() as f32)
            });
            self.scheduler.runtime.kv.close(sequence);
            total += logprobs?[unscored..].iter().map(|&logprob| f64::from(logprob)).sum::<f64>();
            scored_tokens += part.len() - 1 - unscored;
        }
        let perplexity = (-total / scored_tokens as f64).exp();
        Ok(Perplexity { perplexity, scored_tokens, window, device: self.device().clone() })
    }

    /// The log-probabilities of all the tokens but the first.
    fn score(
        &mut self,
        sequence: SequenceId,
        tokens: &[u32],
        progress: &mut dyn FnMut(f32),
    ) -> Result<Vec<f32>> {
        let inputs = &tokens[..tokens.len() - 1];
        let retention = self.scheduler.policy.retention();
        let mut forward =
            self.scheduler.runtime.reserve(&[], PassSize::new(inputs.len(), inputs.len()), retention)?;
        let rows = forward.capacity().logit_rows as usize;
        let mut all = Vec::new();
        for ((part, targets), done) in
            inputs.chunks(rows).zip(tokens[1..].chunks(rows)).zip((0..).step_by(rows))
        {
            let run = Run {
                detail: Detail::Targets(targets),
                earlier: &inputs[..done],
                ..Run::new(sequence, part, Logits::All)
            };
            for output in
                forward.pass(&[run], &mut |share| progress(done as f32 + share * part.len() as f32))?
            {
                let logprobs =
                    output.summaries.iter().zip(output.logits).map(|(summary, logit)| summary.logprob(logit));
                all.extend(logprobs);
            }
        }
        Ok(all)
    }
}
