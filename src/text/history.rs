//! Recasts a conversation into what a template can write. Each function keeps all of its text.

use serde_json::{Value, json};

use super::{reply::History, template::to_json};
use crate::{error::Result, random::mix};

/// Gives nothing for a conversation that it would not change.
pub type Repair = fn(&[Value]) -> Option<Vec<Value>>;

/// For a template that refuses a conversation or leaves some of it out. The mildest come first.
pub const REPAIRS: [Repair; 5] =
    [one_system_message, one_call_a_turn, system_as_user, calls_as_text, results_as_user];

pub fn calls_of(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

pub fn is_result(message: &Value) -> bool {
    message["role"] == "tool" || message["role"] == "observation"
}

fn without_calls(message: &Value) -> Value {
    let mut message = message.clone();
    message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
    message
}

/// Gives nothing for content with a picture in it.
fn text_of(message: &Value) -> Option<String> {
    match &message["content"] {
        Value::Array(parts) => {
            Some(parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>()?.join("\n"))
        }
        content => content.as_str().map(str::to_owned),
    }
}

/// Puts text before and after a message's content.
pub fn surround(message: &mut Value, before: &str, after: &str) {
    match &mut message["content"] {
        Value::Array(parts) => {
            let part = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
            parts.splice(..0, part(before));
            parts.extend(part(after));
        }
        content => *content = [before, content.as_str().unwrap_or_default(), after].concat().into(),
    }
}

/// What a family always needs.
pub fn in_form(mut messages: Vec<Value>, history: History) -> Result<Vec<Value>> {
    match history {
        History::Standard => {}
        History::ShortIds => {
            for message in &mut messages {
                message.get_mut("tool_call_id").into_iter().for_each(shorten);
                let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
                calls.filter_map(|call| call.get_mut("id")).for_each(shorten);
            }
        }
        History::Metadata => return with_metadata(&messages),
        History::NamedIds => name_ids(&mut messages),
        History::OneText => messages.iter_mut().for_each(keep_one_text),
    }
    Ok(messages)
}

fn shorten(id: &mut Value) {
    let text = id.as_str().unwrap_or_default();
    if text.len() != 9 || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let hash = text.bytes().fold(1, |hash: u64, byte| mix(hash.wrapping_add(byte.into())));
        *id = format!("{:09x}", hash >> 28).into();
    }
}

fn name_ids(messages: &mut [Value]) {
    let mut renamed: Vec<(Value, Value)> = Vec::new();
    for message in messages {
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            let Some(name) = call["function"]["name"].as_str() else { continue };
            let id = Value::from(format!("functions.{name}:{}", renamed.len()));
            renamed.push((std::mem::replace(&mut call["id"], id.clone()), id));
        }
        if let Some((_, id)) = renamed.iter().rfind(|(given, _)| message.get("tool_call_id") == Some(given)) {
            message["tool_call_id"] = id.clone();
        }
    }
}

/// Such a template also takes an empty field for a full one.
fn keep_one_text(message: &mut Value) {
    if calls_of(message).is_empty() {
        *message = without_calls(message);
    } else if let Some(thinking) = message["thinking"].as_str().filter(|_| message["content"] != "") {
        let thinking = format!("{thinking}\n\n");
        surround(message, &thinking, "");
        message["thinking"] = Value::Null;
    }
    if let Some(fields) = message.as_object_mut() {
        fields.retain(|name, value| name != "thinking" || !value.is_null());
    }
}

fn with_metadata(messages: &[Value]) -> Result<Vec<Value>> {
    let mut turns = Vec::new();
    for message in messages {
        let mut turn = without_calls(message);
        if turn["role"] == "tool" {
            turn["role"] = "observation".into();
        }
        if calls_of(message).is_empty() || turn["content"] != "" {
            turns.push(turn);
        }
        for function in calls_of(message).iter().map(|call| &call["function"]) {
            let arguments = to_json(&function["arguments"])?;
            turns.push(json!({"role": "assistant", "metadata": function["name"], "content": arguments}));
        }
    }
    Ok(turns)
}

/// The system messages' text, and the other messages.
fn split_off_system(messages: &[Value]) -> Option<(String, Vec<Value>)> {
    let (system, others): (Vec<_>, Vec<_>) = messages.iter().partition(|message| message["role"] == "system");
    let texts = system.iter().map(|message| text_of(message)).collect::<Option<Vec<_>>>()?;
    (!system.is_empty()).then(|| (texts.join("\n\n"), others.into_iter().cloned().collect()))
}

fn one_system_message(messages: &[Value]) -> Option<Vec<Value>> {
    messages.iter().skip(1).find(|message| message["role"] == "system")?;
    let (text, mut others) = split_off_system(messages)?;
    others.insert(0, json!({"role": "system", "content": text}));
    Some(others)
}

fn system_as_user(messages: &[Value]) -> Option<Vec<Value>> {
    let (text, mut others) = split_off_system(messages)?;
    surround(others.iter_mut().find(|message| message["role"] == "user")?, &(text + "\n\n"), "");
    Some(others)
}

/// Each call is followed by its own result.
fn one_call_a_turn(messages: &[Value]) -> Option<Vec<Value>> {
    messages.iter().find(|message| calls_of(message).len() > 1)?;
    let mut turns = Vec::new();
    for exchange in messages.chunk_by(|_, next| next["role"] == "tool") {
        let calls = calls_of(&exchange[0]);
        if calls.len() < 2 {
            turns.extend_from_slice(exchange);
            continue;
        }
        let mut results = Vec::from_iter(&exchange[1..]);
        let mut first = Some(without_calls(&exchange[0]));
        for call in calls {
            let mut turn = first.take().unwrap_or_else(|| json!({"role": "assistant", "content": ""}));
            turn["tool_calls"] = json!([call]);
            turns.push(turn);
            let own = results.iter().position(|result| result["tool_call_id"] == call["id"]);
            turns.extend(own.map(|place| results.remove(place).clone()));
        }
        turns.extend(results.into_iter().cloned());
    }
    Some(turns)
}

fn calls_as_text(messages: &[Value]) -> Option<Vec<Value>> {
    messages.iter().find(|message| !calls_of(message).is_empty())?;
    let written = messages.iter().map(|message| {
        let mut turn = without_calls(message);
        for call in calls_of(message) {
            let gap = if turn["content"] == "" { "" } else { "\n" };
            let call = to_json(call.get("function").unwrap_or(call)).ok()?;
            surround(&mut turn, "", &format!("{gap}<tool_call>\n{call}\n</tool_call>"));
        }
        Some(turn)
    });
    written.collect()
}

/// Neighbouring results make one turn, since such a template may insist that roles alternate.
fn results_as_user(messages: &[Value]) -> Option<Vec<Value>> {
    messages.iter().find(|message| is_result(message))?;
    let turns = messages.chunk_by(|one, next| is_result(one) && is_result(next)).map(|run| {
        if !is_result(&run[0]) {
            return Some(run[0].clone());
        }
        let texts =
            run.iter().map(|result| Some(format!("<tool_response>\n{}\n</tool_response>", text_of(result)?)));
        Some(json!({"role": "user", "content": texts.collect::<Option<Vec<_>>>()?.join("\n")}))
    });
    turns.collect()
}
