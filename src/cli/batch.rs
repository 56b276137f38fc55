//! `sluice batch`: answers many prompts, sharing passes.

use std::{path::PathBuf, time::Instant};

use super::{
    flags::{AnswerFlags, ModelFlags},
    outcome::Outcome,
    output::{self, Progress},
};
use crate::{
    batch::{Batch, Input, Output, Tally},
    engine::{DEFAULT_PARALLEL, Engine, Model, Options},
    error::Error,
};

#[derive(clap::Args)]
pub struct Args {
    /// A JSON object a line, with `prompt` or `messages`, and optionally `id` and whatever the server takes
    #[arg(short, long, value_name = "IN.jsonl")]
    input: PathBuf,
    /// Results are added to this file as they finish; a rerun skips the lines that it has
    #[arg(short, long, value_name = "OUT.jsonl")]
    output: PathBuf,
    /// The most prompts in one pass; fewer run if the cache is too small
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PARALLEL as u16, value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// Print the run's totals as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn run(args: &Args) -> Outcome {
    let start = Instant::now();
    let usual = args.answer.request()?;
    let options = Options { parallel: Some(args.parallel.into()), ..args.model.options() };
    let input = Input::open(&args.input)?;
    let model = Model::locate(&args.model.model, &options)?;
    args.answer.template.check_against(&model.tokenizer)?;
    // Comparing opens both, which a pipe would not survive.
    if args.input.is_file()
        && args.output.is_file()
        && same_file::is_same_file(&args.input, &args.output).unwrap_or(false)
    {
        let problem = format!("{} is the input too; name another output", args.output.display());
        return Err(Error::InvalidInput(problem).into());
    }
    let mut results = Output::open(&args.output)?;
    let mut engine = Engine::load(model, &output::open_device(&options.device_choice())?, &options, start)?;
    results.claim_for(&super::flags::public_name(&args.model.model), &engine.model.identity.digest()?)?;

    let mut progress = Progress::new();
    let mut on_progress = |tally: Tally| {
        progress.show_text(format_args!("{} lines done", tally.answered + tally.skipped + tally.failed))
    };
    let totals = Batch {
        engine: &mut engine,
        input,
        output: results,
        usual: &usual,
        system: args.answer.template.system.as_deref(),
        is_raw: args.answer.template.raw,
        ignored: Default::default(),
        on_progress: &mut on_progress,
    }
    .run()?;
    progress.clear();
    if args.json {
        output::print_json(&totals)?;
    }
    let Tally { answered, skipped, failed, generated_tokens, .. } = totals.tally;
    output::note(format_args!(
        "{answered} answered, {skipped} done before, {failed} failed; {generated_tokens} tokens at {:.2} a second, {:.1} a pass, on {}",
        totals.tokens_per_second, totals.tokens_per_pass, totals.device.name,
    ));
    if failed > 0 && answered + skipped == 0 {
        return Err(
            Error::InvalidInput(format!("every line failed; {} says why", args.output.display())).into()
        );
    }
    Ok(())
}
