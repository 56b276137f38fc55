//! Gets an answer that follows a JSON schema, and then lets the model call a tool.
//!
//!     cargo run --release --example tools -- MODEL
//!
//! The second part needs a model whose chat template takes tools, such as Qwen3.

use serde_json::json;
use sluice::{Engine, Message, Options, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).ok_or("usage: tools MODEL")?;
    let mut engine = Engine::open(&model, &Options::default())?;

    let river = json!({
        "type": "object",
        "properties": {"river": {"type": "string", "maxLength": 20}},
        "required": ["river"],
        "additionalProperties": false,
    });
    let request =
        Request::chat(vec![Message::user("Which river flows through Paris?")]).with_schema(river.clone());
    println!("{}", engine.generate(&request, |_| {})?.content);

    let tools = vec![json!({"type": "function", "function": {"name": "water_level", "parameters": river}})];
    let mut messages = vec![Message::user("How high is the Seine today?")];
    let mut report = engine.generate(&Request::chat(messages.clone()).with_tools(tools.clone()), |_| {})?;
    if !report.tool_calls.is_empty() {
        messages.push(report.message());
        for call in &report.tool_calls {
            println!("calling {} with {:?}", call.name, call.arguments);
            messages.push(call.result("3 metres"));
        }
        report = engine.generate(&Request::chat(messages).with_tools(tools), |_| {})?;
    }
    println!("{}", report.content);
    Ok(())
}
