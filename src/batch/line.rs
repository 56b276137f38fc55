//! One line on its way: from its fields to a request, and from the engine's updates to its result.

use serde_json::{Map, Value, json};

use super::input::{Fields, Line};
use crate::{
    engine::{Model, Report},
    question::{Defaults, Endpoint, Form, Question, Refusal, answers},
    scheduler::Choice,
    text::Reply,
};

/// A line takes what the server takes, and `system`. Its `prompt` is the user's message, unless it `is_raw`.
pub fn read_question(mut fields: Fields, defaults: Defaults, is_raw: bool) -> Result<Question, Refusal> {
    let own_system = fields.shift_remove("system");
    let own_system = own_system
        .as_ref()
        .map(|text| text.as_str().ok_or(Refusal::invalid("system", "must be a string")))
        .transpose()?;
    if fields.contains_key("prompt") && (is_raw || !defaults.model.tokenizer.has_chat_template()) {
        if own_system.is_some() {
            return Err(Refusal::unsupported("system", "a raw prompt has no place for it"));
        }
        return Question::read(Endpoint::Text, fields, defaults);
    }
    if let Some(prompt) = fields.shift_remove("prompt") {
        let text = prompt.get(0).unwrap_or(&prompt);
        fields.insert("messages".into(), json!([{"role": "user", "content": text}]));
    }
    if let (Some(text), Some(Value::Array(messages))) = (own_system, fields.get_mut("messages")) {
        messages.insert(0, json!({"role": "system", "content": text}));
    }
    Question::read(Endpoint::Chat, fields, defaults)
}

pub struct Running {
    pub line: Line,
    pub form: Form,
    pub reply: Reply,
    pub choices: Vec<Choice>,
}

impl Running {
    pub fn answer(&self, model: &Model, report: &Report) -> Map<String, Value> {
        let mut answer = Map::new();
        answer.insert("text".into(), json!(report.text));
        answer.insert("content".into(), json!(report.content));
        answer.insert("reasoning_content".into(), json!(report.reasoning_content));
        answer.insert("token_ids".into(), json!(report.token_ids));
        answer.insert("finish_reason".into(), json!(report.finish_reason));
        if !self.reply.calls.is_empty() {
            let calls = self.reply.calls.iter().take(self.form.most_calls).enumerate();
            let calls = calls.map(|(index, call)| answers::call(&self.line.digest, index, call));
            answer.insert("tool_calls".into(), calls.collect());
        }
        if self.form.has_logprobs {
            answer.insert("logprobs".into(), answers::logprobs(model, &self.choices));
        }
        answer
    }
}
