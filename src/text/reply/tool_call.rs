//! A call of a tool, in no family's form.

use serde_json::{Map, Value};

use super::cursor::{Miss, Parsed};

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    /// `{"name": ..., "arguments": {...}}` as Qwen writes it, or with Llama 3's `parameters`.
    pub(super) fn from_json(call: &Value) -> Parsed<Self> {
        let name = call["name"].as_str().ok_or(Miss::Mismatch)?;
        match call.get("arguments").or(call.get("parameters")) {
            Some(Value::String(quoted)) => Self::new(name, serde_json::from_str(quoted).unwrap_or_default()),
            Some(arguments) => Self::new(name, arguments.clone()),
            None => Err(Miss::Mismatch),
        }
    }

    pub(super) fn new(name: &str, arguments: Value) -> Parsed<Self> {
        let Value::Object(arguments) = arguments else { return Err(Miss::Mismatch) };
        Ok(Self { name: name.to_owned(), arguments })
    }
}
