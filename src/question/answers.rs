//! The parts of OpenAI's answers that a batch's results have too.

use serde_json::{Value, json};

use crate::{engine::Model, scheduler::Choice, text::ToolCall};

/// The `index`th call of the answer with this id.
pub fn call(answer_id: &str, index: usize, ToolCall { name, arguments }: &ToolCall) -> Value {
    let function = json!({"name": name, "arguments": json!(arguments).to_string()});
    json!({"id": format!("call_{answer_id}_{index}"), "type": "function", "function": function})
}

pub fn logprobs(model: &Model, choices: &[Choice]) -> Value {
    let entry = |&(token, logprob): &(u32, f32)| {
        let bytes = model.tokenizer.token_bytes(token);
        json!({"token": String::from_utf8_lossy(&bytes), "logprob": logprob, "bytes": bytes})
    };
    let content = choices.iter().map(|choice| {
        let mut drawn = entry(&choice.drawn);
        drawn["top_logprobs"] = choice.alternatives.iter().map(entry).collect();
        drawn
    });
    json!({"content": Value::from_iter(content)})
}
