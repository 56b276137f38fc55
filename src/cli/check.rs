//! `sluice check`: proves this card's kernels and upload paths right.

use std::path::PathBuf;

use serde::Serialize;

use super::{
    flags::DeviceFlags,
    outcome::{INTERRUPT, Outcome},
    output,
};
use crate::{
    backend::cpu::{CpuDevice, Level},
    bench::{Adapter, Host},
    check::{Checker, Finding, case::Harness},
    engine::Options,
    error::Error,
    oracle::Setup,
    quant::Format,
};

#[derive(clap::Args)]
pub struct Args {
    /// Also prove the variants that tuning could choose
    #[arg(long)]
    all: bool,
    /// Prove the products for these weight formats only, such as nf4,q4_k [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = format, conflicts_with = "all")]
    formats: Vec<Format>,
    /// Also run the tiny models in this folder, the repository's tests/data/fixtures, against their answers
    #[arg(long, value_name = "DIR")]
    fixtures: Option<PathBuf>,
    /// Where the report is written
    #[arg(short, long, value_name = "FILE", default_value = "sluice-check.json")]
    output: PathBuf,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

fn format(name: &str) -> Result<Format, String> {
    let names = || Vec::from_iter(Format::all().map(Format::name)).join(", ");
    Format::all()
        .find(|format| format.name().eq_ignore_ascii_case(name))
        .ok_or_else(|| format!("expected {}", names()))
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    host: Host,
    device: Adapter,
    passed: bool,
    checks: Vec<Finding>,
    /// The CPU's levels that this run did not reach.
    not_run: Vec<&'static str>,
}

pub fn run(args: &Args) -> Outcome {
    let device = output::open_device(&args.device.choice())?;

    let mut on_finding = |finding: &Finding| {
        let verdict = if finding.passed { "ok    " } else { "FAILED" };
        output::note(format_args!(
            "{verdict} {} {}",
            finding.name,
            finding.fault.as_deref().unwrap_or_default()
        ));
    };
    let mut checker = Checker {
        harness: &mut Harness::new(&device, &INTERRUPT)?,
        findings: Vec::new(),
        on_finding: &mut on_finding,
    };
    let formats = if args.formats.is_empty() { Format::all().collect() } else { args.formats.clone() };
    let finished = checker.everything(&formats, args.all);
    let options = Options { interrupt: INTERRUPT.clone(), ..Options::default() };
    let mut setups = vec![Setup::Resident, Setup::Streamed];
    setups.extend((!device.traits().is_cpu).then_some(Setup::Shared));
    let finished = finished
        .and_then(|()| args.fixtures.iter().try_for_each(|root| checker.fixtures(root, &options, &setups)));
    let checks = checker.findings;
    let failed = checks.iter().filter(|finding| !finding.passed).count();
    let has_run = |name: &&str| match CpuDevice::kernels_of(&*device) {
        Some(_) if args.all => Level::available().iter().any(|level| level.name() == *name),
        Some(kernels) => kernels.level.name() == *name,
        None => true,
    };
    let not_run = Vec::from_iter(Level::NAMES.into_iter().filter(|name| !has_run(name)));
    if !not_run.is_empty() {
        output::note(format_args!("not run: {}", not_run.join(", ")));
    }
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        host: Host::here(),
        device: Adapter::of(&*device),
        passed: finished.is_ok() && failed == 0,
        checks,
        not_run,
    };

    if args.json {
        output::print_json(&report)?;
    } else {
        output::print(format_args!(
            "{} of {} checks passed on {}\n",
            report.checks.len() - failed,
            report.checks.len(),
            report.device
        ))?;
    }
    let json = serde_json::to_string_pretty(&report).expect("plain data");
    std::fs::write(&args.output, json + "\n").map_err(Error::io("write", &args.output))?;
    output::note(format_args!("the report is in {}", args.output.display()));
    finished?;
    if failed > 0 {
        return Err(Error::Unsupported(format!(
            "{failed} checks failed; update the driver, or try another --backend"
        ))
        .into());
    }
    Ok(())
}
