//! Counts a prompt's tokens and predicts a model's speed on it, without downloading any weights.
//!
//!     cargo run --release --example inspect -- HuggingFaceTB/SmolLM2-1.7B-Instruct "What is a sluice?"

use sluice::{Message, Options, Request, Tokenizer, Workload};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, question] = &arguments[..] else { return Err("usage: inspect MODEL QUESTION".into()) };
    let options = Options::default();

    let tokenizer = Tokenizer::open(model, &options)?;
    let ids = tokenizer.encode(&Request::chat(vec![Message::user(question)]))?;
    println!("{} tokens: {:?}", ids.len(), tokenizer.decode(&ids)?);

    let mut workload = Workload::default();
    workload.prompt_tokens = Some(ids.len() as u32);
    let forecast = sluice::plan(model, &options, &workload)?;
    println!("{} MB to download", forecast.missing_bytes / 1_000_000);
    println!("{:.1} tokens a second on {}", forecast.predicted_tokens_per_second, forecast.device.name);
    if let Some(advice) = forecast.advice {
        println!("{:.1} with {}", advice.predicted_tokens_per_second, advice.change);
    }
    Ok(())
}
