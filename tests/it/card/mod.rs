//! Sluice on the mock card of tests/mock_card: a GPU's kernels and heaps, and its driver's habits.

mod faults;
mod first_run;
mod heaps;
mod helped;
mod whole_models;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{oracle::check, support::*};

const MIB: u64 = 1 << 20;

/// A card that Sluice has never met.
struct Card {
    folder: TempDir,
    settings: Value,
}

impl Card {
    fn new(settings: Value) -> Self {
        let library = Path::new(env!("CARGO_BIN_EXE_sluice")).with_file_name("examples/libmock_card.so");
        assert!(library.exists(), "run `cargo build --example mock_card`, or all of `cargo test`");
        let mut card = Self { folder: tempfile::tempdir().unwrap(), settings };
        let manifest =
            json!({"file_format_version": "1.0.1", "ICD": {"library_path": library, "api_version": "1.3.0"}});
        fs::write(card.file("driver.json"), manifest.to_string()).unwrap();
        card.settings["counts_file"] = json!(card.file("counts.json"));
        card.settings["rival_file"] = json!(card.file("rival"));
        card
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The command runs on this card, with the default kernels.
    fn hosts(&self, mut command: Command) -> Command {
        command.env("VK_DRIVER_FILES", self.file("driver.json")).env("MOCK_CARD", self.settings.to_string());
        command
            .env("SLUICE_CACHE", self.file("cache"))
            .env("SLUICE_TUNING", "off")
            .env_remove("SLUICE_DEVICE");
        command
    }

    /// One of the counts of the last command.
    fn count(&self, name: &str) -> u64 {
        let counts: Value = serde_json::from_slice(&fs::read(self.file("counts.json")).unwrap()).unwrap();
        counts[name].as_u64().unwrap()
    }

    fn asks(&self, model: &Path, case: &Case, flags: &[&str]) -> Command {
        let mut command = self.hosts(run(model, flags));
        command.args(greedy_flags(case));
        command
    }

    /// Checks a fixture's answer, and gives the warnings.
    fn answers(&self, name: &str, flags: &[&str]) -> Vec<String> {
        let case = case(name, "raw-5");
        let finished = self.asks(&fixture(name), &case, flags).finish();
        let warnings = warnings(&finished);
        check(name, &case, &finished.json());
        warnings
    }
}

fn greedy_flags(case: &Case) -> Vec<String> {
    let length = case.token_ids.len().to_string();
    let mut flags = vec!["--json", "--temp", "0", "--ignore-eos", "-n", &length, "-p", &case.prompt];
    flags.extend(case.raw.then_some("--raw"));
    flags.extend(case.system.iter().flat_map(|system| ["--system", system]));
    flags.into_iter().map(str::to_owned).collect()
}

fn warnings(finished: &Finished) -> Vec<String> {
    finished.stderr.lines().filter_map(|line| Some(line.strip_prefix("warning: ")?.to_owned())).collect()
}

/// 150 MB of random BF16 weights: enough to fill heaps, and to be worth tuning for.
fn large_model(card: &Card) -> PathBuf {
    let config = json!({
        "model_type": "llama", "vocab_size": 512, "hidden_size": 1024, "intermediate_size": 2048,
        "num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 8,
    });
    fs::write(card.file("config.json"), config.to_string()).unwrap();
    let mut synthesize = sluice(&["synthesize", "--format", "bf16"]);
    synthesize.args([card.file("config.json"), card.file("model")]).finish().succeeded();
    card.file("model")
}

const TWO_TOKENS: [&str; 10] = ["--json", "--raw", "-p", "a", "-n", "2", "--temp", "0", "--draft", "none"];
