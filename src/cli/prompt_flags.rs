//! The flags that say how a text becomes a prompt.

use clap::Args;
use serde_json::{Map, Value};

use super::outcome::{Failure, Outcome};
use crate::{
    engine::Prompt,
    media::Media,
    text::{Message, Tokenizer},
};

fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|cause| format!("expected a JSON object, like {{\"name\": true}} ({cause})"))
}

#[derive(Args)]
pub struct PromptFlags {
    /// Continue the text as it is, with no chat template and with control tokens parsed
    #[arg(long, conflicts_with_all = ["system", "no_think", "reasoning_effort", "chat_template_kwargs"])]
    pub raw: bool,
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Ask a reasoning model to answer without thinking first
    #[arg(long)]
    no_think: bool,
    /// How long a reasoning model should think, in its template's words, such as low or medium
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// More variables for the chat template
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

impl PromptFlags {
    /// For the chat template.
    pub fn variables(&self) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.clone().unwrap_or_default();
        variables.extend(self.thinking().map(|(_, name, value)| (name.to_owned(), value)));
        variables
    }

    /// Each flag that was given, with the template variable that it sets.
    fn thinking(&self) -> impl Iterator<Item = (&'static str, &'static str, Value)> {
        let effort = self
            .reasoning_effort
            .clone()
            .map(|level| ("--reasoning-effort", "reasoning_effort", level.into()));
        self.no_think.then(|| ("--no-think", "enable_thinking", false.into())).into_iter().chain(effort)
    }

    /// Says which flags this model's template cannot honour.
    pub fn check_against(&self, tokenizer: &Tokenizer) -> Outcome {
        if self.system.is_some() && !tokenizer.has_chat_template() {
            return Err(Failure::Usage(
                "this model has no chat template, so it takes no --system; put the text in the prompt".into(),
            ));
        }
        for (flag, ..) in self.thinking().filter(|(_, name, _)| !tokenizer.template_reads(name)) {
            tracing::warn!("{flag} does nothing, because this model's chat template has no such switch");
        }
        Ok(())
    }

    pub fn prompt(&self, tokenizer: &Tokenizer, text: String, media: Vec<Media>) -> Prompt {
        if media.is_empty() && (self.raw || !tokenizer.has_chat_template()) {
            return Prompt::Raw(text);
        }
        Prompt::Chat(
            self.system.iter().map(Message::system).chain([Message::user(text).with_media(media)]).collect(),
        )
    }
}
