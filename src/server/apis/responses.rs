//! OpenAI's Responses API, without its stored state.

use serde_json::{Map, Value, json};

use super::{
    blocks::{Block, Blocks, Step},
    fields::{self, Fields, Turn, list, take, text_part},
    writer::{Heading, Writer},
};
use crate::{engine::Report, question::Refusal, scheduler::FinishReason, text::Piece};

/// Parts a namespace from a tool's name, since templates know only names.
const NAMESPACE_END: &str = "__";
const ECHOED: [&str; 9] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
];

/// What the answer must know of its request.
pub struct Asked {
    echoed: Map<String, Value>,
    tools: Vec<Tool>,
}

struct Tool {
    /// To the model.
    shown_name: String,
    name: Value,
    namespace: Value,
    /// It takes free text, which the model gives as its one argument.
    is_custom: bool,
}

pub fn translate(given: &mut Fields) -> Result<Asked, Refusal> {
    let echoed = ECHOED.iter().filter_map(|&name| Some((name.into(), given.0.get(name)?.clone()))).collect();
    for name in ["previous_response_id", "conversation", "prompt"] {
        if !given.take(name).is_null() {
            return Err(Refusal::unsupported(
                name,
                "the server stores nothing, so send the whole conversation as `input`",
            ));
        }
    }
    if list(given.take("include"), "include")?.contains(&"message.output_text.logprobs".into()) {
        return Err(Refusal::unsupported("include", "use /v1/chat/completions for log-probabilities"));
    }
    // A prompt that is too long is refused, whatever `truncation` says.
    given.ignore(&["client_metadata", "truncation", "max_tool_calls", "context_management"]);
    given.rename("max_output_tokens", "max_tokens");
    let effort = take(&mut given.take("reasoning"), "effort");
    given.set("reasoning_effort", effort);
    let mut format = take(&mut given.take("text"), "format");
    let is_schema = format["type"] == "json_schema";
    given.set(
        "response_format",
        if is_schema { fields::schema_format(take(&mut format, "schema")) } else { format },
    );

    let instructions = Some(given.take("instructions")).filter(|text| !text.is_null() && *text != "");
    let mut messages = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    match given.take("input") {
        text @ Value::String(_) => messages.push(json!({"role": "user", "content": text})),
        items => add_items(list(items, "input")?, &mut messages)?,
    }
    given.set("messages", messages);

    let (mut functions, mut tools) = (Vec::new(), Vec::new());
    for mut tool in list(given.take("tools"), "tools")? {
        let (namespace, members) = match tool["type"].as_str() {
            Some("namespace") => (tool["name"].take(), list(tool["tools"].take(), "tools.tools")?),
            // Codex offers it unasked, and works without it.
            Some("web_search") => continue,
            _ => (Value::Null, vec![tool]),
        };
        for member in members {
            let (function, tool) = function(member, &namespace)?;
            functions.push(function);
            tools.push(tool);
        }
    }
    given.set("tools", functions);
    let choice = given.take("tool_choice");
    given.set(
        "tool_choice",
        if choice["name"].is_string() {
            fields::named_tool(&shown_name(&choice["namespace"], &choice["name"]))
        } else {
            choice
        },
    );
    Ok(Asked { echoed, tools })
}

fn shown_name(namespace: &Value, name: &Value) -> Value {
    match (namespace.as_str(), name.as_str()) {
        (Some(namespace), Some(name)) => format!("{namespace}{NAMESPACE_END}{name}").into(),
        _ => name.clone(),
    }
}

fn function(mut tool: Value, namespace: &Value) -> Result<(Value, Tool), Refusal> {
    let parameters = match tool["type"].as_str() {
        Some("function") => tool["parameters"].take(),
        Some("custom") => {
            json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})
        }
        _ => {
            return Err(Refusal::unsupported(
                "tools.type",
                "the server runs no tool, so send functions and custom tools",
            ));
        }
    };
    let shown = shown_name(namespace, &tool["name"]);
    let known = Tool {
        shown_name: shown.as_str().unwrap_or_default().into(),
        name: tool["name"].take(),
        namespace: namespace.clone(),
        is_custom: tool["type"] == "custom",
    };
    Ok((fields::tool(shown, tool["description"].take(), parameters, tool["strict"] == true), known))
}

/// Neighbouring items of the model's make one message.
fn add_items(items: Vec<Value>, messages: &mut Vec<Value>) -> Result<(), Refusal> {
    let mut answer = Turn::default();
    for (index, mut item) in items.into_iter().enumerate() {
        let path = format!("input[{index}]");
        let mut call = |item: &Value, arguments| {
            answer.calls.push(fields::call(
                item["call_id"].clone(),
                shown_name(&item["namespace"], &item["name"]),
                arguments,
            ));
        };
        match take(&mut item, "type").as_str().unwrap_or("message") {
            "function_call" => call(&item, item["arguments"].clone()),
            "custom_tool_call" => call(&item, json!({"input": item["input"]})),
            "reasoning" => {
                let texts = [&item["content"], &item["summary"]]
                    .into_iter()
                    .filter_map(Value::as_array)
                    .find(|parts| !parts.is_empty());
                answer.thinking.extend(texts.into_iter().flatten().filter_map(|part| part["text"].as_str()));
            }
            "message" if item["role"] == "assistant" => {
                answer.parts.extend(parts(take(&mut item, "content"), &path)?)
            }
            "message" => {
                answer.end("assistant", messages);
                let content = parts(take(&mut item, "content"), &path)?;
                messages.push(json!({"role": item["role"], "content": content}));
            }
            "function_call_output" | "custom_tool_call_output" => {
                answer.end("assistant", messages);
                let content = parts(item["output"].take(), &path)?;
                messages.push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": content}));
            }
            _ => {
                return Err(Refusal::unsupported(
                    &format!("{path}.type"),
                    "send messages, reasoning, calls and their outputs",
                ));
            }
        }
    }
    answer.end("assistant", messages);
    Ok(())
}

fn parts(content: Value, path: &str) -> Result<Vec<Value>, Refusal> {
    if content.is_string() {
        return Ok(vec![text_part(content)]);
    }
    let part = |mut part: Value| match take(&mut part, "type").as_str() {
        Some("input_text" | "output_text" | "text") => Ok(text_part(part["text"].take())),
        Some("refusal") => Ok(text_part(part["refusal"].take())),
        Some("input_image") => Ok(fields::image_part(part["image_url"].take())),
        _ => Err(Refusal::unsupported(
            &format!("{path}.content.type"),
            "send input_text, output_text and input_image",
        )),
    };
    list(content, &format!("{path}.content"))?.into_iter().map(part).collect()
}

pub struct Transcript {
    heading: Heading,
    asked: Asked,
    streams: bool,
    blocks: Blocks,
    events: usize,
}

impl Transcript {
    pub fn new(heading: Heading, asked: Asked, streams: bool) -> Self {
        Self { heading, asked, streams, blocks: Blocks::default(), events: 0 }
    }

    fn response(&self, status: &str) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", self.heading.id), "object": "response", "created_at": self.heading.created.as_second(),
            "model": self.heading.model, "status": status, "output": [], "error": null, "incomplete_details": null,
            "parallel_tool_calls": true, "tool_choice": "auto", "tools": [], "store": false,
        });
        for (name, value) in self.asked.echoed.iter().filter(|(_, value)| !value.is_null()) {
            response[name] = value.clone();
        }
        response
    }

    fn event(&mut self, kind: &str, mut fields: Value) -> Value {
        fields["type"] = format!("response.{kind}").into();
        fields["sequence_number"] = self.events.into();
        self.events += 1;
        fields
    }

    fn item(&self, place: usize, is_done: bool) -> Value {
        let parts = |part: Value| Vec::from_iter(is_done.then_some(part));
        let mut item = match &self.blocks.0[place] {
            Block::Thinking(text) => {
                json!({"type": "reasoning", "summary": [], "content": parts(json!({"type": "reasoning_text", "text": text}))})
            }
            Block::Text(text) => {
                let part = json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []});
                json!({"type": "message", "role": "assistant", "content": parts(part)})
            }
            Block::Call(call) => {
                let tool = self.asked.tools.iter().find(|tool| tool.shown_name == call.name);
                let arguments = json!(call.arguments);
                let (kind, field, text) = match tool.is_some_and(|tool| tool.is_custom) {
                    true => {
                        ("custom_tool_call", "input", arguments["input"].as_str().unwrap_or_default().into())
                    }
                    false => ("function_call", "arguments", arguments.to_string()),
                };
                let name = tool.map_or(json!(call.name), |tool| tool.name.clone());
                let text = if is_done { &text } else { "" };
                let mut item = json!({"type": kind, "call_id": self.heading.call_id("call", place), "name": name, field: text});
                if let Some(tool) = tool.filter(|tool| !tool.namespace.is_null()) {
                    item["namespace"] = tool.namespace.clone();
                }
                item
            }
        };
        item["id"] = self.item_id(place).into();
        item["status"] = if is_done { "completed" } else { "in_progress" }.into();
        item
    }

    fn item_id(&self, place: usize) -> String {
        let prefix = match self.blocks.0[place] {
            Block::Thinking(_) => "rs",
            Block::Text(_) => "msg",
            Block::Call(_) => "fc",
        };
        self.heading.call_id(prefix, place)
    }

    fn events_of(&mut self, step: Step) -> Vec<Value> {
        let (Step::Open(place) | Step::Add(place, _) | Step::Close(place)) = step;
        let is_text = !matches!(self.blocks.0[place], Block::Call(_));
        let whole =
            if is_text && matches!(step, Step::Add(..)) { Value::Null } else { self.item(place, true) };
        let (kind, field) = match self.blocks.0[place] {
            Block::Thinking(_) => ("reasoning_text", "text"),
            Block::Text(_) => ("output_text", "text"),
            Block::Call(_) if whole["type"] == "function_call" => ("function_call_arguments", "arguments"),
            Block::Call(_) => ("custom_tool_call_input", "input"),
        };
        let mut part = whole["content"][0].clone();
        let mut events = Vec::new();
        match step {
            Step::Open(_) => {
                events.push(("output_item.added".into(), json!({"item": self.item(place, false)})));
                part["text"] = "".into();
                events.extend(is_text.then(|| ("content_part.added".into(), json!({"part": part}))));
            }
            Step::Add(_, text) => {
                events.push((
                    format!("{kind}.delta"),
                    json!({"delta": if is_text { text.into() } else { whole[field].clone() }}),
                ));
            }
            Step::Close(_) => {
                events.push((
                    format!("{kind}.done"),
                    json!({field: if is_text { &part[field] } else { &whole[field] }}),
                ));
                events.extend(is_text.then(|| ("content_part.done".into(), json!({"part": part}))));
                events.push(("output_item.done".into(), json!({"item": whole})));
            }
        }
        let placed = |(name, mut fields): (String, Value)| {
            fields["output_index"] = place.into();
            if !name.starts_with("output_item") {
                fields["item_id"] = self.item_id(place).into();
                fields["content_index"] = 0.into();
            }
            if name.starts_with("output_text") {
                fields["logprobs"] = json!([]);
            }
            self.event(&name, fields)
        };
        events.into_iter().map(placed).collect()
    }
}

impl Writer for Transcript {
    fn opening(&mut self) -> Vec<Value> {
        ["created", "in_progress"]
            .map(|kind| self.event(kind, json!({"response": self.response("in_progress")})))
            .into()
    }

    fn heartbeat(&mut self) -> Option<Value> {
        Some(self.event("in_progress", json!({"response": self.response("in_progress")})))
    }

    fn add(&mut self, _: usize, piece: &Piece) -> Vec<Value> {
        self.blocks.add(piece).into_iter().flat_map(|step| self.events_of(step)).collect()
    }

    fn finish(&mut self, reports: &[Report]) -> Vec<Value> {
        let report = &reports[0];
        let is_cut = report.finish_reason == FinishReason::Length;
        let status = if is_cut { "incomplete" } else { "completed" };
        let mut response = self.response(status);
        response["output"] = (0..self.blocks.0.len()).map(|place| self.item(place, true)).collect();
        response["incomplete_details"] = json!(is_cut.then(|| json!({"reason": "max_output_tokens"})));
        let [input, output] = [report.prompt_ids.len(), report.token_ids.len()];
        response["usage"] = json!({
            "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
            "input_tokens_details": {"cached_tokens": report.reused_prompt_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": report.thinking_tokens},
        });
        if !self.streams {
            return vec![response];
        }
        let mut events = self.blocks.close().map_or(Vec::new(), |step| self.events_of(step));
        events.push(self.event(status, json!({"response": response})));
        events
    }

    fn failure(&mut self, refusal: &Refusal) -> Option<Value> {
        let mut response = self.response("failed");
        response["error"] = refusal.object()["error"].take();
        Some(self.event("failed", json!({"response": response})))
    }
}
