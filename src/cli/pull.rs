//! `sluice pull`: downloads a model.

use super::{flags::HubFlags, outcome::Outcome, output};
use crate::checkpoint::{
    Tensors,
    hub::{HubOptions, Repository},
};

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id
    model: String,
    /// Check the cached files against the hub's digests, and replace damaged ones
    #[arg(long)]
    verify: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hub: HubFlags,
}

pub fn run(args: &Args) -> Outcome {
    let options = HubOptions { is_patient: true, ..args.hub.options().hub() };
    let repository = Repository::locate(&args.model, &options)?;
    if args.verify {
        repository.verify()?;
    }
    repository.download_weights()?;
    let folder = repository.folder();
    let bytes: u64 = Tensors::open(folder)?.iter().map(|tensor| tensor.span.bytes).sum();
    if args.json {
        output::print_json(&serde_json::json!({"folder": folder.to_string_lossy(), "weight_bytes": bytes}))?;
    } else {
        output::print(format_args!("{}\n", folder.display()))?;
    }
    Ok(())
}
