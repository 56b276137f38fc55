//! Plans a model as a run would, from its headers.

use super::{
    advice::Adviser,
    prediction::{Prediction, Requests},
    report::{Forecast, Workload},
    target::Target,
};
use crate::{
    backend::Api,
    checkpoint::Tensors,
    engine::{
        drafter::DraftPlan,
        model::Model,
        options::{Draft, Options},
        report::Placement,
    },
    error::{Error, Result},
    plan::Tier,
};

/// Predicts where a model's weights will live and how fast it will be.
///
/// It downloads only configs and headers. The first call on a machine times its kernels for a few seconds.
/// It plans for one request, or for [`Options::parallel`] at once.
pub fn plan(model: &str, options: &Options, workload: &Workload) -> Result<Forecast> {
    let forecaster = Forecaster::new(options, workload)?;
    let model = Model::locate(model, options)?;
    forecaster.forecast(&model, &Tensors::survey(&model.repository)?, true)
}

pub struct Forecaster<'a> {
    target: Target,
    options: &'a Options,
    prompt_tokens: Option<u32>,
}

impl<'a> Forecaster<'a> {
    pub fn new(options: &'a Options, workload: &Workload) -> Result<Self> {
        options.check()?;
        Ok(Self { target: Target::open(options, workload)?, options, prompt_tokens: workload.prompt_tokens })
    }

    fn requests(&self, model: &Model) -> Result<Requests> {
        let Self { options, prompt_tokens, .. } = *self;
        let tokens = match prompt_tokens {
            Some(prompt) => {
                model.check_length(prompt as usize, false)?;
                options.context.unwrap_or(model.tokens_to_expect(prompt as usize, usize::MAX))
            }
            None => model.typical_tokens(options),
        };
        let count = options.parallel.unwrap_or(1) as u32;
        if u64::from(tokens) * u64::from(count) > i32::MAX as u64 {
            return Err(Error::InvalidInput(format!(
                "no cache holds {count} requests of {tokens} tokens; lower --parallel or --context"
            )));
        }
        Ok(Requests { count, prompt_tokens, tokens, most_tokens: model.context })
    }

    pub fn forecast(&self, model: &Model, source: &Tensors, advises: bool) -> Result<Forecast> {
        let Self { target, options, .. } = self;
        let requests = self.requests(model)?;
        let device = target.info();
        let compressed = model.already_compressed(source)?;
        let is_on_disk = compressed.as_ref().is_some_and(|tensors| !tensors.headers_only);
        let tensors = compressed.as_ref().unwrap_or(source);
        let mut planner = model
            .planner_for(tensors, device.backend == Api::Cpu, options, |settings| target.machine(settings))?;
        if compressed.is_none() {
            planner.weights = model.as_if_compressed(&planner, options).into();
        }
        let drafter = DraftPlan::new(model, tensors, &mut planner, options, false)?.name;
        let drafter_bytes = planner.machine.drafter_bytes;
        let demand = requests.demand(&planner);
        let rates = target.rates(model, &mut planner, &demand, options, is_on_disk)?;
        let plan = planner.plan(&demand, None)?;
        let prediction = Prediction::of(&planner, &plan, &rates, requests)?;
        let adviser =
            Adviser { target, model, options, planner: &planner, plan: &plan, rates: &rates, requests };
        let is_forecast = matches!(target, Target::Elsewhere(_));
        let files = model.files(source)?;
        let tiers = [Tier::Vram, Tier::Ram, Tier::Disk];
        Ok(Forecast {
            device,
            is_forecast,
            download_bytes: files.values().sum(),
            missing_bytes: files.iter().filter(|(path, _)| !path.is_file()).map(|(_, bytes)| bytes).sum(),
            placement: Placement::of(&planner, &plan),
            bytes_per_token: tiers
                .iter()
                .map(|&tier| plan.bytes_in(tier, planner.program.expert_share()))
                .sum(),
            context_tokens: requests.tokens,
            parallel: requests.count,
            budget_bytes: planner.machine.vram_bytes + drafter_bytes,
            drafter,
            drafter_bytes,
            minimum_vram_bytes: planner.minimum_bytes(&demand)
                + if options.draft == Draft::Auto { 0 } else { drafter_bytes },
            cache_bytes: plan.cache_bytes,
            scratch_bytes: plan.scratch_bytes,
            transit_bytes: plan.transit_bytes(),
            host_cache_bytes: plan.host_cache_bytes,
            cpu_helps: plan.is_helped,
            disk_rate_assumed: plan.bytes_in(Tier::Disk, 1.0) > 0 && !is_on_disk && !is_forecast,
            predicted_tokens_per_second: prediction.tokens_per_second(),
            predicted_first_token_seconds: prediction.longest_prompt().cost.seconds,
            advice: if advises { adviser.best(prediction.tokens_per_second())? } else { None },
            prediction,
        })
    }
}
