//! The MTP head against a reference built from transformers' own layers.

use std::{path::Path, sync::Arc, time::Instant};

use serde::Deserialize;

use super::{Draft, DraftPlan, Drafter};
use crate::{
    engine::{
        Engine, Model, Options, Request,
        tests::{fixture, open_gpu},
    },
    executor::{Logits, Run},
    kernels::tuning::Tuning,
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
    let executor = &mut engine.executor;
    let tensors = engine.model.download().unwrap();
    let plan = DraftPlan::new(&engine.model, &tensors, &mut executor.planner, &options, true).unwrap();
    let mut head =
        plan.neural(&executor.planner, &gpu, &Arc::new(Tuning::defaults(&gpu)), &options).unwrap().unwrap();

    let sequence = executor.sequences.open();
    let rows = reference.prompt_ids.len() as u32;
    executor.reserve(&[(sequence, rows)], 1).unwrap();
    let summary =
        executor.pass(&[Run::new(sequence, &reference.prompt_ids, Logits::Last)], &mut |_| {}).unwrap()[0];
    assert_eq!(summary.best, reference.next_token);
    head.observe(executor, &Vec::from_iter(0..rows)).unwrap();
    let (hidden, _) = head.catch_up(&[&reference.prompt_ids[..], &[summary.best]].concat()).unwrap();
    let vocabulary = 0..reference.logits.len() as u32;
    let first = head.executor.logits(0, vocabulary.clone()).unwrap();
    let best = vocabulary.clone().max_by(|&a, &b| first[a as usize].total_cmp(&first[b as usize])).unwrap();
    head.run_nodes(&[best], &[None], &hidden).unwrap();
    [first, head.executor.logits(0, vocabulary).unwrap()]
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
