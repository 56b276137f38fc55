//! How far one model's predictions lie from another's.
//!
//! The two run one after the other, so that each has all the memory, and the first one's predictions wait in a file.

use std::{
    fs::File,
    io::{Read, Seek, Write},
    path::PathBuf,
};

use serde::Serialize;

use super::perplexity::Mean;
use crate::{
    backend::kernel::Summary,
    error::{Error, Result},
    size::Size,
    system,
};

/// A log-probability is kept in 16 bits, in these steps down from the best token's.
const STEP: f32 = 1.0 / 2048.0;

#[derive(Debug, Serialize)]
pub struct Divergence {
    /// From the reference to the model, in nats a token.
    pub kl_divergence: f64,
    pub kl_divergence_error: f64,
    /// The share of the places at which both find the same token the most probable.
    pub top_token_agreement: f64,
    pub top_token_agreement_error: f64,
}

pub struct Reference {
    file: File,
    folder: PathBuf,
    steps: Vec<u16>,
    divergence: Mean,
    agreement: Mean,
}

impl Reference {
    pub fn create(tokens: usize, vocabulary: usize) -> Result<Self> {
        // The system's temporary folder often lies in RAM.
        let folder = system::cache_folder().unwrap_or_else(std::env::temp_dir);
        let file = std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
        let file = file.map_err(Error::io("write into", &folder))?;
        let free_bytes =
            fs4::available_space(&folder).map_err(Error::io("find the free space of", &folder))?;
        let bytes = tokens as u64 * (2 * vocabulary as u64 + 4);
        if bytes > free_bytes {
            return Err(Error::InvalidInput(format!(
                "--against needs {} for this text, and {} has only {} free; shorten the text, or set SLUICE_CACHE",
                Size(bytes),
                folder.display(),
                Size(free_bytes)
            )));
        }
        Ok(Self {
            file,
            folder,
            steps: vec![0; vocabulary],
            divergence: Mean::default(),
            agreement: Mean::default(),
        })
    }

    pub fn record(&mut self, summary: &Summary, logits: &[f32]) -> Result<()> {
        for (steps, logit) in self.steps.iter_mut().zip(logits) {
            *steps = ((summary.best_logit - logit) / STEP).round() as u16;
        }
        (self.file.write_all(&summary.best.to_ne_bytes()))
            .and_then(|()| self.file.write_all(bytemuck::cast_slice(&self.steps)))
            .map_err(Error::io("write into", &self.folder))
    }

    /// Before the first comparison.
    pub fn rewind(&mut self) -> Result<()> {
        self.file.rewind().map_err(Error::io("read from", &self.folder))
    }

    /// With the next row that was recorded. Either may have padding at its end that the other lacks.
    pub fn compare(&mut self, summary: &Summary, logits: &[f32]) -> Result<()> {
        let mut best = [0; 4];
        (self.file.read_exact(&mut best))
            .and_then(|()| self.file.read_exact(bytemuck::cast_slice_mut(&mut self.steps)))
            .map_err(Error::io("read from", &self.folder))?;
        let (mut reference_sum, mut own_sum, mut weighted_gap) = (0.0, 0.0, 0.0);
        for (&steps, logit) in self.steps.iter().zip(logits) {
            let reference = -f32::from(steps) * STEP;
            let own = logit - summary.best_logit;
            let weight = f64::from(reference.exp());
            reference_sum += weight;
            own_sum += f64::from(own.exp());
            weighted_gap += weight * f64::from(reference - own);
        }
        self.divergence.add((weighted_gap / reference_sum + (own_sum / reference_sum).ln()).max(0.0));
        self.agreement.add(f64::from(u32::from_ne_bytes(best) == summary.best));
        Ok(())
    }

    pub fn divergence(&self) -> Divergence {
        Divergence {
            kl_divergence: self.divergence.value(),
            kl_divergence_error: self.divergence.error(),
            top_token_agreement: self.agreement.value(),
            top_token_agreement_error: self.agreement.error(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(probabilities: [f32; 3], best: u32) -> (Summary, [f32; 3]) {
        let logits = probabilities.map(|probability| probability.ln() + 7.0);
        (Summary { best, best_logit: logits[best as usize], ..Summary::default() }, logits)
    }

    #[test]
    fn the_divergence_runs_from_the_reference_to_the_model() {
        let [(theirs, reference), (ours, own)] = [row([0.7, 0.2, 0.1], 0), row([0.3, 0.4, 0.3], 1)];
        let mut file = Reference::create(2, 3).unwrap();
        (0..2).for_each(|_| file.record(&theirs, &reference).unwrap());
        file.rewind().unwrap();
        file.compare(&ours, &own).unwrap();
        file.compare(&theirs, &reference).unwrap();
        let apart = 0.7 * (0.7f64 / 0.3).ln() + 0.2 * 0.5f64.ln() - 0.1 * 3f64.ln();
        let found = file.divergence();
        assert!((found.kl_divergence - apart / 2.0).abs() < 1e-4, "{found:?}");
        assert!((found.kl_divergence_error - apart / 2.0).abs() < 1e-4, "{found:?}");
        assert_eq!((found.top_token_agreement, found.top_token_agreement_error), (0.5, 0.5));
    }
}
