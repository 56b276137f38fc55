//! `sluice chat`: a conversation in the terminal.

mod commands;
mod conversation;
mod editor;
mod saved;
mod settings;

use std::{sync::atomic::Ordering, time::Instant};

use self::{conversation::Chat, editor::Editor};
use super::{
    flags::{AnswerFlags, ModelFlags, PromptCacheFlags, ThinkingFlags},
    outcome::{Failure, INTERRUPT, Outcome},
    output,
};
use crate::{
    engine::{Engine, Model, Options},
    error::Error,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    thinking: ThinkingFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    prompt_cache: PromptCacheFlags,
}

pub fn run(args: &Args) -> Outcome {
    if args.answer.template.raw {
        return Err(Failure::Usage("a chat needs the chat template; use --raw with `sluice run`".into()));
    }
    let start = Instant::now();
    let usual = args.answer.request()?;
    let options =
        Options { reuse_prefixes: true, prompt_cache: args.prompt_cache.choice(), ..args.model.options() };
    let model = Model::locate(&args.model.model, &options)?;
    if !model.tokenizer.has_chat_template() {
        return Err(Error::Template("this model has none; continue a text with `sluice run`".into()).into());
    }
    args.answer.template.check_against(&model.tokenizer)?;
    let mut engine = Engine::load(model, &output::open_device(&options.device_choice())?, &options, start)?;
    engine.prepare(1, 1)?;
    output::note(format_args!("{} on {}; /? lists the commands", args.model.model, engine.device().name));
    let mut chat = Chat::new(engine, usual, args.answer.template.system.clone(), args.thinking.hide_thinking);
    let mut editor = Editor::new()?;
    while let Some(line) = editor.read()? {
        INTERRUPT.store(false, Ordering::Relaxed);
        match command_of(&line) {
            Some(("exit" | "quit" | "bye", "")) => break,
            Some(("retry", "")) => chat.retry()?,
            Some((name, argument)) => output::note(
                commands::obey(&mut chat, name, argument).unwrap_or_else(|error| format!("error: {error}")),
            ),
            None => chat.say(line.strip_prefix('/').filter(|rest| rest.starts_with('/')).unwrap_or(&line))?,
        }
    }
    Ok(())
}

/// A line that starts with a path, like /etc/hosts, is no command.
fn command_of(line: &str) -> Option<(&str, &str)> {
    let rest = line.strip_prefix('/')?;
    let (name, argument) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    (name == "?" || !name.is_empty() && name.chars().all(char::is_alphabetic))
        .then_some((name, argument.trim()))
}
