//! A model that is intact, but written in an unusual way, answers as the usual one does.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

pub fn rename_tensors(model: &Scratch, rename: impl Fn(&str) -> String) {
    model.edit_weights("model.safetensors", |header, _| {
        let renamed = header.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();
        assert_ne!(*header, renamed);
        *header = renamed;
    });
}

fn answer(model: &Path, flags: &[&str]) -> Value {
    let copies = tempfile::tempdir().unwrap();
    let mut command = run(model, &["--json", "--temp", "0", "-n", "8", "--ignore-eos", "-p", "Hello"]);
    let report = command.args(flags).arg("--shard-dir").arg(copies.path()).finish().json();
    assert_eq!(ids(&report["token_ids"]).len(), 8);
    json!([report["token_ids"], report["logprobs"]])
}

#[track_caller]
fn assert_unchanged(name: &str, flags: &[&str], change: impl FnOnce(&Scratch)) {
    let model = Scratch::of(name);
    change(&model);
    assert_eq!(answer(model.path(), flags), answer(&fixture(name), flags));
}

#[test]
fn tied_weights_stored_only_as_the_head() {
    let keep_head =
        |model: &Scratch| rename_tensors(model, |name| name.replace("model.embed_tokens", "lm_head"));
    for flags in [&[][..], &["--compress-head"], &["--compression", "4bit", "--compress-head"]] {
        assert_unchanged(SMALL, flags, keep_head);
    }
    let untied = Scratch::of(SMALL);
    keep_head(&untied);
    untied.set("config.json", "tie_word_embeddings", json!(false));
    run(untied.path(), &["-p", "Hello"]).finish().assert_refused(1, &["embed_tokens.weight is missing"]);
}

#[test]
fn a_whole_file_beside_a_stale_index() {
    let index = "model.safetensors.index.json";
    assert_unchanged(SMALL, &[], |model| model.write(index, Scratch::of(SHARDED).read(index)));
}

#[test]
fn qwen3_5_with_its_prefix_repeated_and_the_tower_beneath() {
    let picture = test_data("pictures/grey.png");
    for repeats in [0, 2] {
        let root = format!("model.language_model.{}", "language_model.".repeat(repeats));
        let nest = |name: &str| {
            name.replace("model.language_model.", &root)
                .replace("model.visual.", "model.language_model.visual.")
        };
        assert_unchanged("qwen3_5-vision-nf4", &["--image", picture.to_str().unwrap()], |model| {
            rename_tensors(model, nest)
        });
    }
}

#[test]
fn infinity_and_nan_as_python_writes_them() {
    assert_unchanged(SMALL, &[], |model| {
        for file in ["config.json", "generation_config.json", "tokenizer_config.json"] {
            let text = String::from_utf8(model.read(file)).unwrap();
            model.write(file, text.replacen('{', r#"{"limits": [-Infinity, Infinity], "loss": NaN,"#, 1));
        }
    });
}

#[test]
fn fp8_whose_scale_is_called_weight_scale() {
    assert_unchanged("qwen3-fp8", &[], |model| {
        rename_tensors(model, |name| name.replace("_scale_inv", "_scale"))
    });
}
