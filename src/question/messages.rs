//! Turns OpenAI's messages into those that chat templates expect.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
use serde_json::{Value, json};

use super::{
    json::{MAX_VALUES, count_values},
    refusal::Refusal,
};
use crate::{
    media::{MAX_PIXELS, Media, Still},
    text::Message,
};

/// Of all of a request's images, before they are scaled down. Decoding so many takes some seconds.
const MAX_REQUEST_PIXELS: u64 = 2 * MAX_PIXELS;

/// If it `is_trusted`, any role and any field goes to the template.
pub fn read(
    given: Vec<Value>,
    usual_system: Option<&str>,
    is_trusted: bool,
) -> Result<Vec<Message>, Refusal> {
    let calls = given.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
    let quoted = calls.filter_map(|call| call.get("function").unwrap_or(call)["arguments"].as_str());
    if quoted.map(|json| count_values(json.as_bytes())).sum::<usize>() > MAX_VALUES {
        return Err(Refusal::invalid(
            "messages",
            format!("has calls with more than {MAX_VALUES} JSON values"),
        ));
    }
    let messages = given
        .into_iter()
        .enumerate()
        .map(|(index, one)| message(one, &format!("messages[{index}]"), is_trusted));
    let mut messages = messages.collect::<Result<Vec<_>, _>>()?;
    check_pixels(&messages)?;
    match (messages.first(), usual_system) {
        (None, _) => return Err(Refusal::invalid("messages", "is empty")),
        (Some(first), Some(system)) if first.role != "system" => messages.insert(0, Message::system(system)),
        _ => {}
    }
    Ok(messages)
}

/// By their headers, so that nothing is decoded for a request that is then refused.
fn check_pixels(messages: &[Message]) -> Result<(), Refusal> {
    let mut pixels = 0;
    for (_, media) in messages.iter().flat_map(|message| &message.media) {
        let Media::Image(still) = media else { continue };
        let [width, height] = still.size()?;
        pixels += u64::from(width) * u64::from(height);
        if pixels > MAX_REQUEST_PIXELS {
            let problem =
                format!("has images of more than {MAX_REQUEST_PIXELS} pixels in all; scale them down");
            return Err(Refusal::invalid("messages", problem));
        }
    }
    Ok(())
}

fn message(mut given: Value, path: &str, is_trusted: bool) -> Result<Message, Refusal> {
    const TEXT_FIELDS: [&str; 5] = ["name", "tool_call_id", "reasoning_content", "reasoning", "thinking"];
    let mut message = match given["role"].as_str() {
        Some("developer") => Message::system(""),
        Some(role) if is_trusted || ["system", "user", "assistant", "tool"].contains(&role) => {
            Message::new(role, "")
        }
        _ => {
            return Err(Refusal::invalid(
                &format!("{path}.role"),
                "must be system, developer, user, assistant or tool",
            ));
        }
    };
    match given["content"].take() {
        Value::String(text) => message.content = text,
        Value::Array(parts) => (parts.iter().enumerate()).try_for_each(|(index, part)| {
            add_part(&mut message, part, &format!("{path}.content[{index}]"))
        })?,
        Value::Null if message.role == "assistant" => {}
        _ => return Err(Refusal::invalid(&format!("{path}.content"), "must be a string or a list of parts")),
    }
    for (name, value) in given.as_object_mut().into_iter().flatten() {
        let is_own = ["role", "content", "tool_calls"].contains(&name.as_str());
        if is_trusted && !is_own || value.is_string() && TEXT_FIELDS.contains(&name.as_str()) {
            message.fields.insert(name.clone(), value.take());
        }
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

fn add_part(message: &mut Message, part: &Value, path: &str) -> Result<(), Refusal> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => {
            message.part_starts.extend((!message.content.is_empty()).then_some(message.content.len()));
            message.content += text;
        }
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
    let function = call.get("function").unwrap_or(call);
    let arguments = match &function["arguments"] {
        Value::String(blank) if blank.trim().is_empty() => json!({}),
        Value::String(quoted) => serde_json::from_str(quoted).unwrap_or_default(),
        other => other.clone(),
    };
    match (&function["name"], arguments.is_object()) {
        (name @ Value::String(_), true) => Ok(
            json!({"id": call["id"], "type": "function", "function": {"name": name, "arguments": arguments}}),
        ),
        _ => Err(Refusal::invalid(
            path,
            "needs a `function` with a `name`, and `arguments` that are a JSON object",
        )),
    }
}
