//! `--prompt-cache`, from one process to the next.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;
use tempfile::TempDir;

use crate::{oracle::check, pictures::SEEING, support::*};

const HYBRID: &str = "qwen3_5-nf4";

struct Cache(TempDir);

impl Cache {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn folder(&self) -> PathBuf {
        self.0.path().join("cache")
    }

    fn files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.folder()).into_iter().flatten();
        let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        files.sort();
        files
    }

    fn command(&self, model: &Path, flags: &[&str]) -> std::process::Command {
        let mut command = run(model, &["--json", "--temp", "0", "--repeat-penalty", "1", "--ignore-eos"]);
        command
            .env("SLUICE_DEVICE", "cpu")
            .args(["-n", "8", "--prompt-cache"])
            .arg(self.folder())
            .args(flags);
        command
    }

    /// How many of 300 tokens were reused, in an answer that matches transformers'.
    fn reused(&self, name: &str, flags: &[&str]) -> u64 {
        let case = case(name, "raw-300");
        let report = self.command(&fixture(name), flags).args(["--raw", "-p", &case.prompt]).finish().json();
        check(name, &case, &report);
        reused(&report)
    }
}

fn reused(report: &Value) -> u64 {
    report["reused_prompt_tokens"].as_u64().unwrap()
}

#[test]
fn a_second_process_goes_on_from_the_first_in_every_kind_of_cache() {
    let cache = Cache::new();
    for name in [SMALL, HYBRID, "qwen2-window", "gemma4-small", "deepseek_v3", "qwen4_exp", "phi3"] {
        assert_eq!([cache.reused(name, &[]), cache.reused(name, &[])], [0, 256], "{name}");
    }
    for flags in [&["--device", "0"][..], &["--device", "0", "--mode", "stream", "--cpu-share", "0.5"]] {
        let own = Cache::new();
        assert_eq!(
            [own.reused(HYBRID, flags), own.reused(HYBRID, flags), own.reused(HYBRID, &[])],
            [0, 256, 256]
        );
    }
}

#[test]
fn other_weights_settings_or_pictures_are_a_miss() {
    let cache = Cache::new();
    let model = Scratch::of(SMALL);
    let prompt = case(SMALL, "raw-300").prompt;
    let ask = |flags: &[&str]| {
        reused(&cache.command(model.path(), flags).args(["--raw", "-p", &prompt]).finish().json())
    };
    assert_eq!(
        [ask(&[]), ask(&["--cache-type", "q8"]), ask(&["--precision", "fast"]), ask(&[])],
        [0, 0, 0, 256]
    );
    model.set("config.json", "rms_norm_eps", 0.01.into());
    assert_eq!(ask(&[]), 0);
    model.edit_weights("model.safetensors", |_, data| data[data.len() / 2] ^= 1);
    assert_eq!([ask(&[]), ask(&[])], [0, 256]);

    // Two pictures of one size have the same tokens.
    let look = |shade: u8| {
        let file = cache.0.path().join("picture.png");
        image::RgbImage::from_pixel(64, 64, image::Rgb([shade; 3])).save(&file).unwrap();
        cache.command(&fixture(SEEING), &["-p", &prompt, "--image"]).arg(file).finish().json()
    };
    let [first, other, again] = [10, 200, 10].map(look);
    assert_eq!([reused(&first), reused(&other)], [0, 0]);
    assert!(reused(&again) >= 256 && again["token_ids"] == first["token_ids"]);
}

#[test]
fn a_damaged_entry_is_a_miss_and_is_written_anew() {
    type Damage = fn(&mut Vec<u8>);
    let flip: Damage = |bytes| *bytes.last_mut().unwrap() ^= 1;
    let newer: Damage = |bytes| bytes[14] = b'2';
    for (name, damage) in
        [(SMALL, flip), (SMALL, newer), (HYBRID, flip), (HYBRID, |bytes| bytes.truncate(60))]
    {
        let cache = Cache::new();
        cache.reused(name, &[]);
        for file in cache.files() {
            let mut bytes = fs::read(&file).unwrap();
            damage(&mut bytes);
            fs::write(&file, &bytes).unwrap();
            assert!(cache.reused(name, &[]) < 256);
            assert!(fs::read(file).is_ok_and(|new| new != bytes));
        }
        assert_eq!(cache.reused(name, &[]), 256);
    }
}

#[test]
fn a_kill_during_a_write_loses_no_other_entry() {
    let cache = Cache::new();
    cache.reused(HYBRID, &[]);
    for round in 0..8 {
        let prompt = format!("{round} {}", "the water rises ".repeat(60));
        let before = cache.files().len();
        let command = || cache.command(&fixture(HYBRID), &["--raw", "-p", &prompt]);
        let mut child = command().spawn().unwrap();
        while cache.files().len() <= before + round / 2 && child.try_wait().unwrap().is_none() {}
        child.kill().and_then(|()| child.wait()).unwrap();
        let fresh = Cache::new().command(&fixture(HYBRID), &["--raw", "-p", &prompt]).finish().json();
        assert_eq!(command().finish().json()["token_ids"], fresh["token_ids"]);
        assert_eq!(cache.reused(HYBRID, &[]), 256);
    }
}

#[test]
fn it_keeps_to_its_size_spares_other_files_and_is_private() {
    let cache = Cache::new();
    cache.reused(SMALL, &[]);
    let block_bytes = cache.files()[0].metadata().unwrap().len();
    #[cfg(unix)]
    for path in cache.files().into_iter().chain([cache.folder()]) {
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0);
    }
    fs::write(cache.folder().join("notes.pages"), "mine").unwrap();
    let cap = ["--prompt-cache-size", &(2 * block_bytes).to_string()];
    cache.reused(SMALL, &cap);
    assert_eq!((cache.reused(SMALL, &cap), cache.files().len()), (128, 3));
    assert!(cache.folder().join("notes.pages").exists());
}

#[test]
fn one_run_heals_a_cache_in_which_every_file_is_damaged() {
    for name in [SMALL, HYBRID] {
        let cache = Cache::new();
        cache.reused(name, &[]);
        cache.files().iter().for_each(|file| fs::write(file, "").unwrap());
        assert_eq!([cache.reused(name, &[]), cache.reused(name, &[])], [0, 256], "{name}");
    }
}
