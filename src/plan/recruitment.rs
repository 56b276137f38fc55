//! Decides whether the CPU helps a GPU at all.

use std::sync::Arc;

use super::{demand::Demand, division::Help, planner::Planner, rates::Rates, settings::Mode, work::Load};
use crate::error::Result;

/// The passes by which a way of working is judged: a token, a few drafts and a prompt.
const TYPICAL_ROWS: [u32; 3] = [1, 8, 512];
/// Help costs the promise of the same bits under every budget, so it must gain this much.
const MARGIN: f64 = 1.05;

impl Planner {
    /// Whether [`Self::take_best_help`] is to decide. Otherwise this sets the help that the user asked for.
    pub fn needs_rates_for_help(&mut self, is_software: bool, most_tokens: u32) -> bool {
        let settings = &self.settings;
        if self.machine.is_cpu || settings.mode == Mode::Resident {
            return false;
        }
        if let Some(share) = settings.cpu_share {
            self.help = (share > 0.0).then_some(Help::Share(share));
            if self.help.is_some() && self.settings.layers_per_batch.take().is_some() {
                tracing::warn!("--layers-per-batch is ignored, since the CPU takes its share by half layers");
            }
            return false;
        }
        settings.mode == Mode::Auto
            && settings.layers_per_batch.is_none()
            && (!is_software || settings.link_limit.is_some())
            && self.resident_bytes(&Demand::decoding(&self.cache, most_tokens)) > self.machine.vram_bytes
    }

    /// The rates differ in their upload paths. Takes the best, unless the GPU does as well alone.
    pub fn take_best_help(&mut self, choices: Vec<Rates>, tokens: u32) -> Result<()> {
        // Where all fits at first, the question is what happens once the cache has grown.
        let crowded = self.with_vram(self.machine.vram_bytes.min(self.weights.stored_bytes));
        let demand = Demand::decoding(&self.cache, tokens);
        let judged =
            if crowded.minimum_bytes(&demand) <= crowded.machine.vram_bytes { crowded } else { self.clone() };
        let alone = judged.division(&judged.plan(&demand, None)?);
        let mut best = f64::INFINITY;
        for rates in choices.into_iter().map(Arc::new) {
            let helped = Self { help: Some(Help::Auto(rates.clone())), ..judged.clone() };
            let together = helped.division(&helped.plan(&demand, None)?);
            let loads = TYPICAL_ROWS
                .map(|rows| if rows > 8 { Load::prompt(rows) } else { Load::decoding(rows, tokens) });
            let [token, drafts, prompt] = loads.map(|load| together.predict(&rates, load).seconds);
            if MARGIN * token < alone.predict(&rates, loads[0]).seconds && token * drafts * prompt < best {
                best = token * drafts * prompt;
                self.help = helped.help;
            }
        }
        Ok(())
    }
}
