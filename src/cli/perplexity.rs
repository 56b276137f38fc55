//! `sluice perplexity`: scores a text.

use std::{path::PathBuf, sync::Arc, time::Instant};

use serde::Serialize;

use super::{
    flags::ModelFlags,
    input,
    outcome::{Failure, Outcome},
    output::{self, Progress},
};
use crate::{
    backend::Device,
    engine::{Divergence, Draft, Engine, Model, Options, Perplexity, Reference, Windows},
    error::{Error, Result},
};

const DEFAULT_WINDOW: u32 = 512;
const MAX_TEXT_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
#[command(after_help = "The text is cut into consecutive windows of --context tokens (default 512). \
    Each is scored from an empty cache, every token but its first.\n\n\
    Example:\n  sluice perplexity MODEL --compression 4bit -f book.txt --against MODEL")]
pub struct Args {
    /// The text, or - for standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Also measure how far the predictions lie from this model's, which runs as it is stored
    #[arg(long, value_name = "MODEL")]
    against: Option<String>,
    /// Score as llama.cpp does: only the second half of each whole window
    #[arg(long)]
    second_halves: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    score: Perplexity,
    #[serde(skip_serializing_if = "Option::is_none")]
    against: Option<Against>,
}

#[derive(Serialize)]
struct Against {
    model: String,
    perplexity: f64,
    perplexity_error: f64,
    #[serde(flatten)]
    divergence: Divergence,
}

/// Without the options that change a model's predictions, or that name its files.
fn as_stored(options: &Options) -> Options {
    let Options { compression, compress_head, lora, revision, cache_type, precision, .. } =
        Options::default();
    Options { compression, compress_head, lora, revision, cache_type, precision, ..options.clone() }
}

/// The two may cut a text differently, as a GGUF file and its original can, since both are given the same tokens.
fn check_same_vocabulary(name: &str, model: &Model, other: &Model) -> Result<()> {
    let Some(difference) = model.tokenizer.difference_from(&other.tokenizer) else { return Ok(()) };
    Err(Error::InvalidInput(format!(
        "{name} has another tokenizer ({difference}); --against compares two forms of one model"
    )))
}

fn record(
    model: Model,
    device: &Arc<dyn Device>,
    options: &Options,
    windows: &Windows,
) -> Result<(Perplexity, Reference)> {
    let mut engine = Engine::load(model, device, options, Instant::now())?;
    let vocabulary = engine.runtime().planner.program.vocabulary();
    let mut reference = Reference::create(windows.scored_tokens(), vocabulary as usize)?;
    let mut progress = Progress::new();
    let score = engine.perplexity(
        windows,
        Some(&mut |summary, logits| reference.record(summary, logits)),
        &mut |share| progress.show("the reference", share),
    )?;
    reference.rewind().map(|()| (score, reference))
}

pub fn run(args: Args) -> Outcome {
    let options = Options { draft: Draft::None, mtp_from: None, ..args.model.options() };
    if options.context == Some(1) {
        return Err(Failure::Usage("a window needs at least two tokens; raise --context".into()));
    }
    let text = input::read_text(Some(&args.file), MAX_TEXT_BYTES)?;
    let model = Model::locate(&args.model.model, &options)?;
    let window = options.context.unwrap_or(DEFAULT_WINDOW.min(model.context)) as usize;
    let tokens = model.tokenizer.encode_raw(&text)?;
    let windows = Windows::cut(&tokens, window, args.second_halves, &model.tokenizer.encode_raw("")?)?;
    let device = output::open_device(&options.device_choice())?;
    let mut recorded = None;
    if let Some(name) = &args.against {
        let plain = as_stored(&options);
        let other = Model::locate(name, &plain)?;
        check_same_vocabulary(name, &model, &other)?;
        recorded = Some(record(other, &device, &plain, &windows)?);
    }
    let mut engine = Engine::load(model, &device, &options, Instant::now())?;
    let mut progress = Progress::new();
    let mut show = |share| progress.show("text", share);
    let score = match &mut recorded {
        Some((_, reference)) => engine.perplexity(
            &windows,
            Some(&mut |summary, logits| reference.compare(summary, logits)),
            &mut show,
        ),
        None => engine.perplexity(&windows, None, &mut show),
    }?;
    progress.clear();
    let against = args.against.zip(recorded).map(|(model, (score, reference))| Against {
        model,
        perplexity: score.perplexity,
        perplexity_error: score.perplexity_error,
        divergence: reference.divergence(),
    });
    let report = Report { score, against };
    Ok(if args.json { output::print_json(&report) } else { output::print(describe(&report)) }?)
}

fn describe(Report { score, against }: &Report) -> String {
    let Perplexity { perplexity, perplexity_error, scored_tokens, window, .. } = score;
    let mut text = format!(
        "perplexity {perplexity:.4} ± {perplexity_error:.4} over {scored_tokens} tokens, in windows of {window}\n"
    );
    if let Some(Against { model, perplexity, perplexity_error, divergence }) = against {
        text += &format!(
            "against {model}:\n  its perplexity  {perplexity:.4} ± {perplexity_error:.4}\n  KL divergence   {:.5} ± {:.5}\n  same top token  {:.1}% ± {:.1}\n",
            divergence.kl_divergence,
            divergence.kl_divergence_error,
            100.0 * divergence.top_token_agreement,
            100.0 * divergence.top_token_agreement_error,
        );
    }
    text
}
