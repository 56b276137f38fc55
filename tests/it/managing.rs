//! `list`, `show`, `rm` and `compress`, and the names of downloaded models.

use std::fs;

use serde_json::json;

use crate::{
    hub::{Home, mock::ID},
    support::*,
};

const REPOSITORY: &str = "hf/hub/models--owner--model";

#[test]
fn a_short_name_means_the_download_unless_a_path_has_it() {
    let home = Home::with_safetensors();
    let shown = home.sluice(&["show", ID, "--json"]).finish().json();
    let bytes = fixture(SMALL).join("model.safetensors").metadata().unwrap().len();
    assert_eq!(
        json!([shown["family"], shown["download_bytes"], shown["missing_bytes"]]),
        json!(["llama", bytes, bytes])
    );
    assert_eq!(home.downloads(), ["owner/model incomplete"]);

    home.sluice(&["pull", ID]).finish().succeeded();
    assert_eq!(home.sluice(&["show", "MODEL", "--json"]).finish().json()["missing_bytes"], 0);
    home.sluice(&["show", "qwen3:8b"]).finish().assert_refused(1, &["ollama", "OWNER/REPO:QUANT"]);
    fs::create_dir(home.path("model")).unwrap();
    home.sluice(&["show", "model"]).finish().assert_refused(1, &["no weights"]);
    home.sluice(&["rm", "-y", "model"]).finish().assert_refused(1, &["is a path"]);
}

#[test]
fn nothing_is_removed_unasked_or_during_a_download() {
    let home = Home::with_quantizations();
    for tag in ["Q4_0", "Q8_0"] {
        home.sluice(&["pull", &format!("{ID}:{tag}")]).finish().succeeded();
    }
    home.sluice(&["run", "model", "-p", "Hi"])
        .finish()
        .assert_refused(1, &["model:Q4_0 or owner/model:Q8_0"]);
    let compared = home.sluice(&["plan", "model", "--machine", "m2", "--json"]).finish().json();
    assert_eq!(compared["quantizations"][1]["tag"], "Q8_0");
    home.sluice(&["rm", "model:q4_0"]).finish_with(b"y\n").assert_refused(2, &["--yes", "owner/model:Q4_0"]);
    home.sluice(&["rm", "-y", "model:Q4_0", "other/model"]).finish().assert_refused(1, &["not downloaded"]);
    home.sluice(&["rm", "-y", "model:Q5_0"]).finish().assert_refused(1, &["no GGUF file for `Q5_0`"]);
    let lock = fs::File::create(home.path("hf/hub/.locks/models--owner--model/other.lock")).unwrap();
    lock.lock().unwrap();
    home.sluice(&["rm", "-y", ID]).finish().assert_refused(1, &["downloading"]);
    lock.unlock().unwrap();
    assert_eq!(home.downloads().len(), 2);

    home.sluice(&["rm", "-y", "model:Q8_0"]).finish().succeeded();
    assert_eq!(home.path(REPOSITORY).join("blobs").read_dir().unwrap().count(), 1);
    home.sluice(&["rm", "-y", "model:Q4_0"]).finish().succeeded();
    assert!(!home.path(REPOSITORY).exists());
}

#[cfg(unix)]
#[test]
fn a_file_that_python_shares_among_repositories_goes_with_the_last_of_them() {
    let home = Home::with(&[]);
    let shared = home.path("hf/hub/blobs/ab/ab12");
    fs::create_dir_all(shared.parent().unwrap()).unwrap();
    fs::write(&shared, "weights").unwrap();
    fs::write(shared.with_extension("refs"), "models--a--one/blobs/e\nmodels--a--two/blobs/e\n").unwrap();
    for name in ["one", "two"] {
        let blobs = home.path(&format!("hf/hub/models--a--{name}/blobs"));
        fs::create_dir_all(&blobs).unwrap();
        std::os::unix::fs::symlink("../../blobs/ab/ab12", blobs.join("e")).unwrap();
    }
    for (name, remains) in [("one", true), ("two", false)] {
        home.sluice(&["rm", "-y", name]).finish().succeeded();
        assert_eq!(shared.exists(), remains);
    }
}

#[test]
fn a_compressed_copy_is_listed_outlives_its_model_and_can_be_removed() {
    let home = Home::with_safetensors();
    home.sluice(&["run", ID, "--compression", "4bit", "-p", "Hi", "-n", "1"]).finish().succeeded();
    let copies = || home.sluice(&["list", "--json"]).finish().json()["compressed"].clone();
    let name = copies()[0]["name"].as_str().unwrap().to_owned();
    assert!(home.sluice(&["list"]).finish().succeeded().stdout.contains(&name));
    assert!(
        home.sluice(&["rm", "-y", ID]).finish().succeeded().stderr.contains(&format!("sluice rm {name}"))
    );
    home.sluice(&["rm", "-y", &name]).finish().succeeded();
    assert_eq!((copies(), home.path("sluice/compressed").read_dir().unwrap().count()), (json!([]), 0));
}

#[test]
fn compress_writes_a_model_that_needs_no_original() {
    let home = Home::with_safetensors();
    let answer = |model: &[&str]| {
        let report =
            home.sluice(&["run", "--json", "--temp", "0", "-n", "6", "-p", "Hi"]).args(model).finish().json();
        json!([report["prompt_ids"], report["token_ids"], report["logprobs"]])
    };
    let expected = answer(&[ID, "--compression", "4bit"]);
    let sizes = home.sluice(&["compress", ID, "-o", "small", "--json"]).finish().json();
    assert_eq!(sizes["original_bytes"], fixture(SMALL).join("model.safetensors").metadata().unwrap().len());
    assert!(sizes["compressed_bytes"].as_u64() < sizes["original_bytes"].as_u64());
    home.sluice(&["compress", ID, "-o", "small"]).finish().assert_refused(1, &["not empty"]);
    home.sluice(&["compress", "small", "-o", "smaller"]).finish().assert_refused(1, &["already"]);
    for folder in ["hf", "sluice"] {
        fs::remove_dir_all(home.path(folder)).unwrap();
    }
    assert_eq!(answer(&["small"]), expected);
}

#[test]
fn only_a_tower_or_a_head_goes_with_the_last_quantization() {
    for (other, stays) in [("mmproj.gguf", false), ("imatrix.gguf", true)] {
        let home = Home::with_quantizations();
        let file = home.sluice(&["pull", &format!("{ID}:Q4_0")]).finish().succeeded().stdout;
        let other = std::path::Path::new(file.trim_end()).with_file_name(other);
        fs::write(&other, "GGUF").unwrap();
        home.sluice(&["rm", "-y", "model:Q4_0"]).finish().succeeded();
        assert_eq!(other.exists(), stays);
    }
}
