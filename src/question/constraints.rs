//! The parameters that say what an answer may be: its format, its tools, and how much it thinks.

use serde_json::{Map, Value, json};

use super::refusal::Refusal;
use crate::text::{Calls, Tokenizer};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// `None` leaves the content free.
pub fn schema(mut format: Value) -> Result<Option<Value>, Refusal> {
    let schema = match format["type"].as_str() {
        Some("text") => return Ok(None),
        // llama.cpp takes a schema here too.
        Some("json_object") => format.get_mut("schema").map_or(json!({"type": "object"}), Value::take),
        Some("json_schema") => format.pointer_mut("/json_schema/schema").map(Value::take).unwrap_or_default(),
        _ => {
            return Err(Refusal::invalid(
                "response_format",
                "must be of the type text, json_object or json_schema",
            ));
        }
    };
    match schema {
        Value::Object(_) | Value::Bool(_) => Ok(Some(schema)),
        _ => Err(Refusal::invalid("response_format", "needs a JSON schema in `json_schema.schema`")),
    }
}

/// Leaves the tools that the model may call. It is shown no others.
pub fn choose_tools(
    tools: &mut Vec<Value>,
    choice: Option<Value>,
    tokenizer: &Tokenizer,
) -> Result<Calls, Refusal> {
    let choice = choice.unwrap_or(json!("auto"));
    if choice == "none" {
        tools.clear();
    }
    if tools.iter().any(|tool| tool["type"] != "function" || !tool["function"]["name"].is_string()) {
        return Err(Refusal::invalid("tools", "must be of the type \"function\", each with a name"));
    }
    if !tools.is_empty() && !tokenizer.takes_tools() {
        return Err(Refusal::unsupported("tools", "this model's chat template has no place for them"));
    }
    let is_offered = |name| tools.iter().any(|tool| tool["function"]["name"] == name);
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto" | "none"), _) => Ok(Calls::Optional),
        (Some("required"), _) if !tools.is_empty() => Ok(Calls::Required),
        (_, Some(name)) if is_offered(name) => Ok(Calls::Named(name.into())),
        (Some("required"), _) | (_, Some(_)) => {
            Err(Refusal::invalid("tool_choice", "asks for a tool that is not among `tools`"))
        }
        _ => Err(Refusal::unsupported("tool_choice", "send \"auto\", \"none\", \"required\" or a function")),
    }
}

/// Sets the nearest level that the template has. A word that is no usual level goes to the template as it is.
pub fn set_effort(
    effort: &str,
    tokenizer: &Tokenizer,
    variables: &mut Map<String, Value>,
) -> Result<(), Refusal> {
    let has_levels = tokenizer.template_reads("reasoning_effort");
    let Some(asked) = EFFORTS.iter().position(|level| *level == effort) else {
        variables.insert("reasoning_effort".into(), effort.into());
        let problem = format!("must be one of {}", EFFORTS.join(", "));
        return if has_levels { Ok(()) } else { Err(Refusal::invalid("reasoning_effort", problem)) };
    };
    let thinks = asked > usize::from(!has_levels);
    if tokenizer.template_reads("enable_thinking") && (!thinks || !has_levels) {
        variables.insert("enable_thinking".into(), thinks.into());
    } else if has_levels {
        let mut known =
            Vec::from_iter((0..EFFORTS.len()).filter(|&level| tokenizer.template_quotes(EFFORTS[level])));
        // A template that only prints the word knows the usual three.
        if known.len() < 2 {
            known = vec![2, 3, 4];
        }
        // Of two that are as near, the higher.
        let nearest = known
            .into_iter()
            .rev()
            .filter(|&level| level > 0 || asked == 0)
            .min_by_key(|level| level.abs_diff(asked));
        variables.extend(nearest.map(|level| ("reasoning_effort".into(), EFFORTS[level].into())));
    }
    Ok(())
}
