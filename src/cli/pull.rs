//! `sluice pull`: downloads a model.

use super::{flags::HubFlags, outcome::Outcome, output};
use crate::checkpoint::{
    Tensors,
    hub::{ADAPTER_WEIGHTS, HubOptions, Repository},
};
use crate::engine::{Options, Sources};

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id, with :QUANT for GGUF, or a URL there
    model: String,
    /// Check the cached files against the hub's digests, and replace damaged ones
    #[arg(long)]
    verify: bool,
    /// Leave out the vision tower that is published beside a GGUF model
    #[arg(long)]
    text_only: bool,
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
    let wanted = Options { text_only: args.text_only, ..Options::default() };
    let companions = match repository.gguf() {
        Some(_) => Sources::read(&repository, &wanted)?.companions.files(),
        None => Vec::new(),
    };
    repository.download_weights()?;
    repository.download_files(&companions)?;
    let folder = repository.folder();
    let file = repository.gguf().map(|files| folder.join(&files.parts[0]));
    let bytes: u64 = match repository.holds()?.model {
        true => Tensors::survey(&repository)?.iter().map(|tensor| tensor.span.bytes).sum(),
        false => {
            Tensors::in_file(&folder.join(ADAPTER_WEIGHTS))?.iter().map(|tensor| tensor.span.bytes).sum()
        }
    };
    if args.json {
        let mut report = serde_json::json!({"folder": folder.to_string_lossy(), "weight_bytes": bytes});
        if let Some(file) = &file {
            report["file"] = file.to_string_lossy().into();
        }
        output::print_json(&report)?;
    } else {
        output::print(format_args!("{}\n", file.as_deref().unwrap_or(folder).display()))?;
    }
    Ok(())
}
