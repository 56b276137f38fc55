//! `sluice synthesize`: writes a checkpoint of random weights.

use std::{path::PathBuf, time::Instant};

use super::{
    outcome::{INTERRUPT, Outcome},
    output,
};
use crate::{
    compress::{Synthetic, SyntheticFormat, Watcher},
    size::Size,
};

#[derive(clap::Args)]
#[command(after_help = "The model writes nonsense, at the real one's cost. Each byte of a prompt is one \
                        token: sluice run DIR --raw -p ab -n 2")]
pub struct Args {
    /// A model's config.json, or one of llama-3.1-70b, qwen3-8b, qwen3-30b-a3b, qwen3-next-80b, qwen3.8-27b,
    /// qwen3.8-flash-next, phi-4, gpt-oss-20b, gpt-oss-120b, gemma-3-27b, gemma-4-e4b, gemma-4-26b-a4b,
    /// gemma-4-31b, glm-4.5-air, glm-4.7-flash, deepseek-v3, kimi-k2
    #[arg(value_name = "PRESET|CONFIG")]
    model: String,
    /// A new or empty folder
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// How the matrices are stored [default: nf4, or mxfp4 for gpt-oss]
    #[arg(long)]
    format: Option<SyntheticFormat>,
    /// In place of the model's number of layers
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    layers: Option<u16>,
    /// The same seed gives the same weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Write sparse files with no weights in them, which serve only `plan` and `show`
    #[arg(long, conflicts_with = "seed")]
    headers_only: bool,
}

pub fn run(args: &Args) -> Outcome {
    let start = Instant::now();
    let checkpoint = Synthetic::new(&args.model, args.format, args.layers.map(usize::from))?;
    checkpoint.write(
        &args.folder,
        (!args.headers_only).then_some(args.seed),
        &Watcher { progress: true, interrupt: INTERRUPT.clone() },
    )?;
    let size = Size(checkpoint.bytes());
    let seconds = start.elapsed().as_secs_f64();
    output::note(format_args!("wrote {size} to {} in {seconds:.1} s", args.folder.display()));
    Ok(())
}
