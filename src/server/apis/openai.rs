//! Writes an answer as OpenAI's completions: chunk by chunk, or whole at the end.

use std::sync::Arc;

use serde_json::{Value, json};

use super::writer::{Heading, Writer};
use crate::{
    engine::{Model, Report},
    question::{Endpoint, Form, answers},
    scheduler::{Choice, FinishReason},
    text::{Piece, Reply, ToolCall},
};

#[derive(Default)]
struct Answer {
    reply: Reply,
    /// Those that are not sent yet.
    choices: Vec<Choice>,
    /// The characters of the tokens that are.
    text_offset: usize,
}

pub struct Transcript {
    heading: Heading,
    form: Form,
    model: Arc<Model>,
    answers: Vec<Answer>,
}

impl Writer for Transcript {
    fn opening(&mut self) -> Vec<Value> {
        let choice = |index| json!({"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": null});
        (0..self.answers.len())
            .filter(|_| self.is_chat())
            .map(|index| self.envelope(vec![choice(index)]))
            .collect()
    }

    fn add_choices(&mut self, index: usize, choices: Vec<Choice>) {
        self.answers[index].choices.extend(choices);
    }

    fn add(&mut self, index: usize, piece: &Piece) -> Vec<Value> {
        let delta = match piece {
            Piece::Thinking(text) => json!({"reasoning_content": text}),
            Piece::Content(text) => json!({"content": text}),
            Piece::Calls(calls, _) if !calls.is_empty() => {
                let calls = (self.answers[index].reply.calls.len()..).zip(calls).map(|(place, call)| {
                    let mut call = self.call(index, place, call);
                    call["index"] = place.into();
                    call
                });
                json!({"tool_calls": Value::from_iter(calls)})
            }
            Piece::Calls(..) | Piece::Layout(_) => return Vec::new(),
        };
        self.answers[index].reply.add(piece);
        let choice = self.form.streams.then(|| self.choice(index, delta, Value::Null));
        Vec::from_iter(choice.map(|choice| self.envelope(vec![choice])))
    }

    fn finish(&mut self, reports: &[Report]) -> Vec<Value> {
        let Form { streams, streams_usage, .. } = self.form;
        let choices = Vec::from_iter(reports.iter().enumerate().map(|(index, report)| {
            let reason = match report.finish_reason {
                FinishReason::Stop if !self.answers[index].reply.calls.is_empty() => json!("tool_calls"),
                other => json!(other),
            };
            self.choice(index, if streams { json!({}) } else { self.message(index) }, reason)
        }));
        let mut objects = match streams {
            true => Vec::from_iter(choices.into_iter().map(|choice| self.envelope(vec![choice]))),
            false => vec![self.envelope(choices)],
        };
        objects.extend((streams && streams_usage).then(|| self.envelope(Vec::new())));
        objects.iter_mut().for_each(|object| object["timings"] = timings(&reports[0]));
        if let Some(last) = objects.last_mut().filter(|_| !streams || streams_usage) {
            last["usage"] = usage(reports);
        }
        objects
    }
}

impl Transcript {
    pub fn new(heading: Heading, model: Arc<Model>, form: Form) -> Self {
        Self { heading, answers: (0..form.answers).map(|_| Answer::default()).collect(), form, model }
    }

    fn is_chat(&self) -> bool {
        self.form.endpoint == Endpoint::Chat
    }

    fn message(&self, index: usize) -> Value {
        let Reply { thinking, content, calls } = &self.answers[index].reply;
        let content = (!content.is_empty() || calls.is_empty()).then_some(content);
        let mut message = json!({"role": "assistant", "content": content});
        if !thinking.is_empty() {
            message["reasoning_content"] = json!(thinking);
        }
        if !calls.is_empty() {
            message["tool_calls"] =
                calls.iter().enumerate().map(|(place, call)| self.call(index, place, call)).collect();
        }
        message
    }

    fn call(&self, index: usize, place: usize, call: &ToolCall) -> Value {
        answers::call(&format!("{}{index:x}", self.heading.id), place, call)
    }

    fn choice(&mut self, index: usize, message: Value, finish_reason: Value) -> Value {
        let mut choice =
            json!({"index": index, "logprobs": self.logprobs(index), "finish_reason": finish_reason});
        match (self.is_chat(), self.form.streams) {
            (true, true) => choice["delta"] = message,
            (true, false) => choice["message"] = message,
            (false, _) => choice["text"] = message["content"].as_str().unwrap_or_default().into(),
        }
        choice
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let (prefix, object) = match (self.is_chat(), self.form.streams) {
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (false, _) => ("cmpl", "text_completion"),
        };
        let Heading { id, model, created } = &self.heading;
        json!({"id": format!("{prefix}-{id}"), "object": object, "created": created.as_second(), "model": model, "choices": choices})
    }

    /// Of the tokens since the last call.
    fn logprobs(&mut self, index: usize) -> Value {
        if !self.form.has_logprobs {
            return Value::Null;
        }
        let choices = std::mem::take(&mut self.answers[index].choices);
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
            offsets.push(self.answers[index].text_offset);
            self.answers[index].text_offset += token.chars().count();
        }
        let logprobs = Value::from_iter(choices.iter().map(|choice| choice.drawn.1));
        json!({"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": top, "text_offset": offsets})
    }
}

/// Several answers have one prompt.
fn usage(reports: &[Report]) -> Value {
    let report = &reports[0];
    let prompt = report.prompt_ids.len();
    let answer: usize = reports.iter().map(|report| report.token_ids.len()).sum();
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
