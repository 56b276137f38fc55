//! The CPU beside a GPU, from the command line.

use std::fs;

use serde_json::{Value, json};

use crate::{
    oracle::check,
    support::{Finish, SHARDED, case, fixture, run, sluice, test_data},
};

const WIDE: &str = "gguf-llama-wide";

fn answer(flags: &[&str]) -> Value {
    let case = case(WIDE, "raw-5");
    let mut command = run(&fixture(WIDE), &["--json", "--raw", "--temp", "0", "--ignore-eos", "-n", "8"]);
    let report = command.args(["--draft", "none", "-p", &case.prompt]).args(flags).finish().json();
    check(WIDE, &case, &report);
    report
}

fn plan(flags: &[&str]) -> std::process::Command {
    let mut command = sluice(&["plan"]);
    command.arg(fixture(WIDE)).args(flags);
    command
}

/// Too little for all of the weights.
fn small_budget() -> String {
    let whole = plan(&["--json", "--machine", "rx6400"]).finish().json();
    let bytes = whole["placement"]["vram_bytes"].as_u64().unwrap();
    (whole["minimum_vram_bytes"].as_u64().unwrap() + 100_000 + bytes / 4).to_string()
}

#[test]
fn auto_helps_a_software_adapter_only_behind_a_slow_link() {
    let budget = small_budget();
    let slow = ["--vram", &budget, "--link-limit", "2MB"];
    let helped = answer(&slow);
    assert!(helped["profile"]["cpu_bytes"].as_u64().unwrap() > 0, "{helped}");
    assert_eq!(answer(&slow)["logprobs"], helped["logprobs"]);
    for flags in [&slow[..2], &["--mode", "stream", "--link-limit", "100MB"]] {
        assert_eq!(answer(flags)["profile"]["cpu_bytes"], 0, "{flags:?}");
    }
    let alone = answer(&[&slow[..], &["--cpu-share", "0"]].concat());
    assert_eq!(alone["logprobs"], answer(&["--mode", "resident"])["logprobs"]);
    let seconds = alone["total_seconds"].as_f64().unwrap() - alone["load_seconds"].as_f64().unwrap();
    assert!(alone["profile"]["upload_bytes"].as_f64().unwrap() <= 2.2e6 * seconds, "{alone}");

    let forecast = plan(&["--json"]).args(slow).finish().json();
    assert!(forecast["cpu_helps"] == true && forecast["is_forecast"] == false, "{forecast}");
    assert_eq!(forecast["passes"][0]["link_bytes"], 0.0);
}

#[test]
fn the_trace_shows_both_processors() {
    let file = tempfile::NamedTempFile::new().unwrap();
    answer(&["--mode", "stream", "--cpu-share", "0.5", "--trace", file.path().to_str().unwrap()]);
    let trace = fs::read_to_string(file.path()).unwrap();
    assert!(trace.contains("CPU kernels") && trace.contains("GPU kernels"));
}

#[test]
fn a_share_outside_0_to_1_is_refused() {
    for share in ["1.5", "-0.1", "NaN", "half", ""] {
        run(&fixture(SHARDED), &["-p", "a", "--cpu-share", share]).finish().assert_refused(2, &["0 to 1"]);
    }
    run(&fixture(SHARDED), &["-p", "a", "--link-limit", "0"]).finish().assert_refused(2, &["more than 0"]);
    let mut options = sluice::Options::default();
    options.cpu_share = Some(f64::NAN);
    let error = sluice::Engine::open(fixture(SHARDED).to_str().unwrap(), &options).unwrap_err();
    assert!(error.to_string().contains("0 to 1"), "{error}");
}

#[test]
fn a_forecast_needs_no_device_and_says_what_it_is() {
    let saved = test_data("machine-format-1.json");
    for machine in ["rx6400", "rtx3070", "m2", saved.to_str().unwrap()] {
        let forecast = |flags: &[&str]| {
            plan(&["--machine", machine]).args(flags).env("SLUICE_DEVICE", "absent").finish()
        };
        assert!(forecast(&[]).succeeded().stdout.contains("This is a forecast"));
        let report = forecast(&["--json"]).json();
        assert!(
            report["is_forecast"] == true && report["predicted_first_token_seconds"].as_f64().unwrap() > 0.0
        );
    }
    plan(&["--machine", "rx9999"]).finish().assert_refused(1, &["rx6400, rtx3070, m2"]);
}

#[test]
fn a_saved_machine_is_read_back_and_a_damaged_one_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("machine.json");
    let name = path.to_str().unwrap();
    sluice(&["bench", "link", "--device", "cpu", "--size", "0", "--save", name]).finish().succeeded();
    assert_eq!(plan(&["--json", "--machine", name]).finish().json()["bottleneck"], "cpu");

    fs::write(&path, [b"\xef\xbb\xbf", &fs::read(&path).unwrap()[..]].concat()).unwrap();
    plan(&["--machine", name]).finish().succeeded();
    let sound: Value = serde_json::from_slice(&fs::read(&path).unwrap()[3..]).unwrap();
    for (pointer, value, words) in [
        ("/format", json!(2), "its format is 2"),
        ("/rates/ram_bytes_per_second", json!(0), "impossible"),
        ("/rates/cpu/products", json!({}), "impossible"),
        ("/ram_bytes", json!(u64::MAX), "impossible"),
        ("/rates", json!(null), "line 1 column"),
        ("/ram_bytes", json!(32), "of RAM, and only"),
    ] {
        let mut damaged = sound.clone();
        *damaged.pointer_mut(pointer).unwrap() = value;
        fs::write(&path, damaged.to_string()).unwrap();
        plan(&["--machine", name]).finish().assert_refused(1, &[words]);
    }
}
