//! Divides a pass between the GPU and the CPU: whole stages, and a mixture's missed experts.
//!
//! It follows the rates and the size of the pass, and never the clock, so a run repeats.

use std::sync::Arc;

use super::{
    cost::{CostModel, PassCost, StageCosts},
    rates::Rates,
    settings::Settings,
    work::{Load, StageWork, Work},
};
use crate::backend::Processor;

/// Shares are tried in so many steps.
const STEPS: u32 = 32;
/// Rates are rough, so both processors take part only if that promises this much more than one alone.
const MARGIN: f64 = 1.05;

/// How the CPU helps a GPU with the weights that are not in VRAM.
#[derive(Clone, Debug)]
pub enum Help {
    /// It multiplies this share of them.
    Share(f64),
    /// Each pass is divided as these rates say is fastest.
    Auto(Arc<Rates>),
}

/// For one plan.
pub struct Division {
    pub(super) work: Work,
    pub(super) help: Option<Help>,
    pub(super) settings: Settings,
}

impl StageWork {
    /// What a token reads that is not in VRAM, if the stage is not.
    fn movable_bytes(&self) -> f64 {
        let experts = self.experts.as_ref().filter(|_| self.outside_bytes > 0.0);
        self.outside_bytes
            + experts.map_or(0.0, |experts| f64::from(experts.router.chosen) * experts.each.bytes)
    }
}

impl Division {
    fn model<'a>(&'a self, rates: &'a Rates) -> CostModel<'a> {
        CostModel { work: &self.work, rates, settings: &self.settings }
    }

    fn stage_costs(&self, rates: &Rates, load: Load) -> StageCosts {
        self.model(rates)
            .stage_costs(load, &|stage, hits, misses| self.experts_to_upload(stage, hits, misses))
    }

    /// Who runs each stage, the head last.
    pub fn processors(&self, load: Load) -> Vec<Processor> {
        match &self.help {
            None => vec![Processor::Main; self.work.stages.len()],
            Some(Help::Share(share)) => self.nearest_to(*share),
            Some(Help::Auto(rates)) => self.fastest(rates, load),
        }
    }

    pub fn predict(&self, rates: &Rates, load: Load) -> PassCost {
        let model = self.model(rates);
        model.with_disk(model.pass(&self.stage_costs(rates, load), &self.processors(load)), load)
    }

    /// `None` unless it divides by rates.
    pub fn predicted_seconds(&self, load: Load) -> Option<f64> {
        let Some(Help::Auto(rates)) = &self.help else { return None };
        Some(self.predict(rates, load).seconds)
    }

    /// For a stage on the GPU. Each expert is given as its count of rows, and the misses descend.
    pub fn experts_to_upload(&self, stage: usize, hits: &[f64], misses: &[f64]) -> usize {
        match &self.help {
            Some(Help::Share(share)) if self.work.stages[stage].outside_bytes == 0.0 => {
                let dither = (stage as f64 * 0.618_034).fract();
                ((1.0 - share) * misses.len() as f64 + dither) as usize
            }
            Some(Help::Auto(rates)) => {
                let costs = self.model(rates).expert_costs(stage, hits, misses);
                let seconds = |sent: usize| {
                    costs[sent].seconds * if sent == 0 || sent == misses.len() { 1.0 } else { MARGIN }
                };
                (0..costs.len()).min_by(|&a, &b| seconds(a).total_cmp(&seconds(b))).unwrap_or(0)
            }
            _ => misses.len(),
        }
    }

    fn nearest_to(&self, share: f64) -> Vec<Processor> {
        let stages = &self.work.stages;
        let wanted_bytes = (1.0 - share) * stages.iter().map(StageWork::movable_bytes).sum::<f64>();
        let head_bytes = stages[stages.len() - 1].movable_bytes();
        let error = |processors: &[Processor]| {
            let on_gpu =
                stages.iter().zip(processors).filter(|(_, processor)| **processor == Processor::Main);
            (on_gpu.map(|(stage, _)| stage.movable_bytes()).sum::<f64>() - wanted_bytes).abs()
        };
        let kept = self.deal(wanted_bytes, Processor::Helper);
        let sent = self.deal(wanted_bytes - head_bytes, Processor::Main);
        if error(&sent) < error(&kept) { sent } else { kept }
    }

    fn fastest(&self, rates: &Rates, load: Load) -> Vec<Processor> {
        let model = self.model(rates);
        let costs = self.stage_costs(rates, load);
        let all_bytes: f64 = self.work.stages.iter().rev().skip(1).map(StageWork::movable_bytes).sum();
        let mut best = (f64::INFINITY, self.deal(0.0, Processor::Helper));
        for step in 0..=STEPS {
            for head in [Processor::Helper, Processor::Main] {
                let processors = self.deal(all_bytes * f64::from(step) / f64::from(STEPS), head);
                let is_simple = step == STEPS || (step == 0 && head == Processor::Helper);
                let seconds = model.pass(&costs, &processors).seconds * if is_simple { 1.0 } else { MARGIN };
                if seconds < best.0 {
                    best = (seconds, processors);
                }
            }
        }
        best.1
    }

    /// Gives the GPU stages of about so many bytes beside its resident ones, spread evenly so that the link
    /// never rests. Stages with a cache go last, since that would have to cross the link too.
    fn deal(&self, mut gpu_bytes: f64, head: Processor) -> Vec<Processor> {
        let (head_work, stages) = self.work.stages.split_last().expect("a program ends with its head");
        let unless_resident = |stage: &StageWork, processor| match stage.outside_bytes > 0.0 {
            true => processor,
            false => Processor::Main,
        };
        let mut processors =
            Vec::from_iter(stages.iter().map(|stage| unless_resident(stage, Processor::Helper)));
        for has_cache in [false, true] {
            let bytes = |stage: &StageWork| {
                if stage.cache.is_some() == has_cache { stage.movable_bytes() } else { 0.0 }
            };
            let all_bytes: f64 = stages.iter().map(bytes).sum();
            let share = (gpu_bytes / all_bytes.max(1.0)).clamp(0.0, 1.0);
            let mut due = 0.0;
            for (bytes, processor) in stages.iter().map(bytes).zip(&mut processors) {
                due += share * bytes;
                if bytes > 0.0 && due > bytes / 2.0 {
                    *processor = Processor::Main;
                    due -= bytes;
                }
            }
            gpu_bytes -= all_bytes;
        }
        processors.push(unless_resident(head_work, head));
        processors
    }
}
