//! Scores a text by how well the model predicts it.

use serde::Serialize;

use super::core::Engine;
use crate::{
    backend::{DeviceInfo, kernel::Summary},
    error::{Error, Result},
    kv::SequenceId,
    model::unknown_token,
    runtime::{Detail, Logits, PassSize, Run},
};

#[derive(Debug, Serialize)]
pub struct Perplexity {
    pub perplexity: f64,
    /// One standard error.
    pub perplexity_error: f64,
    /// Of each window, every token but the first, or its second half.
    pub scored_tokens: usize,
    pub window: usize,
    pub device: DeviceInfo,
}

#[derive(Default)]
pub(super) struct Mean {
    count: usize,
    sum: f64,
    squares: f64,
}

impl Mean {
    pub fn add(&mut self, sample: f64) {
        self.count += 1;
        self.sum += sample;
        self.squares += sample * sample;
    }

    pub fn value(&self) -> f64 {
        self.sum / self.count as f64
    }

    /// The standard error, with the samples taken as independent. One sample has none, and gives NaN.
    pub fn error(&self) -> f64 {
        let variance = (self.squares / self.count as f64 - self.value().powi(2)).max(0.0);
        (variance / (self.count as f64 - 1.0)).sqrt()
    }
}

/// A text, cut into consecutive windows that are each scored from an empty cache.
pub struct Windows {
    all: Vec<Vec<u32>>,
    length: usize,
    /// The predictions at the start of each that do not count.
    unscored: usize,
}

impl Windows {
    /// With `second_halves`, each window begins with the `start` tokens, as in llama.cpp.
    pub fn cut(tokens: &[u32], length: usize, second_halves: bool, start: &[u32]) -> Result<Self> {
        if tokens.len() < 2 {
            return Err(Error::InvalidInput(
                "the text has fewer than two tokens, so there is nothing to predict".into(),
            ));
        }
        let (least, start, unscored) =
            if second_halves { (length.max(3), start, length / 2) } else { (2, &[][..], 0) };
        let parts = tokens.chunks(length).filter(|part| part.len() >= least);
        let all = Vec::from_iter(
            parts.map(|part| start.iter().chain(part.iter().skip(start.len())).copied().collect()),
        );
        if all.is_empty() {
            return Err(Error::InvalidInput(format!(
                "the text's {} tokens fill no window; change --context",
                tokens.len()
            )));
        }
        Ok(Self { all, length, unscored })
    }

    pub fn scored_tokens(&self) -> usize {
        self.all.iter().map(|window| window.len() - 1 - self.unscored).sum()
    }
}

/// Hears each scored row of logits.
pub type RowListener<'a> = &'a mut dyn FnMut(&Summary, &[f32]) -> Result<()>;

impl Engine {
    pub(crate) fn perplexity(
        &mut self,
        windows: &Windows,
        mut on_row: Option<RowListener>,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Perplexity> {
        let mut loss = Mean::default();
        for (index, tokens) in windows.all.iter().enumerate() {
            let sequence = self.scheduler.runtime.kv.open_empty(tokens.len() as u32 - 1);
            let wants_whole = on_row.is_some();
            let mut place = 0;
            let mut on_prediction = |summary: &Summary, logits: &[f32]| {
                place += 1;
                if place <= windows.unscored {
                    return Ok(());
                }
                let token = if wants_whole { tokens[place] } else { 0 };
                let logit =
                    logits.get(token as usize).ok_or_else(|| unknown_token(token, logits.len() as u64))?;
                loss.add(-f64::from(summary.logprob(*logit)));
                on_row.as_mut().map_or(Ok(()), |on_row| on_row(summary, logits))
            };
            let mut progress = |share: f32| progress((index as f32 + share) / windows.all.len() as f32);
            let outcome = self.predict(sequence, tokens, wants_whole, &mut on_prediction, &mut progress);
            self.scheduler.runtime.kv.close(sequence);
            outcome?;
        }
        let perplexity = loss.value().exp();
        Ok(Perplexity {
            perplexity,
            perplexity_error: perplexity * loss.error(),
            scored_tokens: loss.count,
            window: windows.length,
            device: self.device().clone(),
        })
    }

    /// Predicts each token but the first. Unless it `wants_whole` rows, each holds only that token's logit.
    fn predict(
        &mut self,
        sequence: SequenceId,
        tokens: &[u32],
        wants_whole: bool,
        on_row: RowListener,
        progress: &mut dyn FnMut(f32),
    ) -> Result<()> {
        let inputs = &tokens[..tokens.len() - 1];
        let retention = self.scheduler.policy.retention();
        let mut forward =
            self.scheduler.runtime.reserve(&[], PassSize::new(inputs.len(), inputs.len()), retention)?;
        let rows = forward.capacity().logit_rows as usize;
        for ((part, targets), done) in
            inputs.chunks(rows).zip(tokens[1..].chunks(rows)).zip((0..).step_by(rows))
        {
            let run = Run {
                detail: if wants_whole { Detail::Whole } else { Detail::Targets(targets) },
                earlier: &inputs[..done],
                ..Run::new(sequence, part, Logits::All)
            };
            let mut progress =
                |share: f32| progress((done as f32 + share * part.len() as f32) / inputs.len() as f32);
            for output in forward.pass(&[run], &mut progress)? {
                let mut summaries = output.summaries.iter().enumerate();
                summaries.try_for_each(|(row, summary)| on_row(summary, output.logits_of(row)))?;
            }
        }
        Ok(())
    }
}
