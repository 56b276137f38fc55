//! The forms in which models write a tool call.

use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    /// `{"name": ..., "arguments": {...}}` as Qwen writes it, or with Llama 3's `parameters`.
    pub fn from_json(call: &Value) -> Option<Self> {
        let arguments = match call.get("arguments").or(call.get("parameters"))? {
            Value::String(quoted) => serde_json::from_str(quoted).ok()?,
            other => other.as_object()?.clone(),
        };
        Some(Self { name: call["name"].as_str()?.to_owned(), arguments })
    }

    /// Qwen3.5's `<function=NAME><parameter=KEY>VALUE</parameter></function>`. Its values are
    /// unquoted, so only the tool's schema can tell the text "7" from the number.
    pub fn from_xml(text: &str, tools: &[Value]) -> Option<Self> {
        let inner = text.trim().strip_prefix("<function=")?.strip_suffix("</function>")?;
        let (name, mut rest) = inner.split_once('>')?;
        let mut arguments = Map::new();
        while !rest.trim().is_empty() {
            let (key, after) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
            let (value, after) = after.split_once("</parameter>")?;
            let value = value.strip_prefix('\n').unwrap_or(value);
            let schema =
                find(tools, name).map_or(&Value::Null, |tool| &tool["parameters"]["properties"][key]);
            arguments.insert(key.to_owned(), typed(value.strip_suffix('\n').unwrap_or(value), schema));
            rest = after;
        }
        Some(Self { name: name.to_owned(), arguments })
    }
}

/// The function of this name among OpenAI's `tools`.
pub fn find<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}

fn typed(text: &str, schema: &Value) -> Value {
    let value = match text.trim() {
        // Older templates show earlier calls in Python's spelling, and models follow them.
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        json => serde_json::from_str(json).unwrap_or_else(|_| text.into()),
    };
    let is_text = allows(schema, "string") && !(value.is_null() && allows(schema, "null"));
    if is_text { text.into() } else { value }
}

fn allows(schema: &Value, kind: &str) -> bool {
    let listed = |name| schema[name].as_array().into_iter().flatten();
    schema["type"] == kind
        || listed("type").any(|one| one == kind)
        || listed("anyOf").chain(listed("oneOf")).any(|option| allows(option, kind))
}
