//! `sluice batch`: answers many prompts, sharing passes.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use indicatif::HumanDuration;

use super::{
    flags::{AnswerFlags, ModelFlags, ThinkingFlags},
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
    /// A JSON object a line, with `prompt` or `messages`, and optionally `id` and whatever the server takes; or OpenAI's batch lines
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
    thinking: ThinkingFlags,
    #[command(flatten)]
    model: ModelFlags,
}

/// The time that is left follows from that `spent` on this run's answers.
fn state(tally: Tally, total: Option<usize>, spent: Option<Duration>) -> String {
    let done = tally.answered + tally.skipped + tally.failed;
    let Some(total) = total else { return format!("{done} lines done") };
    let left = spent.filter(|_| tally.answered > 0).map(|spent| {
        let time = spent.mul_f64(total.saturating_sub(done) as f64 / tally.answered as f64);
        format!(", about {} left", HumanDuration(time))
    });
    format!("{done} of {total} lines done{}", left.unwrap_or_default())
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
    let total = input.count_lines()?;
    let answering = Instant::now();
    let mut latest = Tally::default();
    let mut on_progress = |tally: Tally| {
        latest = tally;
        progress.show_text(state(tally, total, Some(answering.elapsed())));
    };
    let totals = Batch {
        engine: &mut engine,
        input,
        output: results,
        usual: &usual,
        system: args.answer.template.system.as_deref(),
        is_raw: args.answer.template.raw,
        hides_thinking: args.thinking.hide_thinking,
        ignored: Default::default(),
        on_progress: &mut on_progress,
    }
    .run();
    progress.clear();
    if let Err(Error::Interrupted) = totals {
        output::note(format_args!(
            "stopped with {}; they are in {}, and the same command goes on from there",
            state(latest, total, None),
            args.output.display()
        ));
    }
    let totals = totals?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_of_an_earlier_run_do_not_count_toward_the_pace() {
        let tally = Tally { answered: 10, skipped: 60, ..Tally::default() };
        let spent = Some(Duration::from_secs(100));
        assert_eq!(state(tally, Some(100), spent), "70 of 100 lines done, about 5 minutes left");
        assert_eq!(state(tally, None, spent), "70 lines done");
    }
}
