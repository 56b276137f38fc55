//! The machine that a plan is for.

use std::sync::Arc;

use super::report::Workload;
use crate::{
    backend::{self, Device, DeviceInfo},
    check::case::Harness,
    engine::{model::Model, options::Options},
    error::Result,
    plan::{Demand, Help, Machine, Planner, Rates, Settings, Sheet},
    tune::Survey,
    weights::choose_upload,
};

pub enum Target {
    Here(Arc<dyn Device>),
    Elsewhere(Box<Sheet>),
}

impl Target {
    pub fn open(options: &Options, workload: &Workload) -> Result<Self> {
        match &workload.machine {
            Some(name) => Ok(Self::Elsewhere(Sheet::find(name)?.into())),
            None => Ok(Self::Here(backend::open(&options.device_choice())?)),
        }
    }

    pub fn info(&self) -> DeviceInfo {
        match self {
            Self::Here(device) => device.info().clone(),
            Self::Elsewhere(sheet) => DeviceInfo {
                name: sheet.name.clone(),
                backend: sheet.backend,
                software: sheet.rates.gpu.as_ref().is_some_and(|gpu| gpu.is_software),
            },
        }
    }

    pub fn machine(&self, settings: &Settings) -> Machine {
        match self {
            Self::Here(device) => Machine::survey(&**device, settings),
            Self::Elsewhere(sheet) => sheet.machine(settings),
        }
    }

    /// Gives the planner the help that a run would have, and finds the rates of that run.
    pub fn rates(
        &self,
        model: &Model,
        planner: &mut Planner,
        demand: &Demand,
        options: &Options,
        is_on_disk: bool,
    ) -> Result<Rates> {
        let device = match self {
            Self::Here(device) => device,
            Self::Elsewhere(sheet) => {
                let rates = sheet.rates_at(options.precision);
                if planner.needs_rates_for_help(self.info().software, model.context) {
                    planner.take_best_help(vec![rates.clone()], demand.tokens)?;
                }
                return Ok(rates);
            }
        };
        model.recruit_helper(planner, device, options, is_on_disk)?;
        if let Some(Help::Auto(rates)) = &planner.help {
            return Ok((**rates).clone());
        }
        let plan = planner.plan(demand, None)?;
        let mut probed = planner.clone();
        probed.settings.upload = match (options.upload, plan.streamed_layout()) {
            (None, Some(layout)) => {
                let mut harness = Harness::new(device, &options.interrupt)?;
                Some(choose_upload(&**device, &mut *harness.backend, layout)?)
            }
            (upload, _) => upload.or(device.uploads().first().copied()),
        };
        let cpu = if planner.machine.is_cpu { device.clone() } else { options.open_helper()? };
        let mut survey = Survey::new(device, &cpu, planner.machine.vram_bytes, &options.interrupt);
        Ok(survey.rates_by_upload(&probed, &plan, is_on_disk)?.remove(0))
    }
}
