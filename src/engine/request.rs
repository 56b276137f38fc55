//! What to generate.

use serde_json::{Map, Value};

use crate::{
    media::Media,
    sampling::Sampling,
    text::{Constraint, Message},
};

#[derive(Clone, Debug)]
pub enum Prompt {
    Raw(String),
    Chat(Vec<Message>),
    Tokens(Vec<u32>),
}

/// A prompt, and how to answer it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub(crate) prompt: Prompt,
    /// By default, generation runs to an end token or a full context.
    pub max_tokens: Option<usize>,
    /// The answer ends before the first of these.
    pub stop: Vec<String>,
    /// Goes on past end tokens.
    pub ignore_eos: bool,
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// More variables for the chat template, such as `enable_thinking`.
    pub template_variables: Map<String, Value>,
    /// Reports each token as it is drawn, with so many of the most probable ones.
    pub(crate) alternatives: Option<usize>,
    /// Stop strings apply to the content of a chat answer alone, and not to its thinking or calls.
    pub(crate) parts_reply: bool,
    pub(crate) constraint: Constraint,
    /// Is added to these tokens' logits.
    pub(crate) logit_bias: Vec<(u32, f32)>,
    /// Asks for the prompt's embedding, and no answer.
    pub(crate) embeds: bool,
    /// Its prompt may then be longer than the context.
    pub(crate) is_only_counted: bool,
}

impl Request {
    /// A conversation, in the model's chat template. Text in a message never becomes a control token.
    pub fn chat(messages: Vec<Message>) -> Self {
        Self::new(Prompt::Chat(messages))
    }

    /// Text to continue, with no template. Control tokens in it are parsed.
    pub fn raw(text: impl Into<String>) -> Self {
        Self::new(Prompt::Raw(text.into()))
    }

    /// Holds the answer's [`content`](crate::Report::content) to a JSON schema. Thinking stays free.
    #[must_use]
    pub fn with_schema(mut self, schema: Value) -> Self {
        self.constraint.schema = Some(schema);
        self
    }

    /// Offers tools in a chat, each in OpenAI's form: `{"type": "function", "function": {"name": ...}}`.
    /// The model's calls come back in [`Report::tool_calls`](crate::Report::tool_calls).
    #[must_use]
    pub fn with_tools(mut self, tools: Vec<Value>) -> Self {
        if !tools.is_empty() {
            self.template_variables.insert("tools".into(), tools.into());
            self.parts_reply = true;
        }
        self
    }

    /// Those that the model is shown, and so may call.
    pub(crate) fn tools(&self) -> &[Value] {
        self.template_variables.get("tools").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn media(&self) -> Vec<&Media> {
        let Prompt::Chat(messages) = &self.prompt else { return Vec::new() };
        messages.iter().flat_map(|message| &message.media).map(|(_, media)| media).collect()
    }

    pub(crate) fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            max_tokens: None,
            stop: Vec::new(),
            ignore_eos: false,
            sampling: Sampling::default(),
            template_variables: Map::new(),
            alternatives: None,
            parts_reply: false,
            constraint: Constraint::default(),
            logit_bias: Vec::new(),
            embeds: false,
            is_only_counted: false,
        }
    }
}
