//! `sluice perplexity`: scores a text.

use std::{path::PathBuf, time::Instant};

use super::{
    flags::ModelFlags,
    input,
    outcome::{Failure, Outcome},
    output::{self, Progress},
};
use crate::engine::{Draft, Engine, Model, Options};

const DEFAULT_WINDOW: u32 = 512;
const MAX_TEXT_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
#[command(after_help = "The text is cut into consecutive windows of --context tokens (default 512). \
                        Each is scored from an empty cache, every token but its first.")]
pub struct Args {
    /// The text, or - for standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Score as llama.cpp does: only the second half of each whole window
    #[arg(long)]
    second_halves: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn run(args: Args) -> Outcome {
    let start = Instant::now();
    let options = Options { draft: Draft::None, mtp_from: None, ..args.model.options() };
    if options.context == Some(1) {
        return Err(Failure::Usage("a window needs at least two tokens; raise --context".into()));
    }
    let text = input::read_text(Some(&args.file), MAX_TEXT_BYTES)?;
    let model = Model::locate(&args.model.model, &options)?;
    let window = options.context.unwrap_or(DEFAULT_WINDOW.min(model.context)) as usize;
    let tokens = model.tokenizer.encode_raw(&text)?;
    let mut engine = Engine::load(model, &output::open_device(&options.device_choice())?, &options, start)?;
    let mut progress = Progress::new();
    let score =
        engine.perplexity(&tokens, window, args.second_halves, &mut |share| progress.show("text", share))?;
    if args.json {
        progress.clear();
        return Ok(output::print_json(&score)?);
    }
    let perplexity = score.perplexity;
    let scored = score.scored_tokens;
    Ok(progress
        .print(&format!("perplexity {perplexity:.4} over {scored} tokens, in windows of {window}\n"))?)
}
