//! `sluice plan`: where the weights will live and how fast it will be, without loading them.

use super::{
    flags::ModelFlags,
    outcome::Outcome,
    output::{self, Progress},
};
use crate::{
    backend::Api,
    engine::{
        Advice, Forecast, Options, Workload,
        forecast::{
            Comparison, compare_quantizations,
            prediction::{Pipe, Rows},
        },
        plan,
    },
    error::Result,
    plan::DiskRates,
    size::Size,
};

const BAR_COLUMNS: u64 = 40;

#[derive(clap::Args)]
pub struct Args {
    /// Forecast for another machine: rx6400, rtx3070, m2, or a file from `sluice bench link --save`
    #[arg(long, value_name = "NAME|FILE")]
    machine: Option<String>,
    /// The length of each prompt, in tokens [default: 512 for the first token]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    prompt_tokens: Option<u32>,
    /// The requests that run at once, as in `serve` and `batch`
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn run(args: &Args) -> Outcome {
    let name = &args.model.model;
    let options = Options { parallel: Some(args.parallel.into()), ..args.model.options() };
    let workload = Workload { machine: args.machine.clone(), prompt_tokens: args.prompt_tokens };
    let mut progress = Progress::new();
    let comparison =
        compare_quantizations(name, &options, &workload, &mut |share| progress.show("quantizations", share))?;
    progress.clear();
    Ok(match comparison {
        Some(comparison) if args.json => output::print_json(&comparison),
        Some(comparison) => draw_comparison(name, &comparison),
        None if args.json => output::print_json(&plan(name, &options, &workload)?),
        None => draw(name, &plan(name, &options, &workload)?),
    }?)
}

fn draw_comparison(model: &str, Comparison { quantizations }: &Comparison) -> Result<()> {
    let forecasts =
        Vec::from_iter(quantizations.iter().filter_map(|entry| Some((&entry.tag, entry.forecast.as_ref()?))));
    let row = |&(tag, forecast): &(&String, &Forecast)| {
        let placement = &forecast.placement;
        let sizes =
            [forecast.download_bytes, placement.vram_bytes, placement.ram_bytes, placement.disk_bytes];
        let figures = [
            format!("{:.2}", forecast.predicted_tokens_per_second),
            format!("{:.2} s", forecast.predicted_first_token_seconds),
            if forecast.missing_bytes == 0 { "downloaded" } else { "" }.into(),
        ];
        [std::slice::from_ref(tag), &sizes.map(|bytes| Size(bytes).to_string()), &figures].concat()
    };
    let usual = forecasts.iter().find(|(tag, _)| tag.eq_ignore_ascii_case("Q4_K_M"));
    if let Some((tag, first)) = usual.or(forecasts.get(forecasts.len() / 2)) {
        output::print(format_args!("{model} on {} ({})\n\n", first.device.name, first.device.backend))?;
        let header =
            ["quantization", "download", "in VRAM", "in RAM", "on disk", "tokens/s", "first token", ""];
        output::print_table(&header, &Vec::from_iter(forecasts.iter().map(row)))?;
        output::print(format_args!(
            "\nThe speeds are predicted, for a prompt of {} tokens and before what drafts add. Smaller files answer less well.\n\
             To choose one, add it after a colon, as in {model}:{tag}\n",
            first.prediction.longest_prompt().rows
        ))?;
        draw_caveats(forecasts[forecasts.len() - 1].1)?;
    }
    let mut faults = quantizations.iter().filter_map(|entry| Some((&entry.tag, entry.error.as_ref()?)));
    faults.try_for_each(|(tag, error)| output::print(format_args!("{tag} would not run: {error}\n")))
}

fn draw(model: &str, report: &Forecast) -> Result<()> {
    let Forecast { placement, prediction, device, .. } = report;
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
        "\nfiles            {}\n{:17}{}, with {} of cache for {}{} tokens, {} of scratch and {} of upload buffers\n",
        output::download_size(report.download_bytes, report.missing_bytes),
        if is_cpu { "RAM to be had" } else { "VRAM budget" },
        Size(report.budget_bytes),
        Size(report.cache_bytes),
        if report.parallel > 1 { format!("{} requests of ", report.parallel) } else { String::new() },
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
    let bottleneck = match prediction.bottleneck {
        Pipe::Disk => "the disk",
        Pipe::Link => "the link to the GPU",
        Pipe::Gpu => "the GPU",
        Pipe::Cpu => "the CPU and its memory",
    };
    if !is_cpu {
        text += &format!("smallest budget  --vram {}\n", Size(report.minimum_vram_bytes).rounded_up_flag());
    }
    let speed = report.predicted_tokens_per_second;
    let shares = match report.parallel {
        1 => "before what drafts add".into(),
        count => format!("which is {:.3} for each request", speed / f64::from(count)),
    };
    text +=
        &format!("bottleneck       {bottleneck}\npredicted        {speed:.3} tokens a second, {shares}\n");
    text += &format!(
        "first token      {:.2} s after a prompt of {} tokens, once the weights are loaded\n",
        report.predicted_first_token_seconds,
        prediction.longest_prompt().rows,
    );
    text += &match &report.advice {
        Some(Advice { change, predicted_tokens_per_second }) => {
            format!("best change      {change}: {predicted_tokens_per_second:.3} tokens a second\n\n")
        }
        None => "best change      none would make it much faster\n\n".into(),
    };
    output::print(text)?;
    draw_passes(&prediction.passes)?;
    draw_caveats(report)
}

fn draw_caveats(report: &Forecast) -> Result<()> {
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
    let row = |(index, Rows { rows, cost }): (usize, &Rows)| {
        let kind = if index == 0 { "decoding" } else { "prompt" };
        let bytes = [cost.cpu_bytes, cost.link_bytes].map(|bytes| Size(bytes as u64).to_string());
        let seconds =
            [cost.disk_seconds, cost.link_seconds, cost.gpu_seconds, cost.cpu_seconds, cost.seconds];
        [&[format!("{rows}, {kind}")], &bytes[..], &seconds.map(|seconds| format!("{seconds:.3}"))].concat()
    };
    let header = [
        "tokens in a pass",
        "on the CPU",
        "over the link",
        "disk s",
        "link s",
        "GPU s",
        "CPU s",
        "in all, s",
    ];
    output::print_table(&header, &Vec::from_iter(passes.iter().enumerate().map(row)))
}
