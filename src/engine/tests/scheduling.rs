//! The scheduler under seeded disorder.

use std::collections::HashMap;

use super::*;
use crate::random::Random;

/// Some share their starts, and some are sampled.
fn requests(folder: &Path) -> Vec<Request> {
    let base = request(folder, 300, 0);
    let Prompt::Raw(text) = &base.prompt else { unreachable!() };
    let vary = |index: usize| Request {
        prompt: Prompt::Raw(format!(
            "{}{index}",
            String::from_iter(text.chars().skip(index % 2).take([9, 150, 330][index % 3]))
        )),
        max_tokens: Some(3 + 5 * (index % 4)),
        sampling: Sampling {
            temperature: Some(if index % 5 == 1 { 0.8 } else { 0.0 }),
            seed: Some(index as u64),
            ..base.sampling
        },
        ..base.clone()
    };
    (0..9).map(vary).collect()
}

fn disorder_changes_no_answer(name: &str, draft: Draft) {
    let gpu = open_gpu();
    let folder = fixture(name);
    let requests = requests(&folder);
    let alone =
        Vec::from_iter(requests.iter().map(|request| run(&gpu, &folder, &undrafted(), request).token_ids));
    let least = requests.iter().map(|request| minimum(&gpu, &folder, &undrafted(), request)).max().unwrap();
    let mut finished = 0;
    let mut drafted_together = 0;
    for seed in 0..3 {
        let random = &mut Random::new(seed);
        let options = Options {
            draft: draft.clone(),
            draft_tokens: Some(5),
            reuse_prefixes: seed != 1,
            paces_prefill: seed != 2,
            parallel: Some(4),
            ..Options::default()
        };
        let mut engine = load(&gpu, &folder, &options);
        let mut open = HashMap::new();
        for step in 0.. {
            match random.below(12) {
                _ if step >= 60 && open.is_empty() => break,
                _ if step >= 60 => assert!(step < 2000, "seed {seed} never ends"),
                0..4 => {
                    let number = random.below(requests.len() as u32) as usize;
                    let prompt = engine.model.encode_text(&requests[number]).unwrap();
                    open.insert(engine.enqueue(&requests[number], prompt).unwrap().0, number);
                }
                4 => {
                    let mut ids = Vec::from_iter(open.keys().copied());
                    ids.sort_unstable();
                    if let Some(id) = ids.get(random.below(4) as usize) {
                        open.remove(id);
                        engine.scheduler.cancel(crate::draft::RequestId(*id));
                    }
                }
                5 => engine
                    .scheduler
                    .runtime
                    .set_budget(least + [0, least / 8, least, 20 * least][random.below(4) as usize]),
                _ => {}
            }
            let mut drafting = 0;
            let mut listener = |id: crate::draft::RequestId, update: Update| {
                if let Update::Finished(report) = update {
                    let report = report.unwrap();
                    assert_eq!(report.token_ids, alone[open.remove(&id.0).unwrap()], "{name}, seed {seed}");
                    finished += 1;
                    drafting += usize::from(report.draft.drafted_tokens > 0);
                }
            };
            engine.advance(&mut listener).unwrap();
            drafted_together += drafting * usize::from(engine.scheduler.count() > 0);
        }
        let kv = &mut engine.scheduler.runtime.kv;
        kv.clear_prefixes();
        assert!(kv.ends().iter().all(|&end| end == 0), "{name}, seed {seed}: {:?} leaked", kv.ends());
    }
    assert!(
        finished > 25 && drafted_together > 5,
        "{finished} finished, {drafted_together} drafted beside others"
    );
}

#[test]
fn a_dense_model_answers_alike_in_disorder() {
    disorder_changes_no_answer(FLOAT, Draft::Model(fixture(FLOAT).to_str().unwrap().into()));
}

#[test]
fn a_hybrid_answers_alike_in_disorder() {
    disorder_changes_no_answer("qwen3_5-mtp", Draft::Mtp);
}

#[test]
fn a_windowed_model_answers_alike_in_disorder() {
    disorder_changes_no_answer("qwen2-window", Draft::Ngram);
}

#[test]
fn drafts_serve_all_running_requests() {
    let gpu = open_gpu();
    for name in [FLOAT, HYBRID] {
        let folder = fixture(name);
        let requests = [5, 40, 300].map(|tokens| request(&folder, tokens, 24));
        let options = Options {
            draft: Draft::Model(folder.to_str().unwrap().into()),
            draft_tokens: Some(8),
            ..undrafted()
        };
        let drafted = together(&mut load(&gpu, &folder, &options), &requests);
        for (request, drafted) in requests.iter().zip(drafted) {
            assert_same_answer(&drafted, &run(&gpu, &folder, &undrafted(), request));
            assert!(drafted.tokens_per_pass > 1.5, "{name}: {}", drafted.tokens_per_pass);
        }
    }
}
