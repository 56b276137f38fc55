//! `sluice devices`: lists each card once, with its backends.

use serde::Serialize;

use super::{outcome::Outcome, output};
use crate::{
    backend::gpu::{self, CardDescription},
    error::Error,
    size::Size,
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
}

pub fn run(args: &Args) -> Outcome {
    let devices = gpu::describe_cards();
    if devices.is_empty() {
        return Err(Error::no_adapter().into());
    }
    if args.json {
        return Ok(output::print_json(&Listing { devices })?);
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
    Ok(())
}
