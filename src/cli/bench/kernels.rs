//! `sluice bench kernels`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::page::Page;
use crate::{
    backend::{
        Device,
        gpu::{
            GpuDevice,
            kernels::{
                choices::{TOKEN_CLASSES, candidates},
                tuning::{Progress, Tuning},
            },
        },
    },
    bench::{
        Adapter, Host,
        kernels::{KernelBench, Peaks, ROW_COUNTS, Timing, matrix_shapes, peaks, uncached_matrix},
    },
    check::case::Harness,
    cli::{
        flags::DeviceFlags,
        input,
        outcome::{Failure, INTERRUPT, Outcome},
        output,
    },
    error::{Error, Result},
    quant::Format,
    tune::Contest,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only what matches all these words: a kernel (product, dequantize, rms-norm, layer-norm, gelu,
    /// rotary, attention, delta-net, mix-rows, logit-summary), a format (f32, f16, bf16, nf4, nf4-nested,
    /// int8, fp8), a matrix's columns
    #[arg(long, value_name = "WORDS")]
    filter: Option<String>,
    /// The row counts
    #[arg(long, value_delimiter = ',', default_values_t = ROW_COUNTS, value_parser = clap::value_parser!(u32).range(1..=1024))]
    rows: Vec<u32>,
    /// Time every candidate method of the products
    #[arg(long)]
    variants: bool,
    /// First measure the candidates, and remember the best for this adapter and driver
    #[arg(long)]
    tune: bool,
    /// Compare with a run that was saved from --json
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// How long each kernel is timed
    #[arg(long, value_name = "N", default_value_t = 150, value_parser = clap::value_parser!(u64).range(1..=60_000))]
    milliseconds: u64,
    #[command(flatten)]
    page: Page,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Serialize)]
struct Report {
    host: Host,
    device: Adapter,
    /// `gpu` with timestamps, else `host`.
    clock: &'static str,
    peaks: Peaks,
    kernels: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    timing: Timing,
    share_of_copy: f64,
    share_of_peak: f64,
    /// Times as fast as in the saved run.
    #[serde(skip_serializing_if = "Option::is_none")]
    speedup: Option<f64>,
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let Self { timing, share_of_copy, share_of_peak, speedup } = self;
        let speedup = speedup.map_or(String::new(), |speedup| format!("  {speedup:.2}x the saved run"));
        vec![
            timing.name.clone(),
            format!("{:12.1}", timing.microseconds),
            format!("{:7.1} {:3.0}%", timing.gb_per_second, 100.0 * share_of_copy),
            format!("{:8.1} {:3.0}%", timing.gflops, 100.0 * share_of_peak),
            format!("{:8.1}", timing.gflops / 2.0),
            timing.method.clone().unwrap_or_default() + &speedup,
        ]
    }
}

#[derive(Default, Deserialize)]
struct Saved {
    kernels: Vec<Timing>,
}

impl Saved {
    fn read(path: &std::path::Path) -> Result<Self> {
        serde_json::from_str(&input::read_text(Some(path), 64 << 20)?).map_err(|cause| {
            Error::InvalidInput(format!(
                "{} is not the output of `sluice bench kernels --json` ({cause})",
                path.display()
            ))
        })
    }

    /// Against the same method if it was timed, else against the one that was in use.
    fn speedup(&self, now: &Timing) -> Option<f64> {
        let same_kernel = self.kernels.iter().filter(|then| then.name == now.name);
        same_kernel
            .min_by_key(|then| then.method != now.method)
            .map(|then| then.microseconds / now.microseconds)
    }
}

pub fn run(args: &Args) -> Outcome {
    let saved = args.compare.as_deref().map(Saved::read).transpose()?.unwrap_or_default();
    let filter: Vec<String> = args
        .filter
        .iter()
        .flat_map(|words| words.split([' ', ',']))
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect();
    let device = output::open_device(&args.device.choice())?;
    let duration = Duration::from_millis(args.milliseconds);
    if args.tune {
        tune_and_save(&device, &filter, duration)?;
    }
    let mut harness = Harness::new(&device, &INTERRUPT)?;
    let clock = if GpuDevice::of(&*device).is_some_and(|device| device.gpu.capabilities.timestamps) {
        "gpu"
    } else {
        "host"
    };
    let mut report = Report {
        host: Host::here(),
        device: Adapter::of(&*device),
        clock,
        peaks: peaks(&mut harness, 2 * duration)?,
        kernels: Vec::new(),
    };
    let Peaks { copy_gb_per_second, gflops } = report.peaks;
    let page = &args.page;
    if !page.json {
        page.heading("kernels", &report.host, &report.device)?;
        output::print(format_args!(
            "{} {copy_gb_per_second:.1} GB/s, arithmetic {gflops:.0} GFLOP/s ({:.0} GMAC/s), by the {clock} clock\n\n",
            if device.traits().is_cpu { "read" } else { "copy" },
            gflops / 2.0
        ))?;
    }
    let mut progress = output::Progress::new();
    let mut on_timing = |timing: Timing| {
        let share_of_copy = timing.gb_per_second / copy_gb_per_second;
        let share_of_peak = timing.gflops / gflops;
        let speedup = saved.speedup(&timing);
        progress.show_text(format_args!("{} timed, the last {}", report.kernels.len() + 1, timing.name));
        report.kernels.push(Row { timing, share_of_copy, share_of_peak, speedup });
    };
    let row_counts = args.rows.clone();
    let variants = args.variants;
    KernelBench { harness, filter, row_counts, variants, duration, on_timing: &mut on_timing }.run()?;
    progress.clear();
    if report.kernels.is_empty() {
        return Err(Failure::Usage("no kernel matches --filter; --help lists its words".into()));
    }
    if page.json {
        return Ok(output::print_json(&report)?);
    }
    let header = ["kernel", "microseconds", "GB/s", "GFLOP/s", "GMAC/s", "method"];
    Ok(page.table(&header, &Vec::from_iter(report.kernels.iter().map(Row::cells)))?)
}

fn tune_and_save(device: &Arc<dyn Device>, filter: &[String], duration: Duration) -> Result<()> {
    let Some(tunable @ GpuDevice { gpu, .. }) = GpuDevice::of(&**device) else {
        return Err(Error::InvalidInput("only a GPU's kernels can be tuned; leave --tune out".into()));
    };
    let file = Tuning::file(gpu).ok_or_else(|| {
        Error::InvalidInput("a tuning could not be kept; set SLUICE_CACHE, and unset SLUICE_TUNING".into())
    })?;
    let mut formats = Vec::from_iter(Format::all());
    if formats.iter().any(|format| filter.iter().any(|word| word == format.name())) {
        formats.retain(|format| filter.iter().any(|word| word == format.name()));
    }
    let mut tuning = Tuning::for_adapter(gpu);
    let harness = &mut Harness::new(device, &INTERRUPT)?;
    for format in formats {
        let matrix = uncached_matrix(harness, format, matrix_shapes(&**device)[1])?;
        let mut contest = Contest { harness, gpu, matrix, duration: duration / 2 };
        for tokens in TOKEN_CLASSES {
            let methods = candidates(&gpu.capabilities, format, tokens);
            if let Some((choice, gain)) = contest.run(tokens, methods.into_iter())? {
                tuning.choose(&gpu.capabilities, choice);
                let name = format.name();
                let method = choice.method;
                output::note(format_args!("{name:10} {tokens:2} rows: {method} ({gain:.2}x the default)"));
            }
        }
        tuning.progress.insert(format, Progress::DONE);
    }
    file.write(&tuning)?;
    output::note(format_args!("the tuning is in {}", file.path().display()));
    tunable.set_tuning(tuning);
    Ok(())
}
