//! Answers several questions in shared passes, and cancels an answer once it has ended a line.
//!
//!     cargo run --release --example many -- HuggingFaceTB/SmolLM2-135M-Instruct "What is a weir?" "Name ten rivers."

use std::collections::HashMap;

use sluice::{Engine, Event, Message, Options, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().ok_or("usage: many MODEL QUESTION...")?;
    let mut engine = Engine::open(&model, &Options::default())?;

    let mut questions = HashMap::new();
    for question in arguments {
        let mut request = Request::chat(vec![Message::user(&question)]);
        request.max_tokens = Some(64);
        questions.insert(engine.submit(&request)?, question);
    }
    while !engine.pending().is_empty() {
        let mut too_long = Vec::new();
        let ended = engine.step(|id, event| {
            if matches!(event, Event::Text(text) if text.contains('\n')) {
                too_long.push(id);
            }
        })?;
        for (id, report) in ended {
            println!("{} {}", questions[&id], report?.content);
        }
        for id in engine.pending().into_iter().filter(|id| too_long.contains(id)) {
            engine.cancel(id);
            println!("{} (cancelled)", questions[&id]);
        }
    }
    Ok(())
}
