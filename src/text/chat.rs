//! Writes a conversation with one of a model's chat templates, and leaves none of it out.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    guard::{Guard, is_word},
    history::{self, REPAIRS, calls_of, surround},
    message::{Message, Variables},
    reply::{History, ReplyFormat, ReplyStart},
    template::{Template, is_blank, to_json},
};
use crate::{
    error::{Error, Result},
    size::{MIB, Size},
};

/// As in transformers: the last message is continued, and no new turn opens.
pub const CONTINUE: &str = "continue_final_message";
/// Some templates look for these very words.
const CONTINUATION_TAG: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
/// Digits, which no change of case or quoting alters. A number follows it.
const TRACER: &str = "7305918264";
/// Text that the template leaves out, such as earlier thinking, must be guarded all the same.
const MAX_UNUSED_BYTES: u64 = 4 * MIB;

pub struct Chat {
    pub template: Template,
    pub format: ReplyFormat,
    guard: Guard,
    /// `bos_token` and its like.
    named_tokens: Variables,
    /// The roles whose content the template takes as a list of parts.
    roles_with_parts: Vec<&'static str>,
    /// GLM-4's first template and Phi-4-mini's want the tools in a message.
    has_tools_in_message: bool,
}

/// A conversation, written but not yet encoded.
pub struct Written {
    pub text: String,
    pub start: ReplyStart,
    /// The model thinks, and the prompt has not closed its thinking for it.
    pub may_think: bool,
    conversation: Variables,
}

impl Chat {
    pub fn new(source: &str, vocabulary: &tokenizers::Tokenizer, named_tokens: &Variables) -> Result<Self> {
        let format = ReplyFormat::of(source);
        let mut chat = Self {
            template: Template::new(source)?,
            format,
            guard: Guard::new(vocabulary, source)?,
            named_tokens: named_tokens.clone(),
            roles_with_parts: Vec::new(),
            has_tools_in_message: (format.history == History::Metadata || source.contains("<|/tool|>"))
                && source.contains("['tools']"),
        };
        let roles = ["system", "user", "assistant", "tool"].into_iter();
        chat.roles_with_parts = roles.filter(|role| chat.takes_parts(role)).collect();
        Ok(chat)
    }

    pub fn thinks(&self) -> bool {
        self.format.has_headers || self.template.mentions(self.format.thinking[1])
    }

    pub fn takes_tools(&self) -> bool {
        self.has_tools_in_message || self.template.reads("tools")
    }

    fn takes_parts(&self, role: &str) -> bool {
        let parts =
            ["1", "2"].map(|number| json!({"type": "text", "text": format!("{TRACER}{number}"), "QQ": 0}));
        let tried = json!({"role": role, "content": parts, "tool_call_id": "123456789"});
        let question = json!({"role": "user", "content": "?"});
        let messages = match role {
            "user" => json!([tried]),
            "system" => json!([tried, question]),
            _ => json!([question, tried]),
        };
        // A template that prints the list itself shows the odd field too.
        let text = self.render(Variables::from_iter([("messages".into(), messages)]));
        text.is_ok_and(|text| text.matches(TRACER).count() == 2 && !text.contains("QQ"))
    }

    /// What follows an answer when the user speaks again.
    pub fn text_after_answer(&self) -> Option<String> {
        let turn = |role, content| json!({"role": role, "content": content});
        let messages = json!([turn("user", "?"), turn("assistant", TRACER), turn("user", "?")]);
        let text = self.render(Variables::from_iter([("messages".into(), messages)])).ok()?;
        Some(text.split_once(TRACER)?.1.to_owned())
    }

    /// The conversation exactly as it is given, up to the start of the answer.
    pub fn render(&self, conversation: Variables) -> Result<String> {
        let mut all = self.named_tokens.clone();
        all.extend(conversation);
        if all.get(CONTINUE) != Some(&true.into()) {
            return self.template.render(all);
        }
        let last = all.get_mut("messages").and_then(|messages| messages.as_array_mut()?.last_mut());
        let content = &mut last.ok_or_else(|| not_continued("there is none"))?["content"];
        let text = match content {
            Value::Array(parts) => parts.iter_mut().rev().find_map(|part| part.get_mut("text")),
            text => Some(text),
        };
        let Some(Value::String(text)) = text else { return Err(not_continued("it has no text")) };
        *text += CONTINUATION_TAG;
        all.insert("add_generation_prompt".into(), false.into());
        let mut text = self.template.render(all)?;
        let end = text
            .rfind(CONTINUATION_TAG.trim_end())
            .ok_or_else(|| not_continued("the chat template leaves it out"))?;
        // A template that trimmed the tag would have trimmed the message.
        let is_trimmed = !text[end..].starts_with(CONTINUATION_TAG);
        text.truncate(if is_trimmed { text[..end].trim_end_matches(is_blank).len() } else { end });
        Ok(text)
    }

    pub fn write(&self, messages: &[Message], variables: &Variables) -> Result<Written> {
        // Templates build control tokens from roles, so a role cannot be guarded as content is.
        if let Some(Message { role, .. }) = messages.iter().find(|message| !is_word(&message.role)) {
            return Err(Error::InvalidInput(format!(
                "{role:?} is not a role; use system, user or assistant"
            )));
        }
        let is_continued = variables.get(CONTINUE) == Some(&true.into());
        let has_calls =
            |last: &Message| last.fields.get("tool_calls").is_some_and(|calls| calls[0].is_object());
        if is_continued && messages.last().is_some_and(has_calls) {
            return Err(not_continued("it ends in a tool call"));
        }
        let given = messages
            .iter()
            .map(|message| message.for_template(self.roles_with_parts.contains(&&*message.role)));
        let given = history::in_form(given.collect(), self.format.history)?;
        let is_used = |name: &str| self.template.mentions(name) || name == CONTINUE;
        let used = variables.iter().filter(|(name, _)| is_used(name));
        let mut conversation = Variables::from_iter(used.map(|(name, value)| (name.clone(), value.clone())));
        let mut turns = self.whole_form(given, &conversation)?;
        self.keep_empty_results(&mut turns, &conversation);
        if let Some(tools) = variables.get("tools").filter(|_| self.has_tools_in_message) {
            let has_own_turn = self.format.history == History::Metadata;
            if has_own_turn || turns.first().is_none_or(|turn| turn["role"] != "system") {
                turns.insert(0, json!({"role": "system", "content": ""}));
            }
            turns[0]["tools"] = if has_own_turn { tools.clone() } else { to_json(tools)?.into() };
        }
        conversation.insert("messages".into(), turns.into());
        let text = self.render(conversation.clone())?;

        let [opening, closing] = self.format.thinking;
        let is_thinking = match messages.last().filter(|_| is_continued) {
            Some(last) => last.content.trim_start().starts_with(opening) && !last.content.contains(closing),
            None => text.trim_end().ends_with(opening),
        };
        let may_think = self.thinks() && !text.trim_end().ends_with(closing);
        Ok(Written { text, start: ReplyStart { is_thinking, is_continued }, may_think, conversation })
    }

    /// Only the template can write control tokens.
    pub fn encode(&self, vocabulary: &tokenizers::Tokenizer, written: &Written) -> Result<Vec<u32>> {
        let given_bytes: usize = written.conversation.values().map(text_bytes).sum();
        if given_bytes.saturating_sub(written.text.len()) as u64 > MAX_UNUSED_BYTES {
            return Err(Error::InvalidInput(format!(
                "the conversation holds more than {} of text that the chat template does not use; leave that out",
                Size(MAX_UNUSED_BYTES)
            )));
        }
        self.guard.encode(vocabulary, &written.text, &written.conversation, |all| self.render(all))
    }

    fn render_with(&self, messages: Vec<Value>, variables: &Variables) -> Result<String> {
        let mut conversation = variables.clone();
        conversation.insert("messages".into(), messages.into());
        self.render(conversation)
    }

    /// Many commands print nothing, and some templates skip a turn with no text.
    fn keep_empty_results(&self, turns: &mut [Value], variables: &Variables) {
        let is_empty = |turn: &Value| history::is_result(turn) && turn["content"] == "";
        if !turns.iter().any(is_empty) {
            return;
        }
        let others = turns.iter().filter(|turn| !is_empty(turn)).cloned().collect();
        if self.render_with(others, variables).ok() == self.render_with(turns.to_vec(), variables).ok() {
            turns.iter_mut().filter(|turn| is_empty(turn)).for_each(|turn| turn["content"] = " ".into());
        }
    }

    /// The messages with the fewest repairs that the template writes in full.
    fn whole_form(&self, given: Vec<Value>, variables: &Variables) -> Result<Vec<Value>> {
        let complaint = match self.first_missing(&given, variables) {
            Ok(None) => return Ok(given),
            Ok(Some(place)) => Error::Template(format!(
                "it leaves out a message in the role {}, so the model would never see it; send that text in another role",
                given[place]["role"]
            )),
            Err(error) => error,
        };
        let repairs = Vec::from_iter(REPAIRS.into_iter().filter(|repair| repair(&given).is_some()));
        let mut subsets = Vec::from_iter(1..1u32 << repairs.len());
        subsets.sort_by_key(|subset| subset.count_ones());
        for subset in subsets {
            let mut chosen = (0..).zip(&repairs).filter(|(bit, _)| subset >> bit & 1 == 1);
            if let Some(repaired) = chosen.try_fold(given.clone(), |messages, (_, repair)| repair(&messages))
                && matches!(self.first_missing(&repaired, variables), Ok(None))
            {
                return Ok(repaired);
            }
        }
        Err(complaint)
    }

    /// Renders the messages with a number in each text and call, to find one that does not show.
    /// Templates may drop the text beside a call, and trim either end of any text.
    fn first_missing(&self, messages: &[Value], variables: &Variables) -> Result<Option<usize>> {
        let mut traced = messages.to_vec();
        let mut owners = Vec::new();
        for (place, message) in traced.iter_mut().enumerate() {
            let mut tracer = || {
                owners.push(place);
                format!("{TRACER}{:07}", owners.len() - 1)
            };
            if !calls_of(message).is_empty() {
                let calls = message["tool_calls"].as_array_mut().into_iter().flatten();
                for call in calls.filter(|call| call.pointer("/function/name").is_some()) {
                    call["function"]["name"] = tracer().into();
                    if self.format.history == History::NamedIds {
                        call["id"] = call["function"]["name"].clone();
                    }
                }
            } else if message["content"] != "" || history::is_result(message) {
                let tracer = tracer();
                surround(message, &tracer, &tracer);
            }
        }
        let render = |messages| self.render_with(messages, variables);
        // A template that objects only to the numbers cannot be checked.
        let Ok(text) = render(traced) else { return render(messages.to_vec()).map(|_| None) };
        let shown = text.split(TRACER).skip(1).filter_map(|rest| rest.get(..7)?.parse::<usize>().ok());
        let shown = BTreeSet::from_iter(shown);
        Ok((0..owners.len()).find(|number| !shown.contains(number)).map(|number| owners[number]))
    }
}

fn not_continued(why: &str) -> Error {
    Error::InvalidInput(format!("the last message cannot be continued, since {why}"))
}

/// Thinking counts once, though it stands under several names.
fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => {
            let is_copy = |name: &str, value| {
                ["thinking", "reasoning"].contains(&name) && fields.get("reasoning_content") == Some(value)
            };
            let own = fields.iter().filter(|(name, value)| !is_copy(name, value));
            own.map(|(name, value)| name.len() + text_bytes(value)).sum()
        }
        _ => 0,
    }
}
