//! Flags and prompts that cannot be honoured.

use sluice::{Engine, Error, Options, Request};

use crate::support::*;

fn with(flags: &[&str]) -> Finished {
    run(&fixture(SMALL), flags).finish()
}

#[test]
fn wrong_usage_has_status_2() {
    for (flags, word) in [
        (&["--vram", "lots"][..], "3.5GiB"),
        (&["--ram", "1.5"], "3.5GiB"),
        (&["--read-limit", "0"], "more than 0"),
        (&["--layers-per-batch", "0"], "above 0"),
        (&["--context", "0"], "--context"),
        (&["--mode", "fast"], "--mode"),
        (&["--temperature", "-1"], "from 0 to"),
        (&["--top-p", "NaN"], "from 0 to 1"),
        (&["--stop", ""], "--stop"),
        (&["--chat-template-kwargs", "[1]"], "JSON object"),
        (&["--raw", "--system", "Be brief."], "--system"),
        (&["Hello"], "--prompt"),
    ] {
        with(&[&["-p", "Hi"], flags].concat()).assert_refused(2, &[word]);
    }
    with(&[]).assert_refused(2, &["prompt is empty"]);
    with(&["--raw", "-p", ""]).assert_refused(2, &["prompt is empty"]);
}

#[test]
fn a_budget_too_small_names_one_that_works() {
    let case = case(SMALL, "raw-40");
    for mode in [&["--mode", "auto"], &["--mode", "resident"], &["--layers-per-batch", "1"]] {
        let flags = [&["--raw", "--json", "-n", "8", "-p", &case.prompt][..], mode].concat();
        let with_vram = |size: &str| with(&[&flags[..], &["--vram", size]].concat());
        let refusal = with_vram("0");
        refusal.assert_refused(1, &["too little", "the smallest budget that works is --vram"]);
        let suggested = refusal.stderr.split_whitespace().last().unwrap();
        let kibibytes: u64 = suggested.strip_suffix("KiB").unwrap().parse().unwrap();
        let report = with_vram(suggested).json();
        assert_eq!(ids(&report["token_ids"]), case.token_ids);
        assert!(report["peak_vram_bytes"].as_u64().unwrap() <= kibibytes * 1024);
        with_vram(&format!("{}KiB", kibibytes - 1)).assert_refused(1, &[suggested]);
    }
}

#[test]
fn a_prompt_beyond_the_context() {
    let prompt = case(SMALL, "raw-300").prompt;
    with(&["--raw", "-c", "300", "-p", &prompt]).assert_refused(1, &["300 tokens", "raise --context"]);
    with(&["-p", &prompt.repeat(4)]).assert_refused(1, &["1024", "shorten the prompt"]);
    with(&["-p", "Hi", "-c", "1025"]).assert_refused(1, &["1024", "lower --context"]);
    let flood = run(&fixture(SMALL), &[]).finish_with(&vec![b'a'; 1 << 20]);
    flood.assert_refused(1, &["standard input", "shorten"]);
}

#[test]
fn a_file_that_cannot_be_read_or_written() {
    let folder = tempfile::tempdir().unwrap();
    let absent = folder.path().join("absent").join("file.txt");
    with(&["-f", absent.to_str().unwrap()]).assert_refused(1, &["cannot read", "file.txt"]);
    with(&["-p", "Hi", "--trace", absent.to_str().unwrap()]).assert_refused(1, &["cannot write", "file.txt"]);
    run(&fixture(SMALL), &[]).finish_with(b"\xff\xfeH\0i\0").assert_refused(1, &["save it as UTF-8"]);
}

#[test]
fn a_hub_model_that_is_not_downloaded_cannot_run_offline() {
    let cache = tempfile::tempdir().unwrap();
    let mut command = sluice(&["run", "nobody/nothing", "-p", "Hi", "--offline", "--cache-dir"]);
    command.arg(cache.path()).finish().assert_refused(1, &["nobody/nothing", "offline"]);
}

#[test]
fn a_device_that_is_not_there() {
    for device in ["63", "no such card"] {
        with(&["-p", "Hi", "--device", device]).assert_refused(1, &[device, "choose from 0: "]);
    }
}

/// Only here can the drivers be hidden from one process.
#[cfg(target_os = "linux")]
#[test]
fn no_adapter_at_all() {
    let drivers = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"];
    let hidden = drivers.map(|name| (name, "/nonexistent.json"));
    let on_a_card = run(&fixture(SMALL), &["-p", "Hi"]).envs(hidden).finish();
    on_a_card.assert_refused(1, &["no GPU adapter", "mesa-vulkan-drivers"]);
    assert!(sluice(&["devices"]).envs(hidden).finish().succeeded().stdout.starts_with("cpu: "));
}

#[test]
fn the_library_refuses_a_bad_request_and_answers_the_next() {
    let case = case(SMALL, "raw-5");
    let mut engine = Engine::open(fixture(SMALL).to_str().unwrap(), &Options::default()).unwrap();
    let mut request = Request::raw(&case.prompt);
    let mut unsound = request.clone();
    unsound.sampling.temperature = Some(f32::NAN);
    for bad in [Request::raw(""), Request::chat(Vec::new()), unsound, Request::raw("x".repeat(2000))] {
        let error = engine.generate(&bad, |_| {}).unwrap_err();
        assert!(matches!(error, Error::InvalidInput(_) | Error::PromptTooLong { .. } | Error::Template(_)));
    }
    for count in [0, 8] {
        request.max_tokens = Some(count);
        request.stop = vec![String::new()];
        assert_eq!(engine.generate(&request, |_| {}).unwrap().token_ids, case.token_ids[..count]);
    }
}
