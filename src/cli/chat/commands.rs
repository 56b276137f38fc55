//! The chat's commands that need no answer from the model.

use std::path::{Path, PathBuf};

use super::{conversation::Chat, saved, settings};
use crate::{
    cli::{input, run::summary},
    error::{Error, Result},
    media::Media,
};

const HELP: &str = "\
/retry           answer the last message again
/clear           forget the conversation
/save FILE       write the conversation as JSON
/load FILE       go on with a saved conversation
/read FILE       add a text file to the next message
/image FILE      show an image with the next message; /video FILE shows a video
/system TEXT     set the system message; with no text, remove it
/set NAME VALUE  change a setting, such as temperature; /set alone lists them
/think WORD      on, off, a level such as low or high, hide or show
/stats           the last answer's speed, and the context in use
/exit            end the chat, as Ctrl-D does
Ctrl-C stops an answer. For several lines, paste them, end a line with \\ or Alt-Enter, or put them
between \"\"\" and \"\"\". Start a message with // to send one that starts with /.";

/// Gives what to tell the user. After an error, nothing has changed.
pub fn obey(chat: &mut Chat, name: &str, argument: &str) -> Result<String> {
    Ok(match (name, argument) {
        ("help" | "?", _) => HELP.into(),
        ("clear", "") => {
            chat.restart(Vec::new());
            "the conversation is forgotten".into()
        }
        ("system", text) => {
            chat.system = (!text.is_empty()).then(|| text.to_owned());
            format!("the system message is {}", if text.is_empty() { "removed" } else { "set" })
        }
        ("save" | "load" | "read" | "image" | "video", "") => {
            return Err(Error::InvalidInput(format!("name a file after /{name}")));
        }
        ("save", file) => {
            let messages = chat.messages_from(0);
            saved::write(&typed_path(file), &messages)?;
            format!("saved {} messages to {file}", messages.len())
        }
        ("load", file) => {
            let mut messages = saved::read(&typed_path(file))?;
            if messages.iter().any(|message| !message.media.is_empty()) {
                chat.engine.model.check_sees()?;
            }
            let count = messages.len();
            let has_system = messages.first().is_some_and(|first| first.role == "system");
            chat.system = has_system.then(|| messages.remove(0).content).or(chat.system.take());
            chat.restart(messages);
            format!("loaded {count} messages from {file}")
        }
        ("read", file) => {
            // Standard input is the chat's own.
            let path = if file == "-" { "./-".into() } else { typed_path(file) };
            let text = input::read_prompt(Some(&path), chat.engine.model.max_prompt_bytes())?;
            if text.trim().is_empty() {
                return Err(Error::InvalidInput(format!("{file} is empty")));
            }
            chat.texts.push(text);
            "the text goes with your next message".into()
        }
        (kind @ ("image" | "video"), file) => {
            chat.engine.model.check_sees()?;
            let path = typed_path(file);
            chat.media.push(if kind == "image" {
                Media::image_file(&path)
            } else {
                Media::video_file(&path)
            }?);
            format!("the {kind} goes with your next message")
        }
        ("set", "") => settings::list(&chat.usual, &chat.engine.model),
        ("set", words) => settings::set(&mut chat.usual, &chat.at_start, words)?,
        ("think", word @ ("hide" | "show")) => {
            chat.hides_thinking = word == "hide";
            format!("thinking is {}", if chat.hides_thinking { "hidden" } else { "shown" })
        }
        ("think", word) => settings::think(&mut chat.usual, &chat.engine.model, word)?,
        ("stats", "") => chat.last.as_ref().map_or("there is no answer yet".into(), |report| {
            let used = report.prompt_ids.len() + report.token_ids.len();
            format!(
                "{}\ncontext: {used} of {} tokens",
                summary(report).trim_start(),
                chat.engine.model.context
            )
        }),
        ("clear" | "stats" | "retry" | "exit", _) => format!("/{name} takes nothing after it"),
        _ => format!("that is no command; these are:\n{HELP}"),
    })
}

/// A file that is dropped on a terminal comes in quotes, or with its spaces escaped.
fn typed_path(typed: &str) -> PathBuf {
    let unquoted = typed.trim_matches(['"', '\'']).replace("\\ ", " ");
    match (unquoted.strip_prefix("~/"), std::env::home_dir()) {
        _ if Path::new(typed).exists() => typed.into(),
        (Some(rest), Some(home)) => home.join(rest),
        _ => unquoted.into(),
    }
}
