//! LoRA adapters, against what PEFT computed.

use std::fs;

use serde_json::{Value, json};
use sluice::{Mode, Options};

use crate::{
    oracle::{check, check_all},
    support::*,
};

const BASE: &str = "llama-nf4";
const CONFIG: &str = "adapter_config.json";

fn adapter(base: &str) -> Scratch {
    Scratch::of(&format!("../adapters/{base}"))
}

#[test]
fn every_adapter_matches_peft() {
    let entries = Vec::from_iter(fs::read_dir(test_data("adapters")).unwrap().map(Result::unwrap));
    assert!(entries.len() >= 10);
    for entry in entries {
        let base = entry.file_name().into_string().unwrap();
        let on_gpu = ["llama-f16-linear", "qwen3", "qwen3_moe-nf4"].contains(&&*base);
        for (device, mode) in [("cpu", Mode::Resident), (if on_gpu { "0" } else { "cpu" }, Mode::Stream)] {
            let mut options = Options::default();
            options.device = Some(device.into());
            options.mode = mode;
            options.ram_bytes = Some(0);
            options.lora = Some(entry.path().to_str().unwrap().into());
            check_all(fixture(&base).to_str().unwrap(), &Expected::of(&entry.path()), &options);
        }
    }
}

#[test]
fn an_adapter_that_is_given_as_the_model_finds_its_base() {
    let adapter = adapter(BASE);
    let case = case(&format!("../adapters/{BASE}"), "raw-5");
    let flags =
        ["--device", "cpu", "--json", "--raw", "--temp", "0", "--ignore-eos", "-n", "8", "-p", &case.prompt];
    run(adapter.path(), &flags).finish().assert_refused(1, &["does not name its base", "--lora"]);
    adapter.set(CONFIG, "base_model_name_or_path", json!(fixture(BASE)));
    check(BASE, &case, &run(adapter.path(), &flags).finish().json());
}

#[test]
fn an_adapter_that_does_not_fit_or_has_an_unknown_option_is_refused_by_name() {
    let refused = |base: &str, change: Option<(&str, Value)>, words: &[&str]| {
        let adapter = adapter(BASE);
        change.into_iter().for_each(|(field, value)| adapter.set(CONFIG, field, value));
        let mut command = run(&fixture(base), &["--device", "cpu", "-p", "Hi", "--lora"]);
        command.arg(adapter.path()).finish().assert_refused(1, words);
    };
    refused("llama-bf16-odd", None, &["lora_", "shape"]);
    refused(BASE, Some(("r", json!(16))), &["lora_A", "shape"]);
    for (field, value) in [
        ("peft_type", json!("IA3")),
        ("init_lora_weights", json!("pissa")),
        ("layer_replication", json!([[0, 1], [0, 2]])),
        ("use_dora", json!(true)),
    ] {
        refused(BASE, Some((field, value)), &[field]);
    }
}
