//! `sluice chat`: a conversation in the terminal.

mod editor;

use std::{path::Path, sync::atomic::Ordering, time::Instant};

use console::Style;

use self::editor::Editor;
use super::{
    flags::{AnswerFlags, ModelFlags, PromptCacheFlags},
    outcome::{Failure, INTERRUPT, Outcome},
    output::{self, Progress},
    run::summary,
};
use crate::{
    engine::{Engine, Model, Options, Prompt, Report, Request, Update},
    error::{Error, Result},
    media::Media,
    scheduler::FinishReason,
    scheduler::Notice,
    text::{Message, Piece, Reply},
};

const HELP: &str = "\
/clear        forget the conversation
/system TEXT  set the system message; with no text, remove it
/image FILE   show an image with the next message; /video FILE shows a video
/stats        the last answer's speed, and the context in use
/exit         end the chat, as Ctrl-D does
Ctrl-C stops an answer. For several lines, paste them, end a line with \\ or Alt-Enter, or put them
between \"\"\" and \"\"\". Start a message with // to send one that starts with /.";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    prompt_cache: PromptCacheFlags,
}

struct Chat {
    engine: Engine,
    usual: Request,
    system: Option<String>,
    turns: Vec<Message>,
    /// For the next message.
    media: Vec<Media>,
    last: Option<Report>,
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
    output::note(format_args!("{} on {}; /help lists the commands", args.model.model, engine.device().name));

    let mut chat = Chat {
        engine,
        usual,
        system: args.answer.template.system.clone(),
        turns: Vec::new(),
        media: Vec::new(),
        last: None,
    };
    let mut editor = Editor::new()?;
    while let Some(line) = editor.read()? {
        INTERRUPT.store(false, Ordering::Relaxed);
        match command_of(&line) {
            Some(("exit" | "quit" | "bye", "")) => break,
            Some((name, argument)) => chat.command(name, argument),
            None => {
                chat.turn(line.strip_prefix('/').filter(|rest| rest.starts_with('/')).unwrap_or(&line))?
            }
        }
    }
    Ok(())
}

/// A line that starts with a path, like /etc/hosts, is no command.
fn command_of(line: &str) -> Option<(&str, &str)> {
    let rest = line.strip_prefix('/')?;
    let (name, argument) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    (!name.is_empty() && name.chars().all(char::is_alphabetic)).then_some((name, argument.trim()))
}

impl Chat {
    fn command(&mut self, name: &str, argument: &str) {
        output::note(match (name, argument, &self.last) {
            ("clear", "", _) => {
                (self.turns, self.media, self.last) = Default::default();
                "the conversation is forgotten".into()
            }
            ("system", text, _) => {
                self.system = (!text.is_empty()).then(|| text.to_owned());
                format!("the system message is {}", if text.is_empty() { "removed" } else { "set" })
            }
            (kind @ ("image" | "video"), file, _) if !file.is_empty() => match self.attach(kind, file) {
                Ok(()) => format!("the {kind} goes with your next message"),
                Err(error) => format!("error: {error}"),
            },
            ("stats", "", Some(report)) => format!(
                "{}\ncontext: {} of {} tokens",
                summary(report).trim_start(),
                report.prompt_ids.len() + report.token_ids.len(),
                self.engine.model.context
            ),
            ("stats", "", None) => "there is no answer yet".into(),
            ("help", ..) => HELP.into(),
            _ => format!("that is no command; these are:\n{HELP}"),
        });
    }

    /// A file that is dropped on a terminal comes in quotes, or with its spaces escaped.
    fn attach(&mut self, kind: &str, typed: &str) -> Result<()> {
        self.engine.model.check_sees()?;
        let unquoted = typed.trim_matches(['"', '\'']).replace("\\ ", " ");
        let path = match (unquoted.strip_prefix("~/"), std::env::home_dir()) {
            _ if Path::new(typed).exists() => typed.into(),
            (Some(rest), Some(home)) => home.join(rest),
            _ => unquoted.into(),
        };
        self.media.push(if kind == "image" { Media::image_file(&path) } else { Media::video_file(&path) }?);
        Ok(())
    }

    /// A message that cannot be answered leaves the conversation as it was.
    fn turn(&mut self, text: &str) -> Result<()> {
        let message = Message::user(text).with_media(std::mem::take(&mut self.media));
        let earlier = self.system.iter().map(Message::system).chain(self.turns.iter().cloned());
        let prompt = Prompt::Chat(earlier.chain([message.clone()]).collect());
        let mut reply = Reply::default();
        let outcome = self.answer(&Request { prompt, parts_reply: true, ..self.usual.clone() }, &mut reply);
        if outcome.is_ok() || reply != Reply::default() {
            self.turns.extend([message, reply.into_message()]);
        }
        let is_full = "the context is full; /clear starts a new conversation";
        match outcome {
            Ok(report) => {
                if report.finish_reason == FinishReason::Length {
                    let is_limit = self.usual.max_tokens == Some(report.token_ids.len());
                    output::note(if is_limit { "the answer reached --max-tokens" } else { is_full });
                }
                self.last = Some(report);
            }
            Err(Error::Interrupted) => output::note("stopped"),
            Err(error @ Error::PromptTooLong { .. }) => output::note(format_args!("{is_full} ({error})")),
            Err(error) if error.is_about_the_request() => output::note(format_args!("error: {error}")),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn answer(&mut self, request: &Request, reply: &mut Reply) -> Result<Report> {
        let prompt = self.engine.add_pictures(request, self.engine.model.encode_text(request)?)?;
        let mut progress = Progress::new();
        let mut printed = Ok(());
        let report = self.engine.generate_updates(request, prompt, &mut |update| match update {
            Update::Notice(Notice::Pieces(pieces)) if printed.is_ok() => {
                printed = show(pieces, reply, &mut progress);
                INTERRUPT.fetch_or(printed.is_err(), Ordering::Relaxed);
            }
            Update::Notice(Notice::Event(event)) => progress.follow(event),
            _ => {}
        });
        printed?;
        progress.print("\n\n")?;
        report
    }
}

fn show(pieces: Vec<Piece>, reply: &mut Reply, progress: &mut Progress) -> Result<()> {
    for piece in pieces {
        match &piece {
            Piece::Thinking(text) => progress.print_styled(text, &Style::new().dim())?,
            Piece::Content(text) if reply.content.is_empty() && !reply.thinking.is_empty() => {
                progress.print(&format!("\n\n{text}"))?;
            }
            Piece::Content(text) | Piece::Calls(_, text) => progress.print(text)?,
            Piece::Layout(_) => {}
        }
        reply.add(&piece);
    }
    Ok(())
}
