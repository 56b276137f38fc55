//! Brings the CPU in beside a GPU, where the options or the machine's rates ask for that.

use std::sync::Arc;

use super::{model::Model, options::Options};
use crate::{
    backend::{Device, cpu::CpuDevice},
    error::Result,
    plan::{Demand, Planner},
    system,
    tune::Survey,
};

impl Options {
    pub(crate) fn open_helper(&self) -> Result<Arc<dyn Device>> {
        CpuDevice::open(Some(self.threads.unwrap_or_else(system::helping_cores)), self.precision)
    }
}

impl Model {
    /// The length of sequence for which help is judged.
    pub fn typical_tokens(&self, options: &Options) -> u32 {
        options.context.unwrap_or(self.tokens_to_expect(256, usize::MAX))
    }

    /// Gives the planner its help, if any.
    pub fn recruit_helper(
        &self,
        planner: &mut Planner,
        device: &Arc<dyn Device>,
        options: &Options,
        is_downloaded: bool,
    ) -> Result<Option<Arc<dyn Device>>> {
        if !planner.needs_rates_for_help(device.info().software, self.context) {
            return planner.help.is_some().then(|| options.open_helper()).transpose();
        }
        // A budget that is too small is refused with the first request, whose length the message needs.
        let mut lengths = [self.typical_tokens(options), 1].into_iter();
        let Some(plan) =
            lengths.find_map(|tokens| planner.plan(&Demand::decoding(&planner.cache, tokens), None).ok())
        else {
            return Ok(None);
        };
        let cpu = options.open_helper()?;
        let mut survey = Survey::new(device, &cpu, planner.machine.vram_bytes, &options.interrupt);
        let choices = survey.rates_by_upload(planner, &plan, is_downloaded)?;
        planner.take_best_help(choices, plan.demand.tokens)?;
        Ok(planner.help.is_some().then_some(cpu))
    }
}
