//! `sluice run`: answers one prompt.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use console::Style;

use super::{
    flags::{AnswerFlags, ModelFlags, PromptCacheFlags, ThinkingFlags},
    input,
    outcome::{Failure, INTERRUPT, Outcome},
    output::{self, Progress},
};
use crate::{
    backend::Api,
    engine::{Encoded, Engine, Model, Options, Report, Request, Update},
    error::Result,
    media::Media,
    scheduler::Notice,
    size::Size,
    text::Piece,
};

/// A model that thinks more slowly than this will keep the user waiting for minutes.
const SLOW_TOKEN: Duration = Duration::from_millis(200);

const SKIPPING_THOUGHTS: &str =
    "note: the model is thinking before it answers, which can take long; --no-think skips that";

#[derive(clap::Args)]
pub struct Args {
    /// The prompt, with standard input left unread
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file that holds the prompt, or more of it; may be repeated, and - is standard input
    #[arg(short, long)]
    file: Vec<PathBuf>,
    /// A PNG, JPEG or WebP image to show before the prompt; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "raw", help_heading = "Pictures")]
    image: Vec<PathBuf>,
    /// A video to show after any images; may be repeated, and needs ffmpeg
    #[arg(long, value_name = "FILE", conflicts_with = "raw", help_heading = "Pictures")]
    video: Vec<PathBuf>,
    /// Print the answer and its figures as one JSON object
    #[arg(long)]
    json: bool,
    /// Write a timeline of reads, uploads and GPU work, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    thinking: ThinkingFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    prompt_cache: PromptCacheFlags,
    /// The prompt, which any files and then piped input follow [default: standard input]
    #[arg(value_name = "PROMPT", conflicts_with = "prompt", help_heading = None)]
    question: Option<String>,
}

impl Args {
    fn names_stdin(&self) -> bool {
        self.file.iter().any(|file| file == Path::new("-"))
    }

    /// Without being told to by `-f -`.
    fn reads_stdin(&self) -> bool {
        match self.question {
            Some(_) => input::stdin_is_redirected() && !self.names_stdin(),
            None => self.prompt.is_none() && self.file.is_empty(),
        }
    }

    /// All of its parts, with a blank line between them.
    fn text(&self, max_bytes: usize) -> Result<String> {
        let mut parts = Vec::from_iter(self.prompt.iter().chain(&self.question).cloned());
        let files = self.file.iter().map(|file| Some(file.as_path()));
        for file in files.chain(self.reads_stdin().then_some(None)) {
            parts.push(input::read_prompt(file, max_bytes)?);
        }
        parts.retain(|part| !part.is_empty());
        Ok(parts.join("\n\n"))
    }
}

pub fn run(args: Args) -> Outcome {
    if args.reads_stdin() && std::io::stdin().is_terminal() {
        return Err(Failure::Usage(
            "there is no prompt; give one after the model, or -p TEXT or -f FILE, or pipe one in".into(),
        ));
    }
    let start = Instant::now();
    let mut request = args.answer.request()?;
    let options = Options {
        timeline: args.trace.is_some(),
        prompt_cache: args.prompt_cache.choice(),
        ..args.model.options()
    };
    let model = Model::locate(&args.model.model, &options)?;
    args.answer.template.check_against(&model.tokenizer)?;
    if !args.image.is_empty() || !args.video.is_empty() {
        model.check_sees()?;
    }
    let images = args.image.iter();
    let videos = args.video.iter();
    let media = images.map(|path| Media::image_file(path)).chain(videos.map(|path| Media::video_file(path)));
    let media = media.collect::<Result<Vec<_>>>()?;
    let text = args.text(model.max_prompt_bytes())?;
    // A raw prompt may be no more than the start token that the tokenizer adds.
    if text.is_empty()
        && media.is_empty()
        && (!args.answer.template.raw || model.tokenizer.encode_raw("")?.is_empty())
    {
        return Err(Failure::Usage("the prompt is empty; give some text".into()));
    }
    request.prompt = args.answer.template.prompt(&model.tokenizer, text, media);
    let prompt = model.encode_text(&request)?;
    if let Some(path) = &args.trace {
        // Finds out now, and not after the run, whether the file can be written.
        crate::trace::Trace::default().write_timeline(path)?;
    }

    let mut engine = Engine::load(model, &output::open_device(&options.device_choice())?, &options, start)?;
    if !args.reads_stdin() && !args.names_stdin() && input::stdin_may_hold_text() {
        tracing::warn!(
            "standard input is not read beside -p or -f; add `-f -`, or give the prompt without -p"
        );
    }
    let prompt = engine.add_pictures(&request, prompt)?;
    let report = answer(&mut engine, &request, prompt, &args);
    if let Some(path) = &args.trace {
        engine.runtime().monitor().trace.write_timeline(path)?;
    }
    let mut report = report?;
    if args.thinking.hide_thinking {
        if report.content.is_empty() && report.reasoning_content.is_some() {
            output::note("note: the answer ended while the model was still thinking");
        }
        report.hide_thinking();
    }
    if args.json {
        output::print_json(&report)?;
    } else {
        output::note(summary(&report));
    }
    Ok(())
}

fn answer(engine: &mut Engine, request: &Request, prompt: Encoded, args: &Args) -> Result<Report> {
    let mut may_hint = engine.model.tokenizer.template_reads("enable_thinking");
    let mut progress = Progress::new();
    let start = Instant::now();
    let mut printed = Ok(());
    let mut ends_line = true;
    let report = engine.generate_updates(request, prompt, &mut |update| match update {
        Update::Notice(Notice::Pieces(pieces)) => {
            for piece in pieces {
                let is_thinking = matches!(piece, Piece::Thinking(_));
                if is_thinking && std::mem::take(&mut may_hint) && start.elapsed() > SLOW_TOKEN {
                    progress.clear();
                    output::note(SKIPPING_THOUGHTS);
                }
                let is_aside = is_thinking || matches!(piece, Piece::Layout(_));
                if is_aside && args.thinking.hide_thinking {
                    progress.show_text("thinking");
                } else if !args.json && printed.is_ok() {
                    printed = progress.print_styled(
                        piece.text(),
                        &if is_aside { Style::new().dim() } else { Style::new() },
                    );
                    ends_line = piece.text().ends_with('\n');
                    INTERRUPT.fetch_or(printed.is_err(), Ordering::Relaxed);
                }
            }
        }
        Update::Notice(Notice::Event(event)) => progress.follow(event),
        _ => {}
    });
    printed?;
    progress.print(if ends_line { "" } else { "\n" })?;
    report
}

pub fn summary(report: &Report) -> String {
    let Report { placement, profile, device, .. } = report;
    let reused = match report.reused_prompt_tokens {
        0 => String::new(),
        tokens => format!(" ({tokens} reused)"),
    };
    let mut lines = format!(
        "\n{} tokens at {:.2} a second, after {} of prompt{reused} in {:.1} s, on {} ({})\nweights: {} in VRAM, {} in RAM, {} on disk",
        report.token_ids.len(),
        report.tokens_per_second,
        report.prompt_ids.len(),
        report.first_token_seconds,
        device.name,
        device.backend,
        Size(placement.vram_bytes),
        Size(placement.ram_bytes),
        Size(placement.disk_bytes),
    );
    if report.draft.drafted_tokens > 0 {
        let drafter = report.draft.drafter;
        let tokens = report.tokens_per_pass;
        let accepted = 100.0 * report.acceptance_rate;
        lines += &format!(
            "\ndrafter {drafter}: {tokens:.2} tokens a pass, {accepted:.0}% of the drafted tokens accepted"
        );
    }
    if let (Some(hits), Some(in_vram)) = (report.expert_hit_rate, report.expert_vram_hit_rate) {
        lines +=
            &format!("\nexpert hit rate: {:.0}% in memory, {:.0}% in VRAM", 100.0 * hits, 100.0 * in_vram);
    }
    let seconds = report.total_seconds - report.load_seconds;
    let share = |part: f64| (100.0 * part / seconds).min(100.0);
    if report.device.backend == Api::Cpu {
        if placement.disk_bytes > 0 && report.passes > 0 {
            lines += &format!(
                "\nread {:.2} GB/s; waited for the disk {:.0}% of the time, and the CPU computed for {:.0}%",
                profile.read_bytes as f64 / seconds / 1e9,
                share(profile.stall_seconds),
                share(profile.cpu_seconds),
            );
        }
    } else if placement.ram_bytes + placement.disk_bytes > 0 && report.passes > 0 {
        let source = if profile.read_seconds > profile.upload_seconds && placement.disk_bytes > 0 {
            "the disk"
        } else {
            "the link"
        };
        lines += &format!(
            "\nstreamed {:.2} GB/s by the {} path; waited for {source} {:.0}% of the time, and the GPU computed for {:.0}%",
            profile.upload_bytes as f64 / seconds / 1e9,
            profile.upload.name(),
            share(profile.stall_seconds),
            share(profile.gpu_seconds),
        );
        if profile.cpu_bytes > 0 {
            lines += &format!(
                "\nthe CPU multiplied {:.2} GB/s, and computed for {:.0}% of the time",
                profile.cpu_bytes as f64 / seconds / 1e9,
                share(profile.cpu_seconds),
            );
        }
    }
    lines
}
