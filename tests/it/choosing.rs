//! What `plan` advises, and how `perplexity` compares two forms of a model.

use serde_json::Value;

use crate::support::*;

#[test]
fn a_plan_names_the_change_that_helps_most_and_predicts_what_that_then_plans() {
    let folder = tempfile::tempdir().unwrap();
    let [bf16, nf4, large] =
        [("qwen3-8b", "bf16"), ("qwen3-8b", "nf4"), ("llama-3.1-70b", "nf4")].map(|(preset, format)| {
            let model = folder.path().join(format!("{preset}-{format}"));
            sluice(&["synthesize", preset, "--headers-only", "--format", format])
                .arg(&model)
                .finish()
                .succeeded();
            model
        });
    let plan = |model, machine, flags: &[&str]| {
        sluice(&["plan", "--json", "--machine", machine]).arg(model).args(flags).finish().json()
    };
    let change = |plan: &Value| plan["advice"]["change"].as_str().unwrap_or("none").to_owned();
    let speed = |plan: &Value| plan["predicted_tokens_per_second"].as_f64().unwrap();

    let plain = plan(&bf16, "rtx3070", &[]);
    assert_eq!(change(&plain), "--compression 4bit");
    assert_eq!(speed(&plain["advice"]), speed(&plan(&bf16, "rtx3070", &["--compression", "4bit"])));
    assert!(change(&plan(&large, "m2", &[])).contains("more RAM"));
    assert_eq!(change(&plan(&large, "rtx3070", &["--ram", "1GiB"])), "leave --ram out");
    let starved = plan(&nf4, "rtx3070", &["--vram", "2G", "--ram", "1G"]);
    assert_eq!(speed(&starved["advice"]), speed(&plan(&nf4, "rtx3070", &["--vram", "2G"])));
    assert!(change(&plan(&large, "rtx3070", &[])).starts_with("--draft"));
    let crowded = plan(&nf4, "rtx3070", &["-p", "8000", "--parallel", "4"]);
    assert_eq!(change(&crowded), "--cache-type q8");
    assert_eq!(crowded["passes"].as_array().unwrap().last().unwrap()["rows"], 8000);

    let [one, eight] = ["1", "8"].map(|count| plan(&nf4, "rtx3070", &["--parallel", count]));
    assert_eq!(eight["cache_bytes"], 8 * one["cache_bytes"].as_u64().unwrap());
    assert!(speed(&eight) > 2.0 * speed(&one));
    sluice(&["plan", "--machine", "m2", "-p", "9999999"]).arg(&nf4).finish().assert_refused(1, &["too long"]);
}

#[test]
fn a_model_agrees_with_itself_and_a_smaller_form_of_it_lies_further_off() {
    let folder = tempfile::tempdir().unwrap();
    let text = Expected::of(&fixture(SHARDED)).perplexity.unwrap().text;
    let score = |against: &str, flags: &[&str]| {
        let mut command =
            sluice(&["perplexity", "--device", "cpu", "--json", "-f", "-", "-c", "32", "--shard-dir"]);
        command.arg(folder.path()).arg(fixture(SHARDED)).arg("--against").arg(fixture(against)).args(flags);
        command.finish_with(text.as_bytes())
    };
    let figure = |report: &Value, name: &str| report["against"][name].as_f64().unwrap();
    let same = score(SHARDED, &[]).json();
    assert!(figure(&same, "kl_divergence") < 1e-6 && figure(&same, "top_token_agreement") == 1.0, "{same}");
    assert!(
        same["perplexity"] == same["against"]["perplexity"] && same["perplexity_error"].as_f64() > Some(0.0)
    );
    let [eight, four] = ["8bit", "4bit"].map(|bits| score(SHARDED, &["--compression", bits]).json());
    assert_eq!(four["against"]["perplexity"], same["perplexity"]);
    assert!(figure(&four, "kl_divergence") > 10.0 * figure(&eight, "kl_divergence"), "{four} {eight}");
    score("../scripted", &[]).assert_refused(1, &["another tokenizer"]);
}
