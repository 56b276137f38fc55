//! ollama's `chat` and `generate`.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::{
    fields::{self, Fields, list, take, text_part},
    writer::{Heading, Writer},
};
use crate::{
    engine::Report,
    question::{Endpoint, Refusal},
    text::{Piece, Reply},
};

/// Options that say how ollama should load a model, which the server's own flags decide here.
const LOADING: [&str; 14] = [
    "num_ctx",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "num_thread",
    "num_keep",
    "numa",
    "low_vram",
    "f16_kv",
    "logits_all",
    "vocab_only",
    "use_mmap",
    "use_mlock",
    "embedding_only",
];

/// Such a request only has the model loaded.
pub fn is_empty(given: &Fields) -> bool {
    let is_empty = |value: &Value| value.is_null() || *value == "" || *value == json!([]);
    ["messages", "prompt", "images"].iter().all(|&name| given.0.get(name).is_none_or(is_empty))
}

/// Of an empty request.
pub fn asks_to_unload(given: &Fields) -> bool {
    given
        .0
        .get("keep_alive")
        .is_some_and(|time| time.as_f64() == Some(0.0) || ["0", "0s", "0m"].iter().any(|zero| time == zero))
}

pub fn translate_chat(given: &mut Fields) -> Result<(), Refusal> {
    let mut messages = list(given.take("messages"), "messages")?;
    // Calls have no ids here. Each result answers the oldest open call of its tool.
    let mut open = VecDeque::new();
    for (number, message) in messages.iter_mut().enumerate().filter(|(_, message)| message.is_object()) {
        message["content"] = content(take(message, "content"), take(message, "images"))?;
        let mut calls = list(take(message, "tool_calls"), "messages.tool_calls")?;
        for (index, call) in calls.iter_mut().enumerate() {
            let id = call["id"].as_str().map_or_else(|| format!("call_{number}_{index}"), str::to_owned);
            let function = &call["function"];
            open.push_back((id.clone(), function["name"].clone()));
            *call = fields::call(id.into(), function["name"].clone(), function["arguments"].clone());
        }
        message["tool_calls"] = calls.into();
        if message["role"] == "tool" && message["tool_call_id"].is_null() {
            let place = open.iter().position(|(_, name)| *name == message["tool_name"]).unwrap_or(0);
            message["tool_call_id"] = json!(open.remove(place).map(|(id, _)| id));
        }
    }
    given.set("messages", messages);
    let mut tools = list(given.take("tools"), "tools")?;
    tools
        .iter_mut()
        .filter(|tool| tool.is_object() && tool["type"].is_null())
        .for_each(|tool| tool["type"] = "function".into());
    given.set("tools", tools);
    let effort = effort(given);
    given.set("reasoning_effort", effort);
    settings(given)
}

pub fn translate_generate(given: &mut Fields, has_template: bool) -> Result<Endpoint, Refusal> {
    settings(given)?;
    let effort = effort(given);
    let images = given.take("images");
    let system = Some(given.take("system")).filter(|text| !text.is_null() && *text != "");
    if given.take("raw") == true || !has_template {
        if !list(images, "images")?.is_empty() || system.is_some() {
            return Err(Refusal::unsupported("raw", "raw text has no place for `system` or `images`"));
        }
        // Unlike OpenAI's, it has no limit by default.
        given.0.entry("max_tokens").or_insert((-1).into());
        return Ok(Endpoint::Text);
    }
    let user = json!({"role": "user", "content": content(given.take("prompt"), images)?});
    let system = system.map(|text| json!({"role": "system", "content": text}));
    given.set("messages", Vec::from_iter(system.into_iter().chain([user])));
    given.set("reasoning_effort", effort);
    Ok(Endpoint::Chat)
}

fn content(text: Value, images: Value) -> Result<Value, Refusal> {
    let image =
        |data: &Value| fields::image_part(format!("data:;base64,{}", data.as_str().unwrap_or_default()));
    let text = (!text.is_null()).then(|| text_part(text));
    Ok(list(images, "images")?.iter().map(image).chain(text).collect())
}

fn effort(given: &mut Fields) -> Value {
    match given.take("think") {
        Value::Bool(thinks) => if thinks { "medium" } else { "none" }.into(),
        level => level,
    }
}

fn settings(given: &mut Fields) -> Result<(), Refusal> {
    match given.take("options") {
        Value::Object(options) => given.0.extend(options),
        Value::Null => {}
        _ => return Err(Refusal::invalid("options", "must be an object")),
    }
    given.ignore(&LOADING);
    given.ignore(&["truncate", "shift"]);
    given.0.retain(|name, value| {
        !["template", "context"].contains(&name.as_str()) || *value != "" && *value != json!([])
    });
    // Both -1 and -2 mean no limit.
    let limit = given.take("num_predict");
    given.set("max_tokens", if limit == -2 { (-1).into() } else { limit });
    let streams = given.take("stream");
    given.set("stream", if streams.is_null() { true.into() } else { streams });
    if given.take("logprobs") == true {
        return Err(Refusal::unsupported("logprobs", "use /v1/chat/completions for them"));
    }
    let format = match given.take("format") {
        schema @ Value::Object(_) => fields::schema_format(schema),
        kind if kind == "json" => json!({"type": "json_object"}),
        kind if kind.is_null() || kind == "" => Value::Null,
        _ => return Err(Refusal::invalid("format", "must be \"json\" or a JSON schema")),
    };
    given.set("response_format", format);
    Ok(())
}

pub struct Transcript {
    pub heading: Heading,
    pub is_chat: bool,
    pub streams: bool,
    pub reply: Reply,
}

impl Transcript {
    fn object(&self, reply: &Reply, done_reason: Value) -> Value {
        let mut object = json!({"model": self.heading.model, "created_at": jiff::Timestamp::now().to_string(), "done": !done_reason.is_null()});
        let mut own =
            if self.is_chat { json!({"role": "assistant", "content": reply.content}) } else { object.take() };
        if !reply.thinking.is_empty() {
            own["thinking"] = json!(reply.thinking);
        }
        if !reply.calls.is_empty() {
            own["tool_calls"] = reply
                .calls
                .iter()
                .map(|call| json!({"function": {"name": call.name, "arguments": call.arguments}}))
                .collect();
        }
        if self.is_chat {
            object["message"] = own;
        } else {
            object = own;
            object["response"] = json!(reply.content);
        }
        if !done_reason.is_null() {
            object["done_reason"] = done_reason;
        }
        object
    }

    pub fn empty(&self, done_reason: &str) -> Value {
        self.object(&self.reply, done_reason.into())
    }
}

impl Writer for Transcript {
    fn add(&mut self, _: usize, piece: &Piece) -> Vec<Value> {
        self.reply.add(piece);
        if !self.streams || self.reply == Reply::default() {
            return Vec::new();
        }
        let news = std::mem::take(&mut self.reply);
        vec![self.object(&news, Value::Null)]
    }

    fn finish(&mut self, reports: &[Report]) -> Vec<Value> {
        let report = &reports[0];
        let nanoseconds = |seconds: f64| (1e9 * seconds) as u64;
        let seconds = report.total_seconds - report.load_seconds;
        let mut last = self.object(&self.reply, json!(report.finish_reason));
        for (name, figure) in [
            ("total_duration", nanoseconds(seconds)),
            ("prompt_eval_count", report.prompt_ids.len() as u64),
            ("prompt_eval_duration", nanoseconds(report.first_token_seconds)),
            ("eval_count", report.token_ids.len() as u64),
            ("eval_duration", nanoseconds(seconds - report.first_token_seconds)),
        ] {
            last[name] = figure.into();
        }
        vec![last]
    }
}
