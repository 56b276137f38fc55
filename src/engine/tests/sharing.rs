//! Requests that share passes and prefixes get the answers that they would get alone.

use super::*;
use crate::text::Message;

/// Twelve of different lengths, which start with the same 40 tokens; every third is sampled.
pub fn variations(folder: &Path) -> Vec<Request> {
    let base = request(folder, 40, 0);
    let Prompt::Raw(text) = &base.prompt else { unreachable!() };
    let vary = |index: usize| Request {
        prompt: Prompt::Raw(format!("{text}\n{}", format!("{index} and").repeat(1 + index % 4))),
        max_tokens: Some(4 + 3 * (index % 5)),
        sampling: Sampling {
            temperature: Some(if index.is_multiple_of(3) { 0.8 } else { 0.0 }),
            seed: Some(index as u64),
            ..base.sampling
        },
        ..base.clone()
    };
    (0..12).map(vary).collect()
}

#[test]
fn an_answer_does_not_depend_on_its_batch() {
    let gpu = open_gpu();
    for name in [FLOAT, HYBRID, EXPERTS] {
        let folder = fixture(name);
        let requests = variations(&folder);
        let alone: Vec<_> =
            requests.iter().map(|request| run(&gpu, &folder, &undrafted(), request).token_ids).collect();
        let tight = minimum(&gpu, &folder, &undrafted(), &requests[4]) * 3 / 2;
        let few = Options { parallel: Some(5), draft: Draft::Ngram, draft_tokens: Some(4), ..undrafted() };
        for (options, most_passes) in [(undrafted(), 19), (few, 40), (with_vram(tight, &undrafted()), 200)] {
            let mut engine = load(&gpu, &folder, &options);
            let reports = together(&mut engine, &requests);
            assert_eq!(
                Vec::from_iter(reports.iter().map(|report| report.token_ids.clone())),
                alone,
                "{name} {options:?}"
            );
            let passes = engine.runtime().counts().passes;
            assert!(passes <= most_passes, "{name}: {passes} passes");
            assert!(
                options.vram_bytes.is_some()
                    || reports[1..].iter().all(|report| report.reused_prompt_tokens >= 39),
                "{name}"
            );
            assert!(engine.runtime().kv.ends().iter().all(|&end| end == 0), "every page is free again");
        }
    }
}

#[test]
fn a_second_turn_computes_only_what_is_new() {
    let gpu = open_gpu();
    for name in [FLOAT, HYBRID] {
        let folder = fixture(name);
        let turn = |messages: &[Message]| Request {
            prompt: Prompt::Chat(messages.to_vec()),
            ..request(&folder, 40, 6)
        };
        let mut messages = vec![Message::user("Which way does the water go when the gate is open?")];
        let mut engine = load(&gpu, &folder, &Options { reuse_prefixes: true, ..undrafted() });
        let first = engine.generate(&turn(&messages), |_| {}).unwrap();
        // Not the answer that was given, as when a template drops the thinking from it.
        messages.extend([Message::assistant("Down."), Message::user("And then?")]);
        let second = engine.generate(&turn(&messages), |_| {}).unwrap();
        drop(engine);
        assert_eq!(
            (first.reused_prompt_tokens, second.reused_prompt_tokens),
            (0, first.prompt_ids.len()),
            "{name}"
        );
        assert_eq!(second.token_ids, run(&gpu, &folder, &undrafted(), &turn(&messages)).token_ids);
    }
}

#[test]
fn a_cancelled_request_frees_its_place() {
    let gpu = open_gpu();
    let folder = fixture(HYBRID);
    let requests = variations(&folder);
    let alone = run(&gpu, &folder, &undrafted(), &requests[1]);
    let mut engine = load(&gpu, &folder, &Options { parallel: Some(1), ..undrafted() });
    let endless = Request { max_tokens: None, ..requests[0].clone() };
    let left = engine.enqueue(&endless, engine.model.encode_text(&endless).unwrap()).unwrap();
    engine.advance(&mut |_, _| {}).unwrap();
    engine.scheduler.cancel(left);
    assert_eq!(together(&mut engine, &requests[1..2])[0].token_ids, alone.token_ids);
}

#[test]
fn a_kept_prefix_gives_way_to_a_request_that_fits_only_alone() {
    let gpu = open_gpu();
    for name in [FLOAT, HYBRID] {
        let folder = fixture(name);
        let resident = Options { mode: Mode::Resident, ..undrafted() };
        let base = request(&folder, 300, 2);
        let Prompt::Raw(text) = &base.prompt else { unreachable!() };
        let chat = |start| Request {
            prompt: Prompt::Chat(vec![Message::user(format!("{start} {text}"))]),
            ..base.clone()
        };
        let budget = minimum(&gpu, &folder, &resident, &chat("a"));
        let mut engine =
            load(&gpu, &folder, &Options { reuse_prefixes: true, ..with_vram(budget, &resident) });
        for start in ["a", "b", "a"] {
            assert_eq!(engine.generate(&chat(start), |_| {}).unwrap().token_ids.len(), 2, "{name}");
        }
    }
}
