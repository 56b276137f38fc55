//! `sluice plan` and `sluice bench`: their counts and their shape, never their times.

use serde_json::Value;

use crate::support::{Finish, SHARDED, SMALL, Scratch, fixture, run, sluice};

fn positive(value: &Value) -> bool {
    value.as_f64().is_some_and(|number| number > 0.0 && number.is_finite())
}

#[test]
fn a_plan_places_the_weights_as_a_run_does_and_its_minimum_works() {
    let plan = |flags: &[&str]| {
        sluice(&["plan", "--json", "-c", "64", "--ram", "0"]).arg(fixture(SHARDED)).args(flags).finish()
    };
    let minimum = plan(&[]).json()["minimum_vram_bytes"].as_u64().unwrap();
    plan(&["--vram", &(minimum - 1).to_string()]).assert_refused(1, &["smallest budget"]);
    for budget in [minimum, minimum + 150_000].map(|bytes| bytes.to_string()) {
        let planned = plan(&["--vram", &budget]).json();
        let ran = run(
            &fixture(SHARDED),
            &["--json", "-c", "64", "--ram", "0", "--raw", "-p", "water", "-n", "2", "--vram", &budget],
        )
        .finish()
        .json();
        assert_eq!(planned["placement"], ran["placement"]);
        assert!(positive(&planned["predicted_tokens_per_second"]));
    }
}

#[test]
fn a_plan_foresees_compression_without_doing_it() {
    let folder = tempfile::tempdir().unwrap();
    let swept = |command: &[&str]| {
        let flags = ["--json", "--compression", "4bit", "--compress-head", "--shard-dir"];
        sluice(command).arg(fixture(SHARDED)).args(flags).arg(folder.path()).finish().json()["placement"]["vram_bytes"].clone()
    };
    let foreseen = swept(&["plan"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    assert_eq!([&swept(&["run", "-p", "water", "-n", "1"]), &swept(&["plan"])], [&foreseen; 2]);
}

#[test]
fn a_steady_pass_reads_its_disk_bytes_and_allocates_nothing() {
    let report = sluice(&["bench", "model", "--json", "--ram", "0", "-p", "4", "-n", "40", "-r", "1"])
        .arg(fixture(SHARDED))
        .finish()
        .json();
    let results = report["results"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(results.iter().map(|row| &row["setup"])),
        ["as-given", "resident", "streamed", "no-prefetch"]
    );
    for row in results {
        let read = row["pass"]["read_bytes"].as_f64().unwrap();
        let on_disk = row["placement"]["disk_bytes"].as_f64().unwrap();
        // Reading ahead may have got further at the end than at the start, by a pass at most.
        assert!((read - on_disk).abs() <= on_disk / 40.0 && row["pass"]["allocations"] == 0.0, "{row}");
        assert!(
            positive(&row["tokens_per_second"]["mean"]) && positive(&row["prompt_tokens_per_second"]["mean"])
        );
    }
}

#[test]
fn kernel_timings_can_be_filtered_and_compared() {
    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("saved.json");
    let bench = ["bench", "kernels", "--json", "--rows", "1,8", "--milliseconds", "1", "--filter"];
    std::fs::write(&saved, sluice(&bench).arg("rms-norm").finish().succeeded().stdout).unwrap();
    let report = sluice(&bench).args(["rms-norm", "--compare"]).arg(&saved).finish().json();
    let kernels = report["kernels"].as_array().unwrap();
    assert!(
        kernels.len() == 2
            && kernels.iter().all(|row| positive(&row["speedup"]) && positive(&row["share_of_copy"])),
        "{report}"
    );
    sluice(&bench).arg("no-such-kernel").finish().assert_refused(2, &["--filter"]);
}

#[test]
fn a_check_fails_on_a_fixture_whose_answer_is_off() {
    let root = tempfile::tempdir().unwrap();
    let off = Scratch::of(SMALL);
    off.set("config.json", "rms_norm_eps", 0.5.into());
    for (name, model) in [("off", off), ("right", Scratch::of(SMALL))] {
        std::fs::rename(model.path(), root.path().join(name)).unwrap();
    }
    let mut check = sluice(&["check", "--json", "--fixtures"]);
    let finished = check.arg(root.path()).arg("-o").arg(root.path().join("report.json")).finish();
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    let failed = report["checks"].as_array().unwrap().iter().filter(|check| check["passed"] == false);
    assert_eq!(
        Vec::from_iter(failed.map(|check| &check["name"])),
        ["off resident", "off streamed", "off shared"]
    );
    assert!(finished.status == Some(1) && finished.stderr.contains("ok     right streamed"));
}

#[test]
fn a_report_names_its_machine_and_prints_as_markdown() {
    let bench = |format| {
        let flags =
            ["bench", "model", "--device", "cpu", "--setups", "as-given", "-p", "2", "-n", "2", format];
        sluice(&flags).arg(fixture(SMALL)).finish()
    };
    let host = bench("--json").json()["host"].clone();
    assert!(host["version"] == env!("CARGO_PKG_VERSION") && positive(&host["ram_bytes"]), "{host}");
    let page = bench("--markdown").succeeded().stdout;
    assert!(page.contains(host["cpu"].as_str().unwrap()) && page.contains("---|\n| as-given | "), "{page}");
    assert!(!page.contains("fixtures"), "{page}");
}
