//! `sluice compress`: writes a quantized copy that stands alone.

use std::path::PathBuf;

use serde_json::json;

use super::{flags::HubFlags, outcome::Outcome, output};
use crate::{
    compress::Compression,
    engine::{Model, Options},
    size::Size,
};

#[derive(clap::Args)]
pub struct Args {
    /// A folder or a Hugging Face id of a 16-bit model
    model: String,
    /// A new or empty folder, or one in which this command was interrupted
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The format of the copy
    #[arg(long, value_name = "BITS", default_value = "4bit")]
    compression: Compression,
    /// Quantize the output head too
    #[arg(long)]
    compress_head: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hub: HubFlags,
}

pub fn run(args: &Args) -> Outcome {
    let options = Options {
        compression: Some(args.compression),
        compress_head: args.compress_head,
        ..args.hub.options()
    };
    let [original_bytes, compressed_bytes] =
        Model::locate(&args.model, &options)?.compress_into(&args.output)?;
    let folder = args.output.to_string_lossy();
    if args.json {
        let report =
            json!({"folder": folder, "original_bytes": original_bytes, "compressed_bytes": compressed_bytes});
        return Ok(output::print_json(&report)?);
    }
    Ok(output::print(format_args!(
        "wrote {folder}: {} of weights became {} ({:.0}%)\n",
        Size(original_bytes),
        Size(compressed_bytes),
        100.0 * compressed_bytes as f64 / original_bytes as f64
    ))?)
}
