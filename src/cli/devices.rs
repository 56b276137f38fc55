//! `sluice devices`: lists each card once, with its backends, and the CPU.

use serde::Serialize;

use super::{outcome::Outcome, output};
use crate::{
    backend::cpu::Level,
    backend::gpu::{self, CardDescription},
    size::Size,
    system,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    devices: Vec<CardDescription>,
    cpu: Processor,
}

#[derive(Serialize)]
struct Processor {
    name: String,
    level: &'static str,
    threads: usize,
    free_bytes: u64,
}

pub fn run(args: &Args) -> Outcome {
    let devices = gpu::describe_cards();
    let cpu = Processor {
        name: system::processor_name(),
        level: Level::chosen()?.name(),
        threads: system::usable_cores(),
        free_bytes: system::available_memory(),
    };
    if args.json {
        return Ok(output::print_json(&Listing { devices, cpu })?);
    }
    for card in devices {
        let memory = match (card.free_bytes, card.total_bytes) {
            _ if card.software => "uses the host's RAM".to_owned(),
            (Some(free), Some(total)) => format!("{} free of {}", Size(free), Size(total)),
            _ => "memory unknown".to_owned(),
        };
        let kind = format!("{:?}", card.kind).to_lowercase();
        output::print(format_args!("{}: {} ({kind}; {memory})\n", card.index, card.name))?;
        for adapter in card.backends {
            let features = if adapter.features.is_empty() {
                "no optional feature".into()
            } else {
                adapter.features.join(", ")
            };
            output::print(format_args!("   {:6}  {}; {features}\n", adapter.backend, adapter.driver))?;
        }
    }
    let Processor { name, level, threads, free_bytes } = cpu;
    Ok(output::print(format_args!(
        "cpu: {name} ({level}; {threads} threads; {} of RAM free)\n",
        Size(free_bytes)
    ))?)
}
