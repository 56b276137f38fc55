//! `sluice plan`: where the weights will live and how fast it will be, without loading them.

use serde::Serialize;

use super::{
    flags::ModelFlags,
    outcome::{INTERRUPT, Outcome},
    output,
};
use crate::{
    backend::{Api, DeviceInfo},
    bench::forecast::{ASSUMED_DISK_RATE, Forecast, Pipe, forecast},
    check::case::Harness,
    checkpoint::Tensors,
    engine::{Draft, DraftPlan, Model, Placement},
    error::Result,
    plan::{Demand, Tier},
    size::Size,
};

const BAR_COLUMNS: u64 = 40;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Serialize)]
struct Report {
    device: DeviceInfo,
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
    #[serde(flatten)]
    forecast: Forecast,
}

pub fn run(args: &Args) -> Outcome {
    let options = args.model.options();
    let model = Model::locate(&args.model.model, &options)?;
    let source = Tensors::survey(&model.repository)?;
    let device = output::open_device(&options.device_choice())?;
    let compressed = model.already_compressed(&source)?;
    let is_on_disk = compressed.as_ref().is_some_and(|tensors| !tensors.headers_only);
    let tensors = compressed.as_ref().unwrap_or(&source);
    let mut planner = model.planner(tensors, &*device, &options)?;
    if compressed.is_none() {
        planner.weights = model.as_if_compressed(&planner, tensors, &options)?.into();
    }
    let drafter = DraftPlan::new(&model, tensors, &mut planner, &options, false)?.name;
    let drafter_bytes = planner.machine.drafter_bytes;
    let context_tokens = options.context.unwrap_or(model.tokens_to_expect(256, usize::MAX));
    let demand = Demand::decoding(&planner.cache, context_tokens);
    let plan = planner.plan(&demand, None)?;
    let report = Report {
        device: device.info().clone(),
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
        forecast: forecast(&mut Harness::new(&device, &INTERRUPT)?, &planner, &plan, is_on_disk)?,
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
        text += &format!(
            "cache in RAM     {}, copied in for each of its layers\n",
            Size(report.host_cache_bytes)
        );
    }
    let bottleneck = match forecast.bottleneck {
        Pipe::Disk => "the disk",
        Pipe::Link => "the link to the GPU",
        Pipe::Gpu => "the GPU",
        Pipe::Cpu => "the CPU and its memory",
    };
    let Forecast { disk_seconds, link_seconds, gpu_seconds, cpu_seconds, .. } = forecast;
    text += &match is_cpu {
        true => format!("seconds a pass   disk {disk_seconds:.3}, CPU {cpu_seconds:.3}\n"),
        false => format!(
            "smallest budget  --vram {}\nseconds a pass   disk {disk_seconds:.3}, link {link_seconds:.3}, GPU {gpu_seconds:.3}\n",
            Size(report.minimum_vram_bytes).rounded_up_flag()
        ),
    };
    text += &format!(
        "bottleneck       {bottleneck}\npredicted        {:.3} tokens a second, before what drafts add\n",
        forecast.predicted_tokens_per_second,
    );
    if forecast.disk_rate_assumed {
        text += &format!(
            "\nThe weights are not on the disk yet, so the disk is taken to read {} GB/s; `sluice bench link` measures it.\n",
            ASSUMED_DISK_RATE / 1e9
        );
    }
    output::print(text)
}
