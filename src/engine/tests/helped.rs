//! The CPU beside a GPU.

use std::sync::atomic::Ordering;

use serde_json::Value;

use super::*;

fn shared(cpu_share: f64) -> Options {
    Options { cpu_share: Some(cpu_share), ..undrafted() }
}

#[test]
fn every_fixture_matches_transformers_at_each_share_with_drafts_and_in_a_batch() {
    let gpu = open_gpu();
    let mut folders =
        Vec::from_iter(std::fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().path()));
    folders.retain(|folder| folder.is_dir());
    folders.sort();
    let mut drafted_tokens = 0;
    let mut partly_on_cpu = 0;
    for (number, folder) in folders.iter().enumerate() {
        let expected = crate::small_file::read_object(&folder.join("expected.json")).unwrap();
        let is_short = |case: &&Value| case["name"] == "raw-5" || case["name"] == "raw-40";
        let cases = Vec::from_iter(expected["cases"].as_array().unwrap().iter().filter(is_short));
        let count = |case: &Value, field: &str| case[field].as_array().unwrap().len();
        let ask = |case: &&Value| {
            let mut request = request(
                folder,
                case["name"].as_str().unwrap()[4..].parse().unwrap(),
                count(case, "token_ids"),
            );
            request.sampling.repeat_penalty = Some(1.0);
            request
        };
        let requests = Vec::from_iter(cases.iter().map(ask));
        for share in [0.0, 0.5, 1.0] {
            let options = Options {
                draft: Draft::Model(folder.to_str().unwrap().into()),
                draft_tokens: Some(3),
                mode: Mode::Stream,
                // The tiers take turns.
                ram_bytes: [None, Some(0), Some(40_000)][number % 3],
                ..shared(share)
            };
            let reports = together(&mut load(&gpu, folder, &options), &requests);
            for (report, case) in reports.iter().zip(&cases) {
                assert_eq!(serde_json::json!(report.token_ids), case["token_ids"], "{folder:?} at {share}");
                for (found, expected) in report.logprobs.iter().zip(case["logprobs"].as_array().unwrap()) {
                    assert!(
                        (f64::from(*found) - expected.as_f64().unwrap()).abs() <= 0.05,
                        "{folder:?} at {share}"
                    );
                }
                let profile = &report.profile;
                assert_eq!(
                    (profile.cpu_bytes > 0, profile.upload_bytes > 0),
                    (share > 0.0, share < 1.0),
                    "{folder:?}"
                );
                drafted_tokens += report.draft.accepted_tokens;
                partly_on_cpu += usize::from(profile.hand_overs > 0);
            }
        }
    }
    assert!(drafted_tokens > 5 * folders.len() && partly_on_cpu >= folders.len());
}

#[test]
fn a_fixed_share_is_kept_and_repeats_its_bits_on_every_path() {
    let gpu = open_gpu();
    let mut partly_resident = 0;
    for name in [FLOAT, HYBRID, EXPERTS, "qwen3_5_moe"] {
        let folder = fixture(name);
        let request = request(&folder, 300, 24);
        let alone = run(&gpu, &folder, &undrafted(), &request);
        for share in [0.2, 0.6, 1.0] {
            let budget =
                minimum(&gpu, &folder, &shared(share), &request) + alone.placement.vram_bytes * 3 / 4;
            let options = with_vram(budget, &shared(share));
            let first = run(&gpu, &folder, &options, &request);
            assert_same_answer(&first, &alone);
            assert!(share < 1.0 || first.profile.cpu_bytes > 0, "{name}");
            partly_resident += usize::from(first.placement.vram_bytes > 0 && first.profile.cpu_bytes > 0);
            for (upload, threads) in gpu.uploads().into_iter().zip(1..) {
                let other = Options { upload: Some(upload), threads: Some(threads), ..options.clone() };
                assert_eq!(
                    bits(&run(&gpu, &folder, &other, &request)),
                    bits(&first),
                    "{name} {share} {upload:?}"
                );
            }
        }
    }
    assert!(partly_resident >= 6, "{partly_resident}");
}

#[test]
fn the_cache_follows_its_stages_between_the_processors() {
    let gpu = open_gpu();
    for name in [FLOAT, HYBRID, "qwen2-window", "qwen3_5_moe"] {
        let folder = fixture(name);
        let request = request(&folder, 40, 30);
        let alone = run(&gpu, &folder, &undrafted(), &request);
        let options = Options { draft: Draft::Ngram, draft_tokens: Some(3), ..shared(0.7) };
        let mut engine = load(&gpu, &folder, &options);
        let tight = {
            let planner = &engine.runtime().planner;
            planner.minimum_bytes(&crate::plan::Demand::decoding(&planner.cache, 512))
        };
        let stored_bytes = engine.runtime().planner.weights.stored_bytes;
        engine.enqueue(&request, engine.model.encode_text(&request).unwrap()).unwrap();
        let mut report = None;
        let mut budgets =
            [0, 3, 1, 40, 2].map(|quarters| tight + quarters * stored_bytes / 4).into_iter().cycle();
        while report.is_none() {
            engine.scheduler.runtime.set_budget(budgets.next().unwrap());
            let mut listener = |_, update: Update| {
                if let Update::Finished(finished) = update {
                    report = Some(finished.unwrap());
                }
            };
            engine.advance(&mut listener).unwrap();
        }
        let report = report.unwrap();
        assert_same_answer(&report, &alone);
        assert!(report.profile.hand_overs > 0, "{name}");
    }
}

#[test]
fn a_failure_on_either_side_ends_the_pass() {
    for name in [FLOAT, EXPERTS] {
        let options = Options { mode: Mode::Stream, ram_bytes: Some(0), ..shared(0.5) };
        let request = request(&fixture(name), 5, 8);
        for at in 0..6 {
            let gpu = open_gpu();
            let copy = faults::copy_of(name);
            let mut engine = load(&gpu, copy.path(), &options);
            let interrupt = || options.interrupt.store(true, Ordering::Relaxed);
            assert!(matches!(
                faults::generate_with(&mut engine, &request, at, interrupt),
                Err(Error::Interrupted)
            ));
            options.interrupt.store(false, Ordering::Relaxed);
            assert_eq!(engine.generate(&request, |_| {}).unwrap().token_ids.len(), 8);

            let outcome = faults::generate_with(&mut engine, &request, at, || wgpu_of(&gpu).lose());
            assert!(matches!(outcome, Err(Error::Device(_))), "{outcome:?}");
        }
        let copy = faults::copy_of(name);
        let mut engine = load(&open_gpu(), copy.path(), &Options { cpu_share: Some(1.0), ..options.clone() });
        let file = engine.runtime().planner.weights.matrices[0].data.source.path().to_owned();
        let shrink = || std::fs::File::options().write(true).open(&file).unwrap().set_len(2000).unwrap();
        let error = faults::generate_with(&mut engine, &request, 2, shrink).unwrap_err();
        assert!(error.to_string().contains(file.file_name().unwrap().to_str().unwrap()), "{error}");
    }
}
