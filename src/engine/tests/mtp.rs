//! The MTP head against a reference built from transformers' own layers.

use serde::Deserialize;

use super::*;
use crate::{
    engine::DraftPlan,
    runtime::{Detail, Logits, PassSize, Retention, Run},
};

#[derive(Deserialize)]
struct Reference {
    prompt_ids: Vec<u32>,
    next_token: u32,
    logits: Vec<f32>,
    second_logits: Vec<f32>,
    nf4_logits: Vec<f32>,
    acceptance: Acceptance,
}

#[derive(Deserialize)]
struct Acceptance {
    prompts: Vec<String>,
    tokens: usize,
    depth1_rate: f64,
}

fn reference() -> Reference {
    serde_json::from_slice(&std::fs::read(fixture("qwen3_5-mtp").join("mtp.json")).unwrap()).unwrap()
}

fn model(options: &Options) -> Model {
    Model::locate(fixture("qwen3_5-mtp").to_str().unwrap(), options).unwrap()
}

/// The head's logits after the reference's prompt, and one drafted token further.
fn head_logits(mtp_from: Option<&Path>) -> [Vec<f32>; 2] {
    let reference = reference();
    let gpu = open_gpu();
    let plain = Options { draft: Draft::None, ..Options::default() };
    let mut engine = Engine::load(model(&plain), &gpu, &plain, Instant::now()).unwrap();
    let options =
        Options { draft: Draft::Mtp, mtp_from: mtp_from.map(|path| path.to_str().unwrap().into()), ..plain };
    let tensors = engine.model.download().unwrap();
    let runtime = &mut engine.scheduler.runtime;
    let plan = DraftPlan::new(&engine.model, &tensors, &mut runtime.planner, &options, true).unwrap();
    let mut head = plan.neural(&runtime.planner, &gpu, &options).unwrap().unwrap().runtime;

    let rows = reference.prompt_ids.len();
    let size = PassSize { draft_rows: 1, ..PassSize::new(rows, 1) };
    let [sequence, head_sequence] =
        [&mut *runtime, &mut head].map(|runtime| runtime.kv.open(&[], rows as u32 + 1));
    let run = Run { hidden_rows: rows, ..Run::new(sequence, &reference.prompt_ids, Logits::Last) };
    let output = runtime
        .reserve(&[], size, Retention::default())
        .unwrap()
        .pass(&[run], &mut |_| {})
        .unwrap()
        .remove(0);
    assert_eq!(output.summaries[0].best, reference.next_token);

    let mut forward = head.reserve(&[], size, Retention::default()).unwrap();
    let tokens = [&reference.prompt_ids[1..], &[reference.next_token]].concat();
    let run = Run {
        detail: Detail::Whole,
        hidden_rows: 1,
        extra_input: &output.hidden,
        ..Run::new(head_sequence, &tokens, Logits::Last)
    };
    let first = forward.pass(&[run], &mut |_| {}).unwrap().remove(0);
    let run =
        Run { tokens: &[first.summaries[0].best], parents: Some(&[None]), extra_input: &first.hidden, ..run };
    let second = forward.pass(&[run], &mut |_| {}).unwrap().remove(0);
    [first.logits, second.logits]
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    let error = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(found.len() == expected.len() && error < 0.05, "{error}");
}

#[test]
fn the_head_gives_the_references_logits_at_two_depths() {
    let [first, second] = head_logits(None);
    assert_close(&first, &reference().logits);
    assert_close(&second, &reference().second_logits);
}

#[test]
fn a_quantized_head_can_come_from_another_checkpoint() {
    let [first, _] = head_logits(Some(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/mtp/nf4")));
    assert_close(&first, &reference().nf4_logits);
}

#[test]
fn a_trained_head_is_accepted_as_often_as_in_the_reference() {
    let Acceptance { prompts, tokens, depth1_rate } = reference().acceptance;
    let gpu = open_gpu();
    let measure = |draft_tokens| {
        let options = Options { draft: Draft::Mtp, draft_tokens: Some(draft_tokens), ..Options::default() };
        let mut engine = Engine::load(model(&options), &gpu, &options, Instant::now()).unwrap();
        let reports = prompts.iter().map(|prompt| {
            let mut request = Request { max_tokens: Some(tokens), ignore_eos: true, ..Request::raw(prompt) };
            request.sampling.temperature = Some(0.0);
            engine.generate(&request, |_| {}).unwrap()
        });
        let count = prompts.len() as f64;
        reports.fold((0.0, 0.0), |(rate, each), report| {
            (rate + report.acceptance_rate / count, each + report.tokens_per_pass / count)
        })
    };
    let (rate, _) = measure(1);
    let (_, tokens_per_pass) = measure(16);
    println!("one token accepted at {rate:.3}; a tree of 16 gives {tokens_per_pass:.2} tokens a pass");
    // A pass drafts only at the positions where the last one ended, so the samples differ.
    assert!(depth1_rate > 0.6 && (rate - depth1_rate).abs() < 0.12, "{rate} against {depth1_rate}");
    assert!(tokens_per_pass > 2.5, "{tokens_per_pass}");
}
