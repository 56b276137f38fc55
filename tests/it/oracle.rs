//! Every fixture, and one real model, against what transformers computed.

use std::{fs, path::PathBuf};

use serde::Deserialize;
use serde_json::Value;
use sluice::{Engine, Event, Message, Mode, Options, Request};

use crate::support::*;

const TOLERANCE: f32 = 0.05;

fn fixtures() -> Vec<PathBuf> {
    let entries = fs::read_dir(test_data("fixtures")).unwrap().map(|entry| entry.unwrap().path());
    let folders = Vec::from_iter(entries.filter(|path| path.is_dir()));
    assert!(folders.len() >= 48);
    folders
}

pub fn check(model: &str, case: &Case, report: &Value) {
    let what = format!("{model}, {}", case.name);
    assert_eq!(ids(&report["prompt_ids"]), case.prompt_ids, "{what}");
    assert_eq!(ids(&report["token_ids"]), case.token_ids, "{what}");
    assert_eq!(report["text"], case.text, "{what}");
    let logprobs = Vec::<f32>::deserialize(&report["logprobs"]).unwrap();
    assert_eq!(logprobs.len(), case.logprobs.len(), "{what}");
    for (found, expected) in logprobs.iter().zip(&case.logprobs) {
        assert!((found - expected).abs() <= TOLERANCE, "{what}: {found} against {expected}");
    }
}

pub fn check_all(model: &str, expected: &Expected, options: &Options) {
    let mut engine = Engine::open(model, options).unwrap_or_else(|error| panic!("{model}: {error}"));
    assert!(!expected.cases.is_empty());
    for case in &expected.cases {
        let messages = case.system.iter().map(Message::system).chain([Message::user(&case.prompt)]);
        let mut request =
            if case.raw { Request::raw(&case.prompt) } else { Request::chat(messages.collect()) };
        request.max_tokens = Some(case.token_ids.len());
        request.ignore_eos = true;
        request.sampling.temperature = Some(0.0);
        request.sampling.repeat_penalty = Some(1.0);
        let mut streamed = String::new();
        let report = engine.generate(&request, |event| {
            if let Event::Text(text) = event {
                streamed += text;
            }
        });
        let report = report.unwrap_or_else(|error| panic!("{model}, {}: {error}", case.name));
        check(model, case, &serde_json::to_value(&report).unwrap());
        assert_eq!(streamed, case.text);
        assert_eq!(report.placement.disk_bytes > 0, options.mode != Mode::Resident);
        assert!(report.peak_vram_bytes <= options.vram_bytes.unwrap_or(u64::MAX));
    }
}

fn check_fixtures(device: &str, mode: Mode) {
    let mut options = Options::default();
    options.device = Some(device.into());
    options.mode = mode;
    options.ram_bytes = Some(0);
    for folder in fixtures() {
        check_all(folder.to_str().unwrap(), &Expected::of(&folder), &options);
    }
}

#[test]
fn every_fixture_matches_transformers_when_resident() {
    check_fixtures("0", Mode::Resident);
}

#[test]
fn every_fixture_matches_transformers_when_streamed() {
    check_fixtures("0", Mode::Stream);
}

#[test]
fn every_fixture_matches_transformers_on_the_cpu() {
    check_fixtures("cpu", Mode::Resident);
    check_fixtures("cpu", Mode::Stream);
}

/// Mesa's OpenGL has no optional feature. Other systems may have no OpenGL with compute shaders.
#[cfg(target_os = "linux")]
#[test]
fn fixtures_match_transformers_on_opengl() {
    for (name, prompt, mode) in [
        (SHARDED, "raw-300", "resident"),
        ("llama-nf4-odd", "raw-40", "stream"),
        ("llama-int8-odd", "raw-5", "resident"),
        ("qwen3_5-nf4", "raw-40", "stream"),
        ("qwen3_moe-fp8", "raw-5", "stream"),
    ] {
        let case = case(name, prompt);
        let flags =
            ["--backend", "gl", "--mode", mode, "--json", "--raw", "--temp", "0", "--ignore-eos", "-n", "8"];
        let report = run(&fixture(name), &flags).args(["-p", &case.prompt]).finish().json();
        assert_eq!(report["device"]["backend"], "gl");
        check(name, &case, &report);
    }
}

#[test]
fn perplexity_matches_transformers() {
    let scored =
        fixtures().into_iter().filter_map(|folder| Some((Expected::of(&folder).perplexity?, folder)));
    let mut scored = Vec::from_iter(scored);
    scored.sort_by(|a, b| a.1.cmp(&b.1));
    assert!(scored.len() >= 6);
    let placements = [&["--mode", "resident"][..], &["--mode", "stream", "--vram", "1MiB"]];
    for ((expected, folder), placement) in scored.iter().zip(placements.into_iter().cycle()) {
        let mut command = sluice(&["perplexity", "--json", "-f", "-", "-c", &expected.window.to_string()]);
        let score = command.arg(folder).args(placement).finish_with(expected.text.as_bytes()).json();
        let ratio = score["perplexity"].as_f64().unwrap() / expected.value;
        assert!((ratio - 1.0).abs() <= 0.005, "{}: {score} against {}", folder.display(), expected.value);
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct; scripts/test runs it"]
fn a_real_model_matches_transformers_through_half_its_size() {
    let mut options = Options::default();
    options.vram_bytes = Some(128 << 20);
    options.ram_bytes = Some(64 << 20);
    let expected = Expected::read(&test_data("real/smollm2-135m-instruct.json"));
    check_all("HuggingFaceTB/SmolLM2-135M-Instruct", &expected, &options);
}
