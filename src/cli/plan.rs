//! `sluice plan`: where the weights will live and how fast it will be, without loading them.

use std::sync::Arc;

use serde::Serialize;

use super::{
    flags::ModelFlags,
    outcome::{INTERRUPT, Outcome},
    output,
};
use crate::{
    backend::{Api, Device, DeviceInfo},
    bench::forecast::{Forecast, Pipe, Rows, forecast},
    check::case::Harness,
    checkpoint::Tensors,
    engine::{Draft, DraftPlan, Model, Options, Placement},
    error::Result,
    plan::{Demand, DiskRates, Help, Machine, Planner, Rates, Settings, Sheet, Tier},
    size::Size,
    tune::Survey,
    weights::choose_upload,
};

const BAR_COLUMNS: u64 = 40;

#[derive(clap::Args)]
pub struct Args {
    /// Forecast for another machine: rx6400, rtx3070, m2, or a file from `sluice bench link --save`
    #[arg(long, value_name = "NAME|FILE")]
    machine: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Serialize)]
struct Report {
    device: DeviceInfo,
    /// The machine is another one, so nothing was measured for this.
    is_forecast: bool,
    placement: Placement,
    /// The weights that one decoded token uses.
    bytes_per_token: u64,
    context_tokens: u32,
    budget_bytes: u64,
    minimum_vram_bytes: u64,
    drafter: &'static str,
    /// What the device holds besides the model's weights.
    drafter_bytes: u64,
    cache_bytes: u64,
    scratch_bytes: u64,
    transit_bytes: u64,
    /// The part of the cache that lives in RAM.
    host_cache_bytes: u64,
    /// The CPU takes part beside the GPU.
    cpu_helps: bool,
    disk_rate_assumed: bool,
    #[serde(flatten)]
    forecast: Forecast,
}

/// The machine that the plan is for.
enum Target {
    Here(Arc<dyn Device>),
    Elsewhere(Box<Sheet>),
}

impl Target {
    fn info(&self) -> DeviceInfo {
        match self {
            Self::Here(device) => device.info().clone(),
            Self::Elsewhere(sheet) => DeviceInfo {
                name: sheet.name.clone(),
                backend: sheet.backend,
                software: sheet.rates.gpu.as_ref().is_some_and(|gpu| gpu.is_software),
            },
        }
    }

    fn machine(&self, settings: &Settings) -> Machine {
        match self {
            Self::Here(device) => Machine::survey(&**device, settings),
            Self::Elsewhere(sheet) => sheet.machine(settings),
        }
    }

    /// Gives the planner the help that a run would have, and finds the rates of that run.
    fn rates(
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
                Some(choose_upload(&**device, &mut *Harness::new(device, &INTERRUPT)?.backend, layout)?)
            }
            (upload, _) => upload.or(device.uploads().first().copied()),
        };
        let cpu = if planner.machine.is_cpu { device.clone() } else { options.open_helper()? };
        let mut survey = Survey::new(device, &cpu, planner.machine.vram_bytes, &INTERRUPT);
        Ok(survey.rates_by_upload(&probed, &plan, is_on_disk)?.remove(0))
    }
}

pub fn run(args: &Args) -> Outcome {
    let options = args.model.options();
    let sheet = args.machine.as_deref().map(Sheet::find).transpose()?;
    let model = Model::locate(&args.model.model, &options)?;
    let source = Tensors::survey(&model.repository)?;
    let target = match sheet {
        Some(sheet) => Target::Elsewhere(sheet.into()),
        None => Target::Here(output::open_device(&options.device_choice())?),
    };
    let device = target.info();
    let compressed = model.already_compressed(&source)?;
    let is_on_disk = compressed.as_ref().is_some_and(|tensors| !tensors.headers_only);
    let tensors = compressed.as_ref().unwrap_or(&source);
    let mut planner = model
        .planner_for(tensors, device.backend == Api::Cpu, &options, |settings| target.machine(settings))?;
    if compressed.is_none() {
        planner.weights = model.as_if_compressed(&planner, &options).into();
    }
    let drafter = DraftPlan::new(&model, tensors, &mut planner, &options, false)?.name;
    let drafter_bytes = planner.machine.drafter_bytes;
    let context_tokens = model.typical_tokens(&options);
    let demand = Demand::decoding(&planner.cache, context_tokens);
    let rates = target.rates(&model, &mut planner, &demand, &options, is_on_disk)?;
    let plan = planner.plan(&demand, None)?;
    let is_forecast = args.machine.is_some();
    let report = Report {
        device,
        is_forecast,
        placement: Placement::of(&planner, &plan),
        bytes_per_token: ([Tier::Vram, Tier::Ram, Tier::Disk].iter())
            .map(|&tier| plan.bytes_in(tier, planner.program.expert_share()))
            .sum(),
        context_tokens,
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
        forecast: forecast(&planner, &plan, &rates, model.context)?,
    };
    if args.json { output::print_json(&report) } else { draw(&args.model.model, &report) }?;
    Ok(())
}

fn draw(model: &str, report: &Report) -> Result<()> {
    let Report { placement, forecast, device, .. } = report;
    let tiers =
        [("VRAM", placement.vram_bytes), ("RAM", placement.ram_bytes), ("disk", placement.disk_bytes)];
    let is_cpu = device.backend == Api::Cpu;
    let total: u64 = tiers.iter().map(|tier| tier.1).sum();
    let mut text = format!("{model} on {} ({}): {} of weights", device.name, device.backend, Size(total));
    text += &match report.bytes_per_token {
        bytes if bytes < total => format!(", of which a token uses {}\n\n", Size(bytes)),
        _ => " a pass\n\n".into(),
    };
    for (tier, bytes) in tiers.into_iter().skip(is_cpu.into()) {
        let bar = "#".repeat((bytes * BAR_COLUMNS).div_ceil(total) as usize);
        text +=
            &format!("  {tier:4} [{bar:.<columns$}] {:>10}\n", Size(bytes), columns = BAR_COLUMNS as usize);
    }
    text += &format!(
        "\n{:17}{}, with {} of cache for {} tokens, {} of scratch and {} in transit\n",
        if is_cpu { "RAM to be had" } else { "VRAM budget" },
        Size(report.budget_bytes),
        Size(report.cache_bytes),
        report.context_tokens,
        Size(report.scratch_bytes),
        Size(report.transit_bytes),
    );
    text +=
        &format!("drafter          {}, with {} of the budget\n", report.drafter, Size(report.drafter_bytes));
    if report.host_cache_bytes > 0 {
        let purpose =
            if report.cpu_helps { "for the CPU's layers" } else { "copied in for each of its layers" };
        text += &format!("cache in RAM     {}, {purpose}\n", Size(report.host_cache_bytes));
    }
    let bottleneck = match forecast.bottleneck {
        Pipe::Disk => "the disk",
        Pipe::Link => "the link to the GPU",
        Pipe::Gpu => "the GPU",
        Pipe::Cpu => "the CPU and its memory",
    };
    if !is_cpu {
        text += &format!("smallest budget  --vram {}\n", Size(report.minimum_vram_bytes).rounded_up_flag());
    }
    text += &format!(
        "bottleneck       {bottleneck}\npredicted        {:.3} tokens a second, before what drafts add\n",
        forecast.predicted_tokens_per_second,
    );
    text += &format!(
        "first token      {:.2} s after a prompt of {} tokens, once the weights are loaded\n\n",
        forecast.predicted_first_token_seconds,
        forecast.passes.last().map_or(1, |pass| pass.rows),
    );
    output::print(text)?;
    draw_passes(&forecast.passes)?;
    if report.disk_rate_assumed {
        output::print(format_args!(
            "\nThe weights are not on the disk yet, so the disk is taken to read {} GB/s; `sluice bench link` measures it.\n",
            DiskRates::ASSUMED.bytes_per_second / 1e9
        ))?;
    }
    if report.is_forecast {
        output::print(
            "\nThis is a forecast from that machine's rates. Nothing was run or measured for it.\n",
        )?;
    }
    Ok(())
}

fn draw_passes(passes: &[Rows]) -> Result<()> {
    let row = |Rows { rows, cost }: &Rows| {
        let bytes = [cost.cpu_bytes, cost.link_bytes].map(|bytes| Size(bytes as u64).to_string());
        let seconds =
            [cost.disk_seconds, cost.link_seconds, cost.gpu_seconds, cost.cpu_seconds, cost.seconds];
        [&[rows.to_string()], &bytes[..], &seconds.map(|seconds| format!("{seconds:.3}"))].concat()
    };
    let header = ["rows", "on the CPU", "over the link", "disk s", "link s", "GPU s", "CPU s", "in all, s"];
    output::print_table(&header, &Vec::from_iter(passes.iter().map(row)))
}
