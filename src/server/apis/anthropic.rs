//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::{
    blocks::{Block, Blocks, Step},
    fields::{self, Fields, Turn, list, take, text_part},
    writer::{Heading, Writer},
};
use crate::{engine::Report, question::Refusal, scheduler::FinishReason, text::Piece};

/// Claude Code starts its system prompt with such a block. It differs from request to request, so nothing after it
/// could be reused.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub fn translate(given: &mut Fields) -> Result<(), Refusal> {
    // Edits of the context only save tokens.
    given.ignore(&["context_management", "cache_control", "inference_geo", "speed", "diagnostics"]);
    given.rename("stop_sequences", "stop");
    let mut messages = Vec::new();
    let mut system = blocks(given.take("system"), "system")?;
    system.retain(|block| !block["text"].as_str().is_some_and(|text| text.starts_with(BILLING_HEADER)));
    add_message("system", system, "system", &mut messages)?;
    for (index, mut message) in list(given.take("messages"), "messages")?.into_iter().enumerate() {
        let path = format!("messages[{index}].content");
        let content = blocks(take(&mut message, "content"), &path)?;
        add_message(message["role"].as_str().unwrap_or_default(), content, &path, &mut messages)?;
    }
    if messages.last().is_some_and(|last| last["role"] == "assistant") {
        given.set("continue_final_message", true);
    }
    given.set("messages", messages);
    tools(given)?;

    let mut output = given.take("output_config");
    let effort = match (given.take("thinking")["type"].as_str(), take(&mut output, "effort")) {
        (Some("disabled"), _) => "none".into(),
        (Some("enabled"), Value::Null) => "medium".into(),
        (_, effort) => effort,
    };
    given.set("reasoning_effort", effort);
    for mut format in [given.take("output_format"), take(&mut output, "format")]
        .into_iter()
        .filter(|format| !format.is_null())
    {
        given.set("response_format", fields::schema_format(take(&mut format, "schema")));
    }
    Ok(())
}

fn blocks(content: Value, path: &str) -> Result<Vec<Value>, Refusal> {
    if content.is_string() { Ok(vec![text_part(content)]) } else { list(content, path) }
}

fn add_message(
    role: &str,
    content: Vec<Value>,
    path: &str,
    messages: &mut Vec<Value>,
) -> Result<(), Refusal> {
    let mut turn = Turn::default();
    for mut block in content {
        match take(&mut block, "type").as_str() {
            Some("thinking") => turn.thinking += block["thinking"].as_str().unwrap_or_default(),
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                turn.calls.push(fields::call(block["id"].take(), block["name"].take(), block["input"].take()))
            }
            Some("tool_result") => {
                let parts = blocks(block["content"].take(), path)?.into_iter();
                let parts = parts.map(|mut inner| part(take(&mut inner, "type").as_str(), inner, path));
                let parts = parts.collect::<Result<Vec<_>, _>>()?;
                messages
                    .push(json!({"role": "tool", "tool_call_id": block["tool_use_id"], "content": parts}));
            }
            kind => turn.parts.push(part(kind, block, path)?),
        }
    }
    turn.end(role, messages);
    Ok(())
}

fn part(kind: Option<&str>, mut block: Value, path: &str) -> Result<Value, Refusal> {
    match (kind, block["source"]["type"].as_str(), block["source"]["data"].as_str()) {
        (Some("text"), ..) => Ok(text_part(block["text"].take())),
        (Some("image"), Some("base64"), Some(data)) => Ok(fields::image_part(format!("data:;base64,{data}"))),
        (Some("document"), Some("text"), Some(text)) => Ok(text_part(text.into())),
        // Every tool is shown from the start, so one that was searched for needs only its name.
        (Some("tool_reference"), ..) => Ok(text_part(block["tool_name"].take())),
        _ => Err(Refusal::unsupported(
            &format!("{path}.{}", kind.unwrap_or("type")),
            "send text, base64 images, plain text documents, thinking, tool_use and tool_result",
        )),
    }
}

fn tools(given: &mut Fields) -> Result<(), Refusal> {
    let mut tools = Vec::new();
    for mut tool in list(given.take("tools"), "tools")? {
        if !tool["input_schema"].is_object() {
            return Err(Refusal::unsupported(
                "tools.type",
                "the server runs no tool, so each needs an `input_schema`",
            ));
        }
        let [name, description, schema] =
            ["name", "description", "input_schema"].map(|field| tool[field].take());
        tools.push(fields::tool(name, description, schema, tool["strict"] == true));
    }
    given.set("tools", tools);
    let choice = given.take("tool_choice");
    given.set("parallel_tool_calls", choice["disable_parallel_tool_use"].as_bool().map(|disables| !disables));
    let choice = match choice["type"].as_str() {
        Some("any") => "required".into(),
        Some("tool") => fields::named_tool(&choice["name"]),
        Some(other) => other.into(),
        None => choice,
    };
    given.set("tool_choice", choice);
    Ok(())
}

pub struct Transcript {
    heading: Heading,
    prompt_tokens: usize,
    streams: bool,
    blocks: Blocks,
}

impl Transcript {
    pub fn new(heading: Heading, prompt_tokens: usize, streams: bool) -> Self {
        Self { heading, prompt_tokens, streams, blocks: Blocks::default() }
    }

    fn object(&self, content: Vec<Value>, usage: Value) -> Value {
        json!({
            "id": format!("msg_{}", self.heading.id), "type": "message", "role": "assistant", "model": self.heading.model,
            "content": content, "stop_reason": null, "stop_sequence": null, "usage": usage,
        })
    }

    fn block(&self, place: usize, is_filled: bool) -> Value {
        let shown = |text: &String| if is_filled { text.clone() } else { String::new() };
        match &self.blocks.0[place] {
            Block::Thinking(text) => json!({"type": "thinking", "thinking": shown(text), "signature": ""}),
            Block::Text(text) => json!({"type": "text", "text": shown(text)}),
            Block::Call(call) => {
                let input = if is_filled { json!(call.arguments) } else { json!({}) };
                json!({"type": "tool_use", "id": self.heading.call_id("toolu", place), "name": call.name, "input": input})
            }
        }
    }

    fn event(&self, step: Step) -> Value {
        match step {
            Step::Open(place) => {
                json!({"type": "content_block_start", "index": place, "content_block": self.block(place, false)})
            }
            Step::Add(place, text) => {
                let delta = match self.blocks.0[place] {
                    Block::Thinking(_) => json!({"type": "thinking_delta", "thinking": text}),
                    Block::Text(_) => json!({"type": "text_delta", "text": text}),
                    Block::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                };
                json!({"type": "content_block_delta", "index": place, "delta": delta})
            }
            Step::Close(place) => json!({"type": "content_block_stop", "index": place}),
        }
    }
}

impl Writer for Transcript {
    fn opening(&mut self) -> Vec<Value> {
        let usage = json!({"input_tokens": self.prompt_tokens, "output_tokens": 0});
        vec![json!({"type": "message_start", "message": self.object(Vec::new(), usage)})]
    }

    fn heartbeat(&mut self) -> Option<Value> {
        Some(json!({"type": "ping"}))
    }

    fn add(&mut self, _: usize, piece: &Piece) -> Vec<Value> {
        self.blocks.add(piece).into_iter().map(|step| self.event(step)).collect()
    }

    fn finish(&mut self, reports: &[Report]) -> Vec<Value> {
        let report = &reports[0];
        let reason = match report.finish_reason {
            FinishReason::Length => "max_tokens",
            FinishReason::Stop if self.blocks.has_calls() => "tool_use",
            FinishReason::Stop if report.stop_string.is_some() => "stop_sequence",
            FinishReason::Stop => "end_turn",
        };
        let usage = json!({
            "input_tokens": report.prompt_ids.len() - report.reused_prompt_tokens,
            "cache_read_input_tokens": report.reused_prompt_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": report.token_ids.len(),
        });
        if self.streams {
            let delta = json!({"stop_reason": reason, "stop_sequence": report.stop_string});
            let last = [
                json!({"type": "message_delta", "delta": delta, "usage": usage}),
                json!({"type": "message_stop"}),
            ];
            return self.blocks.close().map(|step| self.event(step)).into_iter().chain(last).collect();
        }
        let mut whole =
            self.object((0..self.blocks.0.len()).map(|place| self.block(place, true)).collect(), usage);
        whole["stop_reason"] = reason.into();
        whole["stop_sequence"] = json!(report.stop_string);
        vec![whole]
    }
}
