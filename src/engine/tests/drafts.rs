//! Speculation changes no answer.

use super::*;

const TRAINED: &str = "qwen3_5-mtp";

fn drafting(draft: Draft, tokens: Option<u32>) -> Options {
    Options { draft, draft_tokens: tokens, ..Options::default() }
}

fn small_model(name: &str) -> Draft {
    Draft::Model(fixture(name).to_str().unwrap().into())
}

#[track_caller]
fn assert_same_answer(drafted: &Report, plain: &Report) {
    assert_eq!(
        (&drafted.token_ids, &drafted.text, drafted.finish_reason),
        (&plain.token_ids, &plain.text, plain.finish_reason)
    );
    assert!(drafted.logprobs.iter().zip(&plain.logprobs).all(|(a, b)| (a - b).abs() < 0.01));
}

/// Greedy, penalized, and sampled.
fn requests(base: Request) -> [Request; 3] {
    let penalized = Sampling { repeat_penalty: Some(1.3), presence_penalty: Some(0.4), ..base.sampling };
    let sampled = Sampling { temperature: Some(0.9), top_p: Some(0.95), seed: Some(11), ..penalized };
    [base.sampling, penalized, sampled].map(|sampling| Request { sampling, ..base.clone() })
}

#[test]
fn a_drafting_model_changes_no_answer() {
    let gpu = open_gpu();
    // A model that drafts for itself is nearly always right; a stranger, nearly always wrong.
    for (name, drafter) in
        [(FLOAT, FLOAT), (HYBRID, HYBRID), ("mistral", "mistral"), ("qwen2", "glm"), ("glm", "qwen2")]
    {
        let folder = fixture(name);
        for request in requests(request(&folder, 40, 40)) {
            let plain = run(&gpu, &folder, &drafting(Draft::None, None), &request);
            assert_eq!((plain.passes, plain.tokens_per_pass), (40, 1.0));
            for nodes in [3, 40] {
                let drafted = run(&gpu, &folder, &drafting(small_model(drafter), Some(nodes)), &request);
                assert_same_answer(&drafted, &plain);
                assert!(drafted.draft.drafted_tokens > 0);
                assert!(
                    name != drafter || drafted.tokens_per_pass > 1.5,
                    "{name} {nodes}: {}",
                    drafted.tokens_per_pass
                );
            }
        }
    }
}

#[test]
fn ngrams_and_the_mtp_head_change_no_answer() {
    let gpu = open_gpu();
    let folder = fixture(TRAINED);
    let expected = crate::small_file::read_object(&folder.join("mtp.json")).unwrap();
    let base = Request {
        max_tokens: Some(64),
        ignore_eos: true,
        ..Request::raw(expected["prompt"].as_str().unwrap())
    };
    let greedy = Request { sampling: Sampling { temperature: Some(0.0), ..base.sampling }, ..base };
    for request in requests(greedy) {
        let plain = run(&gpu, &folder, &drafting(Draft::None, None), &request);
        let stop = vec![plain.text.chars().skip(plain.text.chars().count() / 2).take(5).collect()];
        let stopping = Request { stop, ..request.clone() };
        let stopped = run(&gpu, &folder, &drafting(Draft::None, None), &stopping);
        assert!(stopped.token_ids.len() < plain.token_ids.len());
        for (draft, name) in [(Draft::Ngram, "ngram"), (Draft::Mtp, "mtp"), (Draft::Auto, "mtp")] {
            let options = drafting(draft.clone(), (draft != Draft::Auto).then_some(20));
            let drafted = run(&gpu, &folder, &options, &request);
            assert_same_answer(&drafted, &plain);
            assert_eq!(drafted.draft.drafter, name);
            assert!(draft == Draft::Auto || drafted.draft.accepted_tokens > 0, "{name}");
            assert_same_answer(&run(&gpu, &folder, &options, &stopping), &stopped);
        }
    }
}

#[test]
fn drafts_work_with_the_cache_on_the_host_and_within_the_budget() {
    for name in [FLOAT, HYBRID] {
        let gpu = open_gpu();
        let folder = fixture(name);
        let request = request(&folder, 300, 24);
        let options = Options { draft: small_model(name), draft_tokens: Some(12), ..from_disk() };
        let budget = minimum(&gpu, &folder, &options, &request);
        let mut reports = Vec::new();
        for budget in (0..8).map(|step| budget + step * 20_000) {
            let mut engine = load(&gpu, &folder, &with_vram(budget, &options));
            let report = engine.generate(&request, |_| {}).unwrap();
            assert!(report.peak_vram_bytes <= budget);
            reports.push((engine.runtime().plan().unwrap().host_cache_bytes, report));
        }
        assert!(
            reports.iter().any(|(on_host, report)| *on_host > 0 && report.draft.accepted_tokens > 0),
            "{name}"
        );
        let plain = run(&gpu, &folder, &drafting(Draft::None, None), &request);
        reports.iter().for_each(|(_, report)| assert_same_answer(report, &plain));
    }
}

#[test]
fn an_unusable_drafter_is_refused() {
    let gpu = open_gpu();
    for (name, draft, words) in [
        (FLOAT, Draft::Mtp, "no MTP head"),
        ("qwen3_5-text", Draft::Mtp, "--mtp-from"),
        (FLOAT, small_model("llama-f16"), "tokenizer differs"),
    ] {
        let options = drafting(draft, None);
        let model = Model::locate(fixture(name).to_str().unwrap(), &options).unwrap();
        let message = Engine::load(model, &gpu, &options, Instant::now()).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}
