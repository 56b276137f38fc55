//! `sluice tokenize`: the tokens of a prompt, without any weights.

use std::path::PathBuf;

use super::{flags::HubFlags, input, outcome::Outcome, output, prompt_flags::PromptFlags};
use crate::engine::{self, Prompt};

const MAX_TEXT_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file or a Hugging Face id; it needs only a vocabulary
    model: String,
    /// The text [default: standard input]
    #[arg(value_name = "PROMPT", conflicts_with_all = ["prompt", "file"])]
    question: Option<String>,
    /// The text, which may be empty
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "file")]
    prompt: Option<String>,
    /// A file that holds the text
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Add no start token
    #[arg(long)]
    no_bos: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    template: PromptFlags,
    #[command(flatten)]
    hub: HubFlags,
}

pub fn run(args: Args) -> Outcome {
    let tokenizer = engine::open_tokenizer(&args.model, &args.hub.options())?;
    args.template.check_against(&tokenizer)?;
    let text = match args.prompt.or(args.question) {
        Some(text) => text,
        None => input::read_prompt(args.file.as_deref(), MAX_TEXT_BYTES)?,
    };
    let ids = match args.template.prompt(&tokenizer, text, Vec::new()) {
        Prompt::Tokens(ids) => ids,
        Prompt::Raw(text) if args.no_bos => tokenizer.encode_piece(&text)?,
        Prompt::Raw(text) => tokenizer.encode_prompt(&text)?,
        Prompt::Chat(messages) => {
            let ids = tokenizer.encode_chat(&messages, &args.template.variables())?.ids;
            let start = if args.no_bos { tokenizer.encode_raw("")? } else { Vec::new() };
            ids.strip_prefix(&start[..]).unwrap_or(&ids).to_vec()
        }
    };
    if args.json {
        return Ok(output::print_json(&serde_json::json!({"token_ids": ids}))?);
    }
    let line = |&id: &u32| format!("{id:>7} {:?}\n", String::from_utf8_lossy(&tokenizer.token_bytes(id)));
    Ok(output::print(String::from_iter(ids.iter().map(line)))?)
}
