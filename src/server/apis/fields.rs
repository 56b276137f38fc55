//! A request's fields, while they are translated.

use serde_json::{Map, Value, json};

use crate::question::Refusal;

/// What a translation leaves in it is read, or refused, under its own name.
pub struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn take(&mut self, name: &str) -> Value {
        self.0.shift_remove(name).unwrap_or_default()
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.0.insert(name.into(), value);
        }
    }

    pub fn rename(&mut self, name: &str, new_name: &str) {
        let value = self.take(name);
        self.set(new_name, value);
    }

    /// For those that cannot change the answer.
    pub fn ignore(&mut self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.take(name));
    }
}

/// An absent one is empty.
pub fn list(value: Value, name: &str) -> Result<Vec<Value>, Refusal> {
    match value {
        Value::Array(items) => Ok(items),
        Value::Null => Ok(Vec::new()),
        _ => Err(Refusal::invalid(name, "must be a list")),
    }
}

/// Takes a field of a value that may be no object.
pub fn take(value: &mut Value, name: &str) -> Value {
    value.get_mut(name).map(Value::take).unwrap_or_default()
}

pub fn text_part(text: Value) -> Value {
    json!({"type": "text", "text": text})
}

pub fn image_part(url: impl Into<Value>) -> Value {
    json!({"type": "image_url", "image_url": {"url": url.into()}})
}

/// Without the fields that are absent, which a template would show to the model.
pub fn tool(name: Value, description: Value, parameters: Value, is_strict: bool) -> Value {
    let all = [
        ("name", name),
        ("description", description),
        ("parameters", parameters),
        ("strict", json!(is_strict.then_some(true))),
    ];
    json!({"type": "function", "function": Value::from_iter(all.into_iter().filter(|field| !field.1.is_null()))})
}

pub fn call(id: Value, name: Value, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

pub fn named_tool(name: &Value) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

pub fn schema_format(schema: Value) -> Value {
    json!({"type": "json_schema", "json_schema": {"schema": schema}})
}

/// A message in the making, for the APIs that give its parts one by one.
#[derive(Default)]
pub struct Turn {
    pub parts: Vec<Value>,
    pub thinking: String,
    pub calls: Vec<Value>,
}

impl Turn {
    /// Adds it to the messages, unless it is empty, and starts anew.
    pub fn end(&mut self, role: &str, messages: &mut Vec<Value>) {
        let Self { parts, thinking, calls } = std::mem::take(self);
        if !parts.is_empty() || !thinking.is_empty() || !calls.is_empty() {
            let thinking = Some(thinking).filter(|text| !text.is_empty());
            messages.push(
                json!({"role": role, "content": parts, "reasoning_content": thinking, "tool_calls": calls}),
            );
        }
    }
}
