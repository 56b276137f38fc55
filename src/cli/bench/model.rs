//! `sluice bench model`.

use clap::ValueEnum;
use serde::Serialize;

use super::page::Page;
use crate::{
    bench::{
        Adapter, Host,
        model::{ModelRates, Rate, Workload, measure},
    },
    cli::{
        flags::{ModelFlags, public_name},
        outcome::Outcome,
        output::{self, Progress},
    },
    engine::Options,
    plan::Mode,
    size::Size,
};

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Setup {
    /// With the flags as they are
    AsGiven,
    /// With --mode resident, if the model fits
    Resident,
    /// With --mode stream
    Streamed,
    /// With --mode stream --no-prefetch
    NoPrefetch,
}

impl Setup {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// Tokens of prompt; 0 leaves the prompt out
    #[arg(short = 'p', long, value_name = "N", default_value_t = 64)]
    n_prompt: u32,
    /// Tokens to decode; 0 leaves decoding out
    #[arg(short = 'n', long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(..1 << 24))]
    n_gen: u32,
    /// Tokens in the cache before decoding starts
    #[arg(short = 'd', long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..1 << 24))]
    depth: u32,
    /// How often each is timed
    #[arg(short, long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: u32,
    /// What to compare
    #[arg(long, value_delimiter = ',', default_value = "as-given,resident,streamed,no-prefetch")]
    setups: Vec<Setup>,
    #[command(flatten)]
    page: Page,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Serialize)]
struct Report {
    host: Host,
    device: Adapter,
    model: String,
    prompt_tokens: u32,
    generated_tokens: u32,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    setup: Setup,
    #[serde(flatten)]
    rates: ModelRates,
}

pub fn run(args: &Args) -> Outcome {
    let given = args.model.options();
    let work = Workload {
        prompt_tokens: args.n_prompt,
        generated_tokens: args.n_gen,
        depth: args.depth,
        repetitions: args.repetitions,
    };
    let device = output::open_device(&given.device_choice())?;
    let mut results = Vec::new();
    for &setup in &args.setups {
        let options = match setup {
            Setup::AsGiven => given.clone(),
            Setup::Resident => Options { mode: Mode::Resident, ..given.clone() },
            _ => Options { mode: Mode::Stream, no_prefetch: setup == Setup::NoPrefetch, ..given.clone() },
        };
        let mut progress = Progress::new();
        let outcome = measure(&args.model.model, &device, &options, work, &mut |part, share| {
            progress.show(&format!("{}: {part}", setup.name()), share)
        });
        progress.clear();
        match outcome {
            Err(error) if error.is_lack_of_memory() && setup == Setup::Resident && args.setups.len() > 1 => {
                output::note(format_args!("resident is left out: {error}"));
            }
            rates => results.push(Row { setup, rates: rates? }),
        }
    }
    let report = Report {
        host: Host::here(),
        device: Adapter::of(&*device),
        model: args.model.model.clone(),
        prompt_tokens: args.n_prompt,
        generated_tokens: args.n_gen,
        results,
    };
    if args.page.json {
        return Ok(output::print_json(&report)?);
    }
    let title = format!(
        "{}, {} tokens of prompt and {} decoded",
        public_name(&report.model),
        args.n_prompt,
        args.n_gen
    );
    args.page.heading(&title, &report.host, &report.device)?;
    let rate = |rate: Option<Rate>| {
        rate.map_or("-".into(), |rate| format!("{:.3} ± {:.3}", rate.mean, rate.deviation))
    };
    let rows = report.results.iter().map(|Row { setup, rates }| {
        vec![
            setup.name(),
            rate(rates.prompt_tokens_per_second),
            rate(rates.tokens_per_second),
            Size(rates.pass.read_bytes as u64).to_string(),
            Size(rates.pass.upload_bytes as u64).to_string(),
            format!("{:.3}", rates.pass.gpu_seconds + rates.pass.cpu_seconds),
            format!("{:.3}", rates.pass.stall_seconds),
        ]
    });
    let header = [
        "setup",
        "prompt tokens/s",
        "decode tokens/s",
        "read/pass",
        "uploaded/pass",
        "kernels s/pass",
        "stall s/pass",
    ];
    Ok(args.page.table(&header, &Vec::from_iter(rows))?)
}
