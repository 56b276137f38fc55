//! `sluice show`: what a model is.

use indicatif::HumanCount;

use super::{flags::HubFlags, outcome::Outcome, output};
use crate::{engine::Model, size::Size};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, or a Hugging Face id with :QUANT for GGUF; no weights are downloaded
    model: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hub: HubFlags,
}

pub fn run(args: &Args) -> Outcome {
    let model = Model::locate(&args.model, &args.hub.options())?.describe()?;
    if args.json {
        return Ok(output::print_json(&model)?);
    }
    let mut parameters = HumanCount(model.parameters).to_string();
    if model.active_parameters < model.parameters / 2 {
        parameters += &format!(", of which a token uses {}", HumanCount(model.active_parameters));
    }
    let formats =
        Vec::from_iter(model.formats.iter().map(|(name, bytes)| format!("{name} {}", Size(*bytes))));
    let sampling = Vec::from_iter(model.sampling.iter().map(|(name, value)| format!("{name} {value}")));
    let lines = [
        ("family", model.family),
        ("parameters", parameters),
        ("layers", model.layers.to_string()),
        ("context", format!("{} tokens", model.context)),
        ("can do", model.capabilities.join(", ")),
        ("sampling", sampling.join(", ")),
        ("matrices", formats.join(", ")),
        ("files", output::download_size(model.download_bytes, model.missing_bytes)),
        ("path", model.path),
        ("adapter", model.adapter.unwrap_or_default()),
    ];
    let mut lines = lines.iter().filter(|(_, value)| !value.is_empty());
    Ok(lines.try_for_each(|(name, value)| output::print(format_args!("{name:12}{value}\n")))?)
}
