//! Flags to library calls, and printing. One file a command.

mod batch;
mod bench;
mod chat;
mod check;
mod compress;
mod devices;
mod flags;
mod input;
mod list;
mod outcome;
mod output;
mod perplexity;
mod plan;
mod prompt_flags;
mod pull;
mod render_template;
mod rm;
mod run;
mod serve;
mod show;
mod synthesize;
mod tokenize;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::outcome::{Failure, INTERRUPTED, Outcome, catch_interrupts};
use crate::error::Error;

const EXAMPLES: &str = "\
Examples:
  sluice run HuggingFaceTB/SmolLM2-135M-Instruct -p \"What is the capital of France?\"
  sluice run ./my-model --vram 3.5GiB -f prompt.txt
  sluice run unsloth/Qwen3-8B-GGUF:Q4_K_M \"Why is the sky blue?\"
  sluice plan unsloth/Meta-Llama-3.1-70B-Instruct-bnb-4bit
  sluice chat unsloth/Qwen3-8B-unsloth-bnb-4bit --no-think
  sluice serve ./my-model --port 8080
  sluice devices";

/// Runs language models far larger than the GPU's memory, on any vendor's GPU.
#[derive(Parser)]
#[command(name = "sluice", version, after_help = EXAMPLES)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
enum Command {
    /// Answer one prompt
    #[command(
        after_help = "Examples:\n  sluice run MODEL \"Why is the sky blue?\" -n 200\n  sluice run MODEL \"Sum this up\" < note.txt\n  sluice run MODEL --vram 3.5GiB --json < prompt.txt"
    )]
    Run(run::Args),
    /// Converse in the terminal
    #[command(after_help = "Example:\n  sluice chat MODEL --system \"Answer briefly.\" --no-think")]
    Chat(chat::Args),
    /// Answer HTTP requests in the APIs of OpenAI, Anthropic and ollama
    #[command(
        after_help = "Examples:\n  sluice serve\n  sluice serve MODEL\n  sluice serve MODEL --host 0.0.0.0 --api-key SECRET"
    )]
    Serve(serve::Args),
    /// Download a model into the Hugging Face cache, and print its folder
    #[command(after_help = "Example:\n  sluice pull HuggingFaceTB/SmolLM2-1.7B-Instruct")]
    Pull(pull::Args),
    /// List the downloads, compressed copies and caches, with their sizes
    #[command(visible_alias = "ls")]
    List(list::Args),
    /// Describe a model: its family, size, context and abilities
    Show(show::Args),
    /// Remove downloads or compressed copies
    #[command(after_help = "Example:\n  sluice rm Qwen3-8B-GGUF:Q8_0")]
    Rm(rm::Args),
    /// Write a quantized copy of a 16-bit model that stands alone
    #[command(after_help = "Example:\n  sluice compress HuggingFaceTB/SmolLM2-1.7B-Instruct -o smol-4bit")]
    Compress(compress::Args),
    /// Answer many prompts, sharing passes
    #[command(after_help = "Example:\n  sluice batch MODEL -i prompts.jsonl -o answers.jsonl -n 256")]
    Batch(batch::Args),
    /// Show where the weights will live and how fast it will be, without loading them
    #[command(
        after_help = "Examples:\n  sluice plan unsloth/Qwen3-8B-GGUF    # compares its quantizations\n  sluice plan MODEL --vram 3.5GiB --ram 12GiB -p 8000 --parallel 4"
    )]
    Plan(plan::Args),
    /// Score a text by how well a model predicts it
    Perplexity(perplexity::Args),
    /// Show the tokens of a prompt
    #[command(after_help = "Example:\n  sluice tokenize MODEL --raw -p \"Hello, world\"")]
    Tokenize(tokenize::Args),
    /// List the cards, with their memory and features
    Devices(devices::Args),
    /// Prove this card's kernels and upload paths right, and write a report
    Check(check::Args),
    /// Measure this machine
    #[command(subcommand)]
    Bench(bench::Command),
    /// Write a checkpoint of random weights at a real model's shapes
    Synthesize(synthesize::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(sluice completions bash)")]
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    RenderTemplate(render_template::Args),
}

fn print_completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut CommandLine::command(), "sluice", &mut script);
    Ok(output::print(String::from_utf8_lossy(&script))?)
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let command = CommandLine::parse().command;
    output::show_warnings();
    catch_interrupts();
    let outcome = match command {
        Command::Run(args) => run::run(args),
        Command::Chat(args) => chat::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::List(args) => list::run(&args),
        Command::Show(args) => show::run(&args),
        Command::Rm(args) => rm::run(&args),
        Command::Compress(args) => compress::run(&args),
        Command::Pull(args) => pull::run(&args),
        Command::Completions { shell } => print_completions(shell),
        Command::Perplexity(args) => perplexity::run(args),
        Command::Batch(args) => batch::run(&args),
        Command::Tokenize(args) => tokenize::run(args),
        Command::Plan(args) => plan::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Bench(command) => bench::run(command),
        Command::Devices(args) => devices::run(&args),
        Command::Synthesize(args) => synthesize::run(&args),
        Command::RenderTemplate(args) => render_template::run(&args),
    };
    let (status, message) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Error(Error::Interrupted)) => return INTERRUPTED.into(),
        Err(Failure::Error(error)) => (1, error.to_string()),
        Err(Failure::Usage(message)) => (2, message),
    };
    output::note(format_args!("error: {message}"));
    status.into()
}
