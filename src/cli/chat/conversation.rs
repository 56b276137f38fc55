//! The turns of a chat, and which of them the model still sees.

use std::sync::atomic::Ordering;

use console::Style;

use crate::{
    cli::{
        outcome::INTERRUPT,
        output::{self, Progress},
    },
    engine::{Encoded, Engine, Prompt, Report, Request, Update},
    error::{Error, Result},
    media::Media,
    scheduler::{FinishReason, Notice},
    text::{Message, Piece, Reply},
};

pub struct Chat {
    pub engine: Engine,
    pub usual: Request,
    /// As the flags set it.
    pub at_start: Request,
    pub system: Option<String>,
    pub hides_thinking: bool,
    /// For the next message.
    pub media: Vec<Media>,
    pub texts: Vec<String>,
    pub last: Option<Report>,
    turns: Vec<Message>,
    /// Those before it no longer fit the context, but are saved with the rest.
    first_seen: usize,
    /// The latest message, if it got no answer and so is not among the turns.
    unanswered: Option<Message>,
    /// Moves a fixed seed on, which would otherwise give the same answer again.
    retries: u64,
}

impl Chat {
    pub fn new(engine: Engine, usual: Request, system: Option<String>, hides_thinking: bool) -> Self {
        Self {
            engine,
            at_start: usual.clone(),
            usual,
            system,
            hides_thinking,
            media: Vec::new(),
            texts: Vec::new(),
            last: None,
            turns: Vec::new(),
            first_seen: 0,
            unanswered: None,
            retries: 0,
        }
    }

    pub fn restart(&mut self, turns: Vec<Message>) {
        self.turns = turns;
        (self.media, self.texts, self.last, self.first_seen, self.unanswered) = Default::default();
    }

    /// With the system message.
    pub fn messages_from(&self, first: usize) -> Vec<Message> {
        self.system.iter().map(Message::system).chain(self.turns[first..].iter().cloned()).collect()
    }

    pub fn say(&mut self, text: &str) -> Result<()> {
        let text = [vec![text.to_owned()], std::mem::take(&mut self.texts)].concat().join("\n\n");
        self.retries = 0;
        let message = Message::user(text).with_media(std::mem::take(&mut self.media));
        self.ask(message)
    }

    /// If no new answer comes, the old one stays.
    pub fn retry(&mut self) -> Result<()> {
        self.retries += 1;
        if let Some(message) = self.unanswered.take() {
            return self.ask(message);
        }
        let Some(place) = self.turns.iter().rposition(|message| message.role == "user") else {
            output::note("there is no message to answer again");
            return Ok(());
        };
        let old = self.turns.split_off(place);
        self.ask(old[0].clone())?;
        if self.unanswered.take().is_some() {
            self.turns.extend(old);
        }
        Ok(())
    }

    /// A message that cannot be answered leaves the conversation as it was.
    fn ask(&mut self, message: Message) -> Result<()> {
        let first_seen = self.first_seen;
        self.turns.push(message);
        let mut reply = Reply::default();
        let outcome = self.answer_within_memory(&mut reply);
        if outcome.is_ok() || reply != Reply::default() {
            self.turns.push(reply.into_message());
            self.unanswered = None;
        } else {
            self.unanswered = self.turns.pop();
            self.first_seen = first_seen;
        }
        match outcome {
            Ok(report) => {
                if report.finish_reason == FinishReason::Length {
                    output::note(match self.usual.max_tokens == Some(report.token_ids.len()) {
                        true => "the answer reached --max-tokens",
                        false => "the answer stopped at the end of the context",
                    });
                }
                self.last = Some(report);
            }
            Err(Error::Interrupted) => output::note("stopped"),
            Err(error) if error.is_about_the_request() => output::note(format_args!("error: {error}")),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The memory may be full before the model's context is.
    fn answer_within_memory(&mut self, reply: &mut Reply) -> Result<Report> {
        let mut context = self.engine.model.context as usize;
        loop {
            let (request, prompt) = self.fit_into(context)?;
            context = prompt.ids.len();
            match self.answer(&request, prompt, reply) {
                Err(error)
                    if error.is_lack_of_memory()
                        && *reply == Reply::default()
                        && !self.later_starts().is_empty() => {}
                outcome => return outcome,
            }
        }
    }

    /// Where else the model's view could begin: at a message of the user's.
    fn later_starts(&self) -> Vec<usize> {
        (self.first_seen + 1..self.turns.len()).filter(|&place| self.turns[place].role == "user").collect()
    }

    fn encode_from(&self, first: usize) -> Result<(Request, Encoded)> {
        let mut request = Request {
            prompt: Prompt::Chat(self.messages_from(first)),
            parts_reply: true,
            ..self.usual.clone()
        };
        request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(self.retries));
        let prompt = self.engine.add_pictures(&request, self.engine.model.encode_text(&request)?)?;
        Ok((request, prompt))
    }

    /// Leaves room for an answer. What remains must be computed anew, so it frees half the context at once.
    fn fit_into(&mut self, context: usize) -> Result<(Request, Encoded)> {
        let room = self.usual.max_tokens.unwrap_or(usize::MAX).min(context / 4).max(1);
        let starts = self.later_starts();
        match self.encode_from(self.first_seen) {
            Ok((_, prompt)) if prompt.ids.len() + room > context && !starts.is_empty() => {}
            Err(Error::PromptTooLong { .. }) if !starts.is_empty() => {}
            outcome => return outcome,
        }
        let is_too_long = |&first: &usize| {
            !self.encode_from(first).is_ok_and(|(_, prompt)| prompt.ids.len() <= context / 2)
        };
        let first = starts[starts[..starts.len() - 1].partition_point(is_too_long)];
        let encoded = self.encode_from(first)?;
        output::note(format_args!(
            "the context is full, so the model no longer sees the {first} oldest messages; /save still keeps them"
        ));
        self.first_seen = first;
        Ok(encoded)
    }

    fn answer(&mut self, request: &Request, prompt: Encoded, reply: &mut Reply) -> Result<Report> {
        let mut progress = Progress::new();
        let mut printed = Ok(());
        let report = self.engine.generate_updates(request, prompt, &mut |update| match update {
            Update::Notice(Notice::Pieces(pieces)) if printed.is_ok() => {
                printed = show(pieces, reply, self.hides_thinking, &mut progress);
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

fn show(pieces: Vec<Piece>, reply: &mut Reply, hides_thinking: bool, progress: &mut Progress) -> Result<()> {
    for piece in pieces {
        match &piece {
            Piece::Thinking(_) if hides_thinking => progress.show_text("thinking"),
            Piece::Thinking(text) => progress.print_styled(text, &Style::new().dim())?,
            Piece::Content(text)
                if reply.content.is_empty() && !reply.thinking.is_empty() && !hides_thinking =>
            {
                progress.print(&format!("\n\n{text}"))?;
            }
            Piece::Content(text) | Piece::Calls(_, text) => progress.print(text)?,
            Piece::Layout(_) => {}
        }
        reply.add(&piece);
    }
    Ok(())
}
