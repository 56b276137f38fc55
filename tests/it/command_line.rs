//! The names and formats that scripts depend on.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::*;

#[test]
fn the_report_has_every_field_and_its_figures_agree() {
    const READ_LIMIT: f64 = 2e6;
    let flags = ["--json", "-p", "Hi", "-n", "5", "--ignore-eos", "--mode", "stream", "--ram", "0"];
    let more = ["--vram", "8m", "--layers-per-batch", "1", "--no-prefetch", "--upload", "ring"];
    let limit = ["--read-limit", &READ_LIMIT.to_string()];
    let report = run(&fixture(SMALL), &flags).args(more).args(limit).finish().json();
    let number =
        |path: &str| report.pointer(path).and_then(Value::as_f64).unwrap_or_else(|| panic!("{path}"));
    for path in [
        "/load_seconds",
        "/first_token_seconds",
        "/prompt_tokens_per_second",
        "/tokens_per_second",
        "/peak_vram_bytes",
        "/peak_rss_bytes",
        "/placement/disk_bytes",
        "/profile/read_seconds",
        "/profile/upload_seconds",
        "/profile/gpu_seconds",
        "/profile/stall_seconds",
    ] {
        assert!(number(path) > 0.0, "{path}");
    }
    // With nothing read ahead, the passes wait for all that the limit makes the reads take.
    let reading = number("/profile/read_bytes") / READ_LIMIT;
    let waiting = number("/total_seconds") - number("/load_seconds");
    assert!(number("/profile/read_seconds") >= 0.99 * reading);
    for path in ["read_seconds", "upload_seconds", "gpu_seconds", "stall_seconds"] {
        assert!(report["profile"][path].as_f64().unwrap() < waiting, "{path}: {report}");
    }
    assert!(number("/total_seconds") >= number("/load_seconds") + number("/first_token_seconds"));
    assert!(number("/peak_vram_bytes") <= f64::from(8 << 20));
    let counts = ["/passes", "/placement/vram_bytes", "/placement/ram_bytes", "/placement/layers_per_batch"];
    assert_eq!(counts.map(number), [5.0, 0.0, 0.0, 1.0]);
    let swept = 5.0 * number("/placement/disk_bytes");
    assert_eq!(["/profile/read_bytes", "/profile/upload_bytes"].map(number), [swept; 2]);
    assert_eq!(["token_ids", "logprobs"].map(|name| report[name].as_array().unwrap().len()), [5, 5]);
    assert!(report["text"].is_string() && !ids(&report["prompt_ids"]).is_empty());
    assert_eq!(report["finish_reason"], "length");
    let device = &report["device"];
    assert!(device["name"].is_string() && device["backend"].is_string() && device["software"].is_boolean());
}

#[test]
fn the_answer_goes_to_standard_output_and_the_trace_is_a_timeline() {
    let case = case(SMALL, "chat");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let flags = ["-p", &case.prompt, "-n", "8", "--mode", "stream", "--ram", "0", "--trace"];
    let finished = run(&fixture(SMALL), &flags).arg(&path).finish().succeeded();
    assert_eq!(finished.stdout, format!("{}\n", case.text));
    assert!(finished.stderr.contains("8 tokens at") && finished.stderr.contains("GB/s"), "{finished:?}");

    let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let spans =
        Vec::from_iter(trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X"));
    assert!(spans.iter().all(|span| span["ts"].is_u64() && span["dur"].is_u64() && span["tid"].is_u64()));
    let names = BTreeSet::from_iter(spans.iter().map(|span| span["name"].as_str().unwrap()));
    assert!(names.is_superset(&["read", "compute"].into()), "{names:?}");
    assert_eq!(spans.iter().filter(|span| span["name"] == "pass").count(), 8);
}

#[test]
fn a_listed_device_can_be_chosen_by_index_or_name() {
    let listing = sluice(&["devices", "--json"]).finish().json();
    let card = &listing["devices"][0];
    let name = card["name"].as_str().unwrap();
    let backend = card["backends"][0]["backend"].as_str().unwrap();
    let table = sluice(&["devices"]).finish().succeeded().stdout;
    assert!(table.starts_with(&format!("0: {name} (")) && table.contains(backend), "{table}");
    for device in ["0", &name.to_uppercase()] {
        let flags = ["--json", "-p", "Hi", "-n", "0", "--device", device, "--backend", backend];
        let finished = run(&fixture(SMALL), &flags).finish();
        assert_eq!(card["software"], finished.stderr.contains("software adapter"));
        assert_eq!(finished.json()["device"]["name"], name);
    }
}

#[test]
fn the_environment_names_the_default_device() {
    let on = |device, flags: &[&str]| {
        run(&fixture(SMALL), &["-p", "Hi", "-n", "0"]).args(flags).env("SLUICE_DEVICE", device).finish()
    };
    on("no such card", &[]).assert_refused(1, &["no such card"]);
    on("no such card", &["--device", "0"]).succeeded();
    on("", &[]).succeeded();
}

#[test]
fn completions_and_help_cover_the_commands() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let script = sluice(&["completions", shell]).finish().succeeded().stdout;
        assert!(script.contains("serve") && script.contains("vram"), "{shell}");
    }
    for command in ["run", "chat", "serve", "pull", "batch", "plan"] {
        let help = sluice(&[command, "--help"]).finish().succeeded().stdout;
        assert!(help.contains(&format!("  sluice {command} ")), "{help}");
    }
}
