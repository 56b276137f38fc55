//! Turns OpenAI's messages into those that chat templates expect.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
use serde_json::{Value, json};

use super::refusal::Refusal;
use crate::{
    media::{Media, Still},
    text::Message,
};

pub fn read(given: Vec<Value>, usual_system: Option<&str>) -> Result<Vec<Message>, Refusal> {
    let messages = given.iter().enumerate().map(|(index, one)| message(one, &format!("messages[{index}]")));
    let mut messages = messages.collect::<Result<Vec<_>, _>>()?;
    match (messages.first(), usual_system) {
        (None, _) => return Err(Refusal::invalid("messages", "is empty")),
        (Some(first), Some(system)) if first.role != "system" => messages.insert(0, Message::system(system)),
        _ => {}
    }
    Ok(messages)
}

fn message(given: &Value, path: &str) -> Result<Message, Refusal> {
    let role = match given["role"].as_str() {
        Some("developer") => "system",
        Some(role @ ("system" | "user" | "assistant" | "tool")) => role,
        _ => {
            return Err(Refusal::invalid(
                &format!("{path}.role"),
                "must be system, developer, user, assistant or tool",
            ));
        }
    };
    let mut message = Message::new(role, "");
    match &given["content"] {
        Value::String(text) => message.content.clone_from(text),
        Value::Array(parts) => (parts.iter().enumerate()).try_for_each(|(index, part)| {
            add_part(&mut message, part, &format!("{path}.content[{index}]"))
        })?,
        Value::Null if role == "assistant" => {}
        _ => return Err(Refusal::invalid(&format!("{path}.content"), "must be a string or a list of parts")),
    }
    for name in ["name", "tool_call_id", "reasoning_content"] {
        message.fields.extend(given[name].as_str().map(|text| (name.into(), text.into())));
    }
    let path = format!("{path}.tool_calls");
    match &given["tool_calls"] {
        // Llama's template takes even an empty list for a call.
        Value::Array(calls) if !calls.is_empty() => {
            let calls = calls.iter().map(|call| tool_call(call, &path)).collect::<Result<_, _>>()?;
            message.fields.insert("tool_calls".into(), calls);
        }
        Value::Array(_) | Value::Null => {}
        _ => return Err(Refusal::invalid(&path, "must be a list")),
    }
    Ok(message)
}

/// Text parts are joined as Qwen's templates join them, with nothing between.
fn add_part(message: &mut Message, part: &Value, path: &str) -> Result<(), Refusal> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => message.content += text,
        (Some("text"), None) => return Err(Refusal::invalid(&format!("{path}.text"), "must be a string")),
        (Some("image_url"), _) => {
            let bytes = Arc::new(image_bytes(&part["image_url"], &format!("{path}.image_url.url"))?);
            message.media.push((message.content.len(), Media::Image(Still { name: path.to_owned(), bytes })));
        }
        _ => {
            return Err(Refusal::unsupported(
                &format!("{path}.type"),
                "send parts of the types text and image_url",
            ));
        }
    }
    Ok(())
}

/// The server fetches no URL and opens no path, so the image must be in the request.
fn image_bytes(image: &Value, path: &str) -> Result<Vec<u8>, Refusal> {
    let url = image.get("url").unwrap_or(image).as_str().unwrap_or_default();
    let Some((_, encoded)) = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) else {
        return Err(Refusal::invalid(path, "must hold the image itself, as data:image/png;base64,... does"));
    };
    // Many encoders break their lines.
    let encoded = String::from_iter(encoded.split_ascii_whitespace());
    STANDARD_PAD_INDIFFERENT.decode(encoded).map_err(|_| Refusal::invalid(path, "is not valid base64"))
}

/// OpenAI quotes the arguments, and templates want them as an object.
fn tool_call(call: &Value, path: &str) -> Result<Value, Refusal> {
    let arguments = match &call["function"]["arguments"] {
        Value::String(blank) if blank.trim().is_empty() => json!({}),
        Value::String(quoted) => serde_json::from_str(quoted).unwrap_or_default(),
        other => other.clone(),
    };
    match (&call["function"]["name"], arguments.is_object()) {
        (name @ Value::String(_), true) => Ok(
            json!({"id": call["id"], "type": "function", "function": {"name": name, "arguments": arguments}}),
        ),
        _ => Err(Refusal::invalid(
            path,
            "needs a `function` with a `name`, and `arguments` that are a JSON object",
        )),
    }
}
