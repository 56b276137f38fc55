//! Writes an answer as OpenAI's objects: chunk by chunk, or whole at the end.

use std::{hash::BuildHasher, sync::Arc};

use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::state::Server;
use crate::{
    engine::{Model, Report},
    question::{Endpoint, Form, answers},
    scheduler::{Choice, FinishReason},
    text::{Piece, Reply, ToolCall},
};

pub struct Transcript {
    form: Form,
    model: Arc<Model>,
    model_name: String,
    id: String,
    created: i64,
    reply: Reply,
    /// Those that are not sent yet.
    choices: Vec<Choice>,
    /// The characters of the tokens that are.
    text_offset: usize,
    _place: Arc<OwnedSemaphorePermit>,
}

impl Transcript {
    pub fn new(server: &Server, form: Form, place: Arc<OwnedSemaphorePermit>) -> Self {
        Self {
            form,
            model: server.model.clone(),
            model_name: server.settings.model_name.clone(),
            id: format!("{:016x}", std::hash::RandomState::new().hash_one(0)),
            created: jiff::Timestamp::now().as_second(),
            reply: Reply::default(),
            choices: Vec::new(),
            text_offset: 0,
            _place: place,
        }
    }

    pub fn streams(&self) -> bool {
        self.form.streams
    }

    fn is_chat(&self) -> bool {
        self.form.endpoint == Endpoint::Chat
    }

    pub fn opening(&self) -> Vec<Value> {
        let choice =
            json!({"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": null});
        Vec::from_iter((self.is_chat() && self.streams()).then(|| self.envelope(vec![choice])))
    }

    pub fn add_choices(&mut self, choices: Vec<Choice>) {
        self.choices.extend(choices);
    }

    /// Gives the chunks to send, if the answer is streamed.
    pub fn add_pieces(&mut self, pieces: Vec<Piece>) -> Vec<Value> {
        let mut chunks = Vec::new();
        for mut piece in pieces {
            let earlier_calls = self.reply.calls.len();
            if let Piece::Calls(calls, _) = &mut piece {
                calls.truncate(self.form.most_calls - earlier_calls);
            }
            let delta = match &piece {
                Piece::Thinking(text) => json!({"reasoning_content": text}),
                Piece::Content(text) => json!({"content": text}),
                Piece::Calls(calls, _) if !calls.is_empty() => {
                    let calls = (earlier_calls..).zip(calls).map(|(index, call)| {
                        let mut call = self.call(index, call);
                        call["index"] = index.into();
                        call
                    });
                    json!({"tool_calls": Value::from_iter(calls)})
                }
                Piece::Calls(..) | Piece::Layout(_) => continue,
            };
            self.reply.add(&piece);
            chunks.extend(self.streams().then(|| self.with_one_choice(delta, Value::Null)));
        }
        chunks
    }

    /// Gives the last chunks, or the whole answer.
    pub fn finish(&mut self, report: &Report) -> Vec<Value> {
        let mut objects = Vec::new();
        let reason = match report.finish_reason {
            FinishReason::Stop if !self.reply.calls.is_empty() => json!("tool_calls"),
            other => json!(other),
        };
        let message = if self.streams() { json!({}) } else { self.message() };
        let mut last = self.with_one_choice(message, reason);
        last["timings"] = timings(report);
        if self.streams() && self.form.streams_usage {
            objects.push(std::mem::replace(&mut last, self.envelope(Vec::new())));
            last["timings"] = timings(report);
        }
        if !self.streams() || self.form.streams_usage {
            last["usage"] = usage(report);
        }
        objects.push(last);
        objects
    }

    fn message(&self) -> Value {
        let Reply { thinking, content, calls } = &self.reply;
        let content = (!content.is_empty() || calls.is_empty()).then_some(content);
        let mut message = json!({"role": "assistant", "content": content});
        if !thinking.is_empty() {
            message["reasoning_content"] = json!(thinking);
        }
        if !calls.is_empty() {
            message["tool_calls"] =
                calls.iter().enumerate().map(|(index, call)| self.call(index, call)).collect();
        }
        message
    }

    fn call(&self, index: usize, call: &ToolCall) -> Value {
        answers::call(&self.id, index, call)
    }

    fn with_one_choice(&mut self, message: Value, finish_reason: Value) -> Value {
        let mut choice = json!({"index": 0, "logprobs": self.logprobs(), "finish_reason": finish_reason});
        match (self.is_chat(), self.streams()) {
            (true, true) => choice["delta"] = message,
            (true, false) => choice["message"] = message,
            (false, _) => choice["text"] = message["content"].as_str().unwrap_or_default().into(),
        }
        self.envelope(vec![choice])
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let (prefix, object) = match (self.is_chat(), self.streams()) {
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (false, _) => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{}", self.id);
        json!({"id": id, "object": object, "created": self.created, "model": self.model_name, "choices": choices})
    }

    /// Of the tokens since the last call.
    fn logprobs(&mut self) -> Value {
        if !self.form.has_logprobs {
            return Value::Null;
        }
        let choices = std::mem::take(&mut self.choices);
        if self.is_chat() {
            return answers::logprobs(&self.model, &choices);
        }
        let text = |token| String::from_utf8_lossy(&self.model.tokenizer.token_bytes(token)).into_owned();
        let tokens = Vec::from_iter(choices.iter().map(|choice| text(choice.drawn.0)));
        // Several tokens may have one text, which then stands for the most probable.
        let top = choices.iter().map(|choice| {
            let all = choice.alternatives.iter().chain([&choice.drawn]).rev();
            Value::from_iter(all.map(|&(token, logprob)| (text(token), logprob)))
        });
        let top = Value::from_iter(top);
        let mut offsets = Vec::new();
        for token in &tokens {
            offsets.push(self.text_offset);
            self.text_offset += token.chars().count();
        }
        let logprobs = Value::from_iter(choices.iter().map(|choice| choice.drawn.1));
        json!({"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": top, "text_offset": offsets})
    }
}

fn usage(report: &Report) -> Value {
    let prompt = report.prompt_ids.len();
    let answer = report.token_ids.len();
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": answer,
        "total_tokens": prompt + answer,
        "prompt_tokens_details": {"cached_tokens": report.reused_prompt_tokens},
    })
}

/// Under llama.cpp's names.
fn timings(report: &Report) -> Value {
    let milliseconds_each = |rate: f64| if rate > 0.0 { 1e3 / rate } else { 0.0 };
    json!({
        "cache_n": report.reused_prompt_tokens,
        "prompt_n": report.prompt_ids.len() - report.reused_prompt_tokens,
        "prompt_ms": 1e3 * report.first_token_seconds,
        "prompt_per_token_ms": milliseconds_each(report.prompt_tokens_per_second),
        "prompt_per_second": report.prompt_tokens_per_second,
        "predicted_n": report.token_ids.len(),
        "predicted_ms": 1e3 * (report.total_seconds - report.load_seconds - report.first_token_seconds).max(0.0),
        "predicted_per_token_ms": milliseconds_each(report.tokens_per_second),
        "predicted_per_second": report.tokens_per_second,
        "draft_n": report.draft.drafted_tokens,
        "draft_n_accepted": report.draft.accepted_tokens,
    })
}
