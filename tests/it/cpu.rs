//! The CPU back end. Its answers for every fixture are in `oracle`.

use std::process::Command;

use serde_json::Value;

use crate::{
    oracle::check,
    support::{Finish, SMALL, Scratch, case, fixture, run, sluice},
};

const WIDE: &str = "gguf-llama-wide";

fn ask(name: &str, prompt: &str, flags: &[&str]) -> Command {
    let mut command = run(&fixture(name), &["--json", "--raw", "--temp", "0", "--ignore-eos", "-n", "8"]);
    command.args(["-p", &case(name, prompt).prompt]).args(flags).env("SLUICE_DEVICE", "cpu");
    command
}

#[test]
fn it_needs_no_driver_and_is_the_default_without_a_real_gpu() {
    let unnamed = |flags: &[&str]| {
        ask(SMALL, "raw-5", flags).env_remove("SLUICE_DEVICE").finish().json()["device"].clone()
    };
    let listing = sluice(&["devices", "--json"]).finish().json();
    let has_card = listing["devices"].as_array().unwrap().iter().any(|card| card["software"] == false);
    assert_eq!(unnamed(&[])["backend"] == "cpu", !has_card);
    for flags in [["--vram", "64MiB"], ["--mode", "auto"], ["--upload", "ring"], ["--layers-per-batch", "1"]]
    {
        assert_ne!(unnamed(&flags)["backend"], "cpu", "{flags:?}");
    }

    let no_driver = [
        ("VK_DRIVER_FILES", "/absent"),
        ("VK_ICD_FILENAMES", "/absent"),
        ("__EGL_VENDOR_LIBRARY_FILENAMES", "/absent"),
    ];
    let report = ask(SMALL, "raw-5", &[]).envs(no_driver).finish().json();
    check(SMALL, &case(SMALL, "raw-5"), &report);
    assert_eq!(
        report["device"],
        serde_json::json!({"name": listing["cpu"]["name"], "backend": "cpu", "software": false})
    );
    let weight_bytes = report["placement"]["ram_bytes"].as_u64().unwrap();
    assert_eq!(report["profile"]["cpu_bytes"], report["passes"].as_u64().unwrap() * weight_bytes);
    assert_eq!([&report["placement"]["vram_bytes"], &report["peak_vram_bytes"]], [0, 0]);
}

#[test]
fn neither_threads_nor_budgets_change_a_bit() {
    for name in [WIDE, "qwen3_5-nf4", "qwen3_moe-nf4", "llama-bf16-odd"] {
        let answer = |flags: &[&str]| ask(name, "raw-300", &["--draft", "none"]).args(flags).finish().json();
        let alone = answer(&["-t", "1"]);
        for flags in [&["-t", "2"][..], &["-t", "7"], &["--ram", "0"], &["--ram", "20k", "--no-prefetch"]] {
            assert_eq!(answer(flags)["logprobs"], alone["logprobs"], "{name} {flags:?}");
        }
    }
}

#[test]
fn ram_caps_the_weights_of_the_model_and_its_drafter() {
    let placement = |flags: &[&str]| {
        let report: Value = ask(WIDE, "raw-40", flags).finish().json();
        check(WIDE, &case(WIDE, "raw-40"), &report);
        assert_eq!(report["profile"]["upload_bytes"], 0);
        ["ram_bytes", "disk_bytes"].map(|tier| report["placement"][tier].as_u64().unwrap())
    };
    let [whole, none] = placement(&[]);
    let [kept, read] = placement(&["--ram", "200k"]);
    assert!(none == 0 && kept + read == whole && (100 << 10..=200 << 10).contains(&kept), "{kept}");
    let draft = format!("--draft={}", fixture(WIDE).display());
    assert_eq!(placement(&["--ram", "200k", &draft, "--draft-tokens", "4"]), [0, whole]);
}

#[test]
fn each_level_can_be_forced() {
    let portable = ask(WIDE, "raw-40", &[]).env("SLUICE_CPU_LEVEL", "portable").finish().json();
    check(WIDE, &case(WIDE, "raw-40"), &portable);
    let listing = sluice(&["devices", "--json"]).env("SLUICE_CPU_LEVEL", "portable").finish().json();
    assert_eq!(listing["cpu"]["level"], "portable");
    ask(WIDE, "raw-5", &[])
        .env("SLUICE_CPU_LEVEL", "mmx")
        .finish()
        .assert_refused(1, &["SLUICE_CPU_LEVEL", "portable"]);
    ask(WIDE, "raw-5", &["--backend", "vulkan"]).finish().assert_refused(1, &["--backend is for a GPU"]);
}

#[test]
fn a_file_that_shrinks_is_an_error() {
    let model = Scratch::of(WIDE);
    let mut options = sluice::Options::default();
    options.device = Some("cpu".into());
    options.ram_bytes = Some(0);
    let mut engine = sluice::Engine::open(model.path().to_str().unwrap(), &options).unwrap();
    model.write("model.gguf", &model.read("model.gguf")[..100_000]);
    let error = engine.generate(&sluice::Request::raw("water"), |_| {}).unwrap_err();
    assert!(error.to_string().contains("shrank"), "{error}");
}

#[test]
fn a_check_gives_no_warning_about_flags_that_nobody_gave() {
    let root = tempfile::tempdir().unwrap();
    std::fs::rename(Scratch::of(SMALL).path(), root.path().join("model")).unwrap();
    let mut check = sluice(&["check", "--device", "cpu", "--formats", "f16", "--fixtures"]);
    let finished = check.arg(root.path()).arg("-o").arg(root.path().join("report.json")).finish().succeeded();
    assert!(!finished.stderr.contains("warning") && !finished.stderr.contains("q4_k"), "{finished:?}");
}

#[test]
fn plan_and_the_benchmarks_cover_it() {
    let json = |arguments: &[&str]| sluice(arguments).args(["--device", "cpu", "--json"]).finish().json();
    let model = fixture(WIDE).display().to_string();
    let plan = json(&["plan", &model]);
    assert!(plan["bottleneck"] == "cpu" && plan["cpu_seconds"].as_f64().unwrap() > 0.0, "{plan}");
    let rates = json(&["bench", "model", &model, "-p", "40", "-n", "2", "-d", "70", "-r", "1"]);
    assert_eq!(rates["results"].as_array().unwrap().len(), 4);
    let kernels = json(&["bench", "kernels", "--filter", "rms-norm", "--rows", "8", "--milliseconds", "1"]);
    assert!(kernels["kernels"][0]["share_of_copy"].as_f64().unwrap() > 0.0, "{kernels}");
}
