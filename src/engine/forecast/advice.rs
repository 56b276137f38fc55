//! Tries the changes that a user could make, and names the one that helps most.

use std::sync::Arc;

use super::{prediction::Requests, report::Advice, target::Target};
use crate::{
    backend::tables::CacheType,
    checkpoint::Encoding,
    compress::Compression,
    engine::{model::Model, options::Options},
    error::Result,
    model::Weights,
    plan::{CacheShape, Load, Plan, Planner, Rates, Tier},
    quant::{BlockType, Format},
    size::{GIB, MIB, Size},
};

/// The cost model is rough, so a smaller gain is not worth a word.
const LEAST_GAIN: f64 = 1.15;
/// What is assumed of a drafting model: 0.6B weights at 4 bits, and how often it is right.
const DRAFTER_WEIGHTS: f64 = 0.6e9;
const DRAFTER_BYTES: u64 = 512 * MIB;
const DRAFTED_TOKENS: u32 = 4;
const TOKENS_PER_PASS: f64 = 2.5;

pub struct Adviser<'a> {
    pub target: &'a Target,
    pub model: &'a Model,
    pub options: &'a Options,
    pub planner: &'a Planner,
    pub plan: &'a Plan,
    pub rates: &'a Rates,
    pub requests: Requests,
}

impl Adviser<'_> {
    pub fn best(&self, tokens_per_second: f64) -> Result<Option<Advice>> {
        let mut best: Option<Advice> = None;
        for change in [Self::smaller_weights, Self::smaller_cache, Self::drafting_model, Self::more_ram] {
            let advice = match change(self) {
                Err(error) if error.is_lack_of_memory() => continue,
                advice => advice?,
            };
            // Of two that help about as much, the earlier costs the user less.
            let least =
                LEAST_GAIN * best.as_ref().map_or(tokens_per_second, |best| best.predicted_tokens_per_second);
            best = advice.filter(|advice| advice.predicted_tokens_per_second > least).or(best);
        }
        Ok(best)
    }

    /// Whether the CPU helps is decided anew, as a run with the change would.
    fn advice(&self, change: String, changed: Planner) -> Result<Option<Advice>> {
        let mut planner = Planner { help: None, ..changed };
        let demand = self.requests.demand(&planner);
        let rates = self.target.rates(self.model, &mut planner, &demand, self.options, false)?;
        let rates = &Rates { disk: self.rates.disk, ..rates };
        let plan = planner.plan(&demand, None)?;
        let load = self.requests.decoding(&plan);
        let seconds = planner.division(&plan).predict(rates, load).seconds;
        Ok(Some(Advice { change, predicted_tokens_per_second: f64::from(load.rows) / seconds }))
    }

    fn smaller_weights(&self) -> Result<Option<Advice>> {
        let config = &self.model.config;
        let (change, weights) = if config.is_gguf {
            ("a 4-bit quantization, such as Q4_K_M", as_q4_k(&self.planner.weights))
        } else if config.section("quantization_config")?.is_none() && self.options.compression.is_none() {
            let options = Options { compression: Some(Compression::FourBit), ..self.options.clone() };
            ("--compression 4bit", self.model.as_if_compressed(self.planner, &options))
        } else {
            return Ok(None);
        };
        if weights.stored_bytes as f64 > 0.8 * self.planner.weights.stored_bytes as f64 {
            return Ok(None);
        }
        self.advice(change.into(), Planner { weights: weights.into(), ..self.planner.clone() })
    }

    fn smaller_cache(&self) -> Result<Option<Advice>> {
        let cache_bytes = self.plan.cache_bytes + self.plan.host_cache_bytes;
        let read_bytes = self.planner.weights.stored_bytes.min(self.planner.machine.vram_bytes);
        if self.planner.settings.cache_type == CacheType::Q8 || cache_bytes < read_bytes / 16 {
            return Ok(None);
        }
        let mut planner = self.planner.clone();
        planner.settings.cache_type = CacheType::Q8;
        planner.cache = Arc::new(CacheShape::of(&planner.program, CacheType::Q8));
        self.advice("--cache-type q8".into(), planner)
    }

    fn more_ram(&self) -> Result<Option<Advice>> {
        let disk_bytes = self.plan.bytes_in(Tier::Disk, 1.0);
        if disk_bytes == 0 {
            return Ok(None);
        }
        let more_bytes = (disk_bytes + disk_bytes / 16).next_multiple_of(GIB);
        let mut planner = self.planner.clone();
        let is_cap_to_blame =
            planner.settings.ram_bytes.take().is_some() && self.plan.spare_host_bytes > disk_bytes;
        if is_cap_to_blame {
            return self.advice("leave --ram out".into(), planner);
        }
        planner.machine.host_bytes += more_bytes;
        planner.machine.vram_bytes += if planner.machine.is_cpu { more_bytes } else { 0 };
        let change = format!("{} more RAM, so that no weight is read from the disk", Size(more_bytes));
        self.advice(change, planner)
    }

    fn drafting_model(&self) -> Result<Option<Advice>> {
        let machine = &self.planner.machine;
        let is_large = self.planner.weights.stored_bytes > 4 * DRAFTER_BYTES;
        if !is_large
            || machine.drafter_bytes > 0
            || self.requests.count > 1
            || machine.vram_bytes < 2 * DRAFTER_BYTES
        {
            return Ok(None);
        }
        let planner = self.planner.with_vram(machine.vram_bytes - DRAFTER_BYTES);
        let plan = planner.plan(&self.requests.demand(&planner), None)?;
        let load = Load::decoding(DRAFTED_TOKENS + 1, self.requests.decoding(&plan).context);
        let kernels = self.rates.gpu.as_ref().map_or(&self.rates.cpu, |gpu| &gpu.kernels);
        let drafting =
            f64::from(DRAFTED_TOKENS) * kernels.product_seconds(Format::Nf4Nested, DRAFTER_WEIGHTS, 1.0);
        let seconds = planner.division(&plan).predict(self.rates, load).seconds + drafting;
        Ok(Some(Advice {
            change: format!(
                "--draft with a small model of the same family, if that gives {TOKENS_PER_PASS} tokens a pass"
            ),
            predicted_tokens_per_second: TOKENS_PER_PASS / seconds,
        }))
    }
}

/// The weights at the size of Q4_K, where they are larger and could be stored so. They cannot be read.
fn as_q4_k(weights: &Weights) -> Weights {
    let mut weights = weights.clone();
    for matrix in weights.matrices.iter_mut().chain(&mut weights.experts) {
        if matrix.cols % 256 == 0
            && matrix.format().row_bytes(256) > Format::Block(BlockType::Q4_K).row_bytes(256)
        {
            matrix.encoding = Encoding::Block(BlockType::Q4_K);
        }
    }
    weights.count_bytes();
    weights
}
