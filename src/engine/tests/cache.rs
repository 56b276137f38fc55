//! What the KV cache keeps, and what it costs.

use super::*;
use crate::{CacheType, Message};

#[test]
fn conversations_that_take_turns_each_compute_only_what_is_new() {
    let gpu = open_gpu();
    for name in [FLOAT, HYBRID, "mistral"] {
        let folder = fixture(name);
        let mut engine = load(&gpu, &folder, &Options { reuse_prefixes: true, ..undrafted() });
        let opening = |number| vec![Message::user(format!("{number}: which way does the water go?"))];
        let mut conversations = Vec::from_iter((0..8).map(|number| (opening(number), 0)));
        let mut last = None;
        for _ in 0..3 {
            for (messages, known_tokens) in &mut conversations {
                let turn = Request { prompt: Prompt::Chat(messages.clone()), ..request(&folder, 5, 3) };
                let report = engine.generate(&turn, |_| {}).unwrap();
                assert!(
                    report.reused_prompt_tokens + 2 >= *known_tokens,
                    "{name}: {}",
                    report.reused_prompt_tokens
                );
                *known_tokens = report.prompt_ids.len();
                messages.extend([Message::assistant("Down."), Message::user("And then?")]);
                last = Some((turn, report));
            }
        }
        drop(engine);
        let (turn, report) = last.unwrap();
        assert_same_answer(&report, &run(&gpu, &folder, &undrafted(), &turn));
    }
}

#[test]
fn growth_adds_pages_and_leaves_the_old_ones_where_they_lie() {
    let gpu = open_gpu();
    let folder = fixture(FLOAT);
    let mut engine = load(&gpu, &folder, &undrafted());
    let long = request(&folder, 5, 400);
    engine.enqueue(&long, engine.model.encode_text(&long).unwrap()).unwrap();
    engine.advance(&mut |_, _| {}).unwrap();
    let first = engine.runtime().store().segments(0).to_vec();
    (0..330).for_each(|_| engine.advance(&mut |_, _| {}).unwrap());
    let grown = engine.runtime().store().segments(0);
    assert_eq!((first.len(), grown.len()), (1, 2));
    assert!(grown[0].buffer.is(&first[0].buffer));
}

#[test]
fn a_windowed_layer_keeps_only_its_window() {
    let gpu = open_gpu();
    let folder = fixture("mistral");
    let mut engine = load(&gpu, &folder, &undrafted());
    let report = engine.generate(&request(&folder, 5, 400), |_| {}).unwrap();
    let window = engine.runtime().kv.shape.shortest_window().unwrap();
    let held_tokens = 16 * engine.runtime().plan().unwrap().units[0];
    assert!(
        report.token_ids.len() == 400 && held_tokens <= window + 208,
        "{held_tokens} for a window of {window}"
    );
}

#[test]
fn an_8_bit_cache_takes_about_half_the_memory_and_stays_close() {
    let gpu = open_gpu();
    let folder = fixture("qwen3");
    let [exact, rounded] = [CacheType::F16, CacheType::Q8].map(|cache_type| {
        let mut engine = load(&gpu, &folder, &Options { cache_type, ..undrafted() });
        let report = engine.generate(&request(&folder, 300, 1), |_| {}).unwrap();
        (engine.runtime().plan().unwrap().cache_bytes as f64, report)
    });
    assert!((0.5..0.57).contains(&(rounded.0 / exact.0)), "{} of {}", rounded.0, exact.0);
    let error = (rounded.1.logprobs[0] - exact.1.logprobs[0]).abs();
    assert!(rounded.1.token_ids == exact.1.token_ids && error > 0.0 && error < 0.1, "{error}");
}

/// The counts of a decoding pass, once the weights are loaded.
fn steady_counts(engine: &mut Engine, requests: &[Request]) -> crate::trace::Counts {
    for request in requests {
        engine.enqueue(request, engine.model.encode_text(request).unwrap()).unwrap();
    }
    (0..16).for_each(|_| engine.advance(&mut |_, _| {}).unwrap());
    let before = engine.runtime().counts();
    engine.advance(&mut |_, _| {}).unwrap();
    engine.runtime().counts().since(&before)
}

#[test]
fn a_resident_model_waits_once_a_pass_however_it_samples() {
    let gpu = open_gpu();
    for name in [FLOAT, HYBRID, EXPERTS, "qwen3_5_moe"] {
        let folder = fixture(name);
        let greedy = request(&folder, 5, 200);
        let sampled =
            Request { sampling: Sampling { temperature: Some(1.0), ..greedy.sampling }, ..greedy.clone() };
        for requests in [vec![greedy], vec![sampled; 3]] {
            let counts = steady_counts(&mut load(&gpu, &folder, &undrafted()), &requests);
            assert_eq!((counts.passes, counts.gpu_waits), (1, 1), "{name}");
        }
    }
}

#[test]
fn a_cache_on_the_host_costs_no_wait() {
    let gpu = open_gpu();
    let folder = fixture(HYBRID);
    let requests = [request(&folder, 300, 40)];
    let mut engine =
        load(&gpu, &folder, &with_vram(minimum(&gpu, &folder, &from_disk(), &requests[0]), &from_disk()));
    let counts = steady_counts(&mut engine, &requests);
    let plan = engine.runtime().plan().unwrap();
    // The only staging buffer may have to be waited for, once for each bucket.
    assert!(plan.host_cache_bytes > 0 && counts.gpu_waits <= 1 + plan.dense.tiers.len() as u64, "{counts:?}");
}
