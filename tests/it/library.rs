//! What a program can do with the library alone.

use std::collections::HashMap;

use serde_json::{Value, json};
use sluice::{Engine, Error, Event, Message, Options, Request, Tokenizer, Workload};

use crate::support::*;

fn on_cpu() -> Options {
    let mut options = Options::default();
    options.device = Some("cpu".into());
    options
}

fn open(name: &str) -> Engine {
    Engine::open(fixture(name).to_str().unwrap(), &on_cpu()).unwrap()
}

fn greedy(mut request: Request, max_tokens: usize) -> Request {
    request.sampling.temperature = Some(0.0);
    request.max_tokens = Some(max_tokens);
    request.ignore_eos = true;
    request
}

#[test]
fn requests_share_passes_and_a_cancelled_one_is_heard_of_no_more() {
    let mut engine = open(SMALL);
    let cases = Vec::from_iter(Expected::of(&fixture(SMALL)).cases.into_iter().filter(|case| case.raw));
    let request = |case: &Case| greedy(Request::raw(&case.prompt), case.token_ids.len());
    let endless = engine.submit(&greedy(Request::raw("water"), 500)).unwrap();
    let mut waiting: HashMap<_, _> =
        cases.iter().map(|case| (engine.submit(&request(case)).unwrap(), case)).collect();
    assert!(engine.step(|_, _| {}).unwrap().is_empty());
    engine.cancel(endless);
    // The others end meanwhile, and their reports wait for the next step.
    assert_eq!(engine.generate(&request(&cases[0]), |_| {}).unwrap().token_ids, cases[0].token_ids);
    while !engine.pending().is_empty() {
        for (id, report) in engine.step(|id, _: Event| assert_ne!(id, endless)).unwrap() {
            assert_eq!(report.unwrap().token_ids, waiting.remove(&id).unwrap().token_ids);
        }
    }
    assert!(cases.len() > 1 && waiting.is_empty() && engine.step(|_, _| {}).unwrap().is_empty());
}

#[test]
fn a_call_is_parsed_and_its_result_goes_back() {
    let mut engine = open("../scripted");
    let tools = vec![json!({"type": "function", "function": {"name": "level"}})];
    let mut request = Request::chat(vec![Message::user("How high?")]).with_tools(tools.clone());
    request.template_variables.insert("script".into(), "qwen".into());
    let asked = engine.generate(&request, |_| {}).unwrap();
    let [call] = &asked.tool_calls[..] else { panic!("{asked:?}") };
    assert_eq!(
        (&*asked.content, &*call.name, json!(call.arguments)),
        ("Wait.", "level", json!({"lock": "7", "days": 2}))
    );

    let request = Request::chat(vec![Message::user("How high?"), asked.message(), call.result("3 m")])
        .with_tools(tools);
    let answered = engine.generate(&request, |_| {}).unwrap();
    assert_eq!(
        (answered.reasoning_content.as_deref(), &*answered.content),
        (Some("Let me look."), "It is 3 metres.")
    );
    let tokenizer = Tokenizer::open(fixture("../scripted").to_str().unwrap(), &on_cpu()).unwrap();
    assert_eq!(tokenizer.encode(&request).unwrap(), answered.prompt_ids);
    let prompt = tokenizer.decode(&answered.prompt_ids).unwrap();
    assert!(["Wait.", "days", "3 m<|im_end|>"].iter().all(|part| prompt.contains(part)), "{prompt}");
    assert!(matches!(tokenizer.decode(&[1 << 20]), Err(Error::InvalidInput(_))));
    assert!(matches!(
        engine.submit(&Request::raw("a").with_tools(vec![json!({})])),
        Err(Error::InvalidInput(_))
    ));
}

#[test]
fn an_answer_follows_its_schema() {
    let schema = json!({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2});
    let request = Request::chat(vec![Message::user("Hi")]).with_schema(schema);
    let content = open(SMALL).generate(&request, |_| {}).unwrap().content;
    assert!(serde_json::from_str::<[bool; 2]>(&content).is_ok(), "{content}");
}

#[test]
fn a_forecast_is_what_the_command_prints() {
    let mut workload = Workload::default();
    workload.machine = Some("rx6400".into());
    let forecast = sluice::plan(fixture(SMALL).to_str().unwrap(), &Options::default(), &workload).unwrap();
    let printed: Value =
        sluice(&["plan", "--json", "--machine", "rx6400"]).arg(fixture(SMALL)).finish().json();
    assert_eq!(json!(forecast), printed);
}
