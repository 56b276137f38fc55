//! A user's home folder, with a hub on loopback.

#[allow(dead_code, reason = "the library's own tests use the rest")]
#[path = "../../src/checkpoint/hub/mock.rs"]
pub mod mock;

use std::{fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use self::mock::MockHub;
use crate::support::*;

pub struct Home {
    pub hub: MockHub,
    pub folder: TempDir,
}

impl Home {
    /// The hub's one repository has these files, each a copy of a fixture's.
    pub fn with(files: &[(&str, PathBuf)]) -> Self {
        let contents = Vec::from_iter(files.iter().map(|(name, path)| (*name, fs::read(path).unwrap())));
        let hub = MockHub::start(&Vec::from_iter(contents.iter().map(|(name, bytes)| (*name, &bytes[..]))));
        Self { hub, folder: tempfile::tempdir().unwrap() }
    }

    pub fn with_safetensors() -> Self {
        let names = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
        Self::with(&names.map(|name| (name, fixture(SMALL).join(name))))
    }

    /// The two are different models, as some repositories have it.
    pub fn with_quantizations() -> Self {
        let file = |name| fixture(name).join("model.gguf");
        Self::with(&[("m-Q8_0.gguf", file("gguf-llama-wide")), ("m-Q4_0.gguf", file("gguf-qwen3"))])
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn sluice(&self, arguments: &[&str]) -> Command {
        let mut command = sluice(arguments);
        command
            .env("HF_ENDPOINT", &self.hub.endpoint)
            .env("HF_HOME", self.path("hf"))
            .env("NO_PROXY", "127.0.0.1");
        command.env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN").env_remove("HF_HUB_OFFLINE");
        command
            .env("SLUICE_CACHE", self.path("sluice"))
            .env("SLUICE_DEVICE", "cpu")
            .current_dir(self.path(""));
        command
    }

    /// Each as `NAME STATE`.
    pub fn downloads(&self) -> Vec<String> {
        let listed = self.sluice(&["list", "--json"]).finish().json();
        let words =
            |entry: &serde_json::Value| ["name", "state"].map(|key| entry[key].as_str().unwrap()).join(" ");
        listed["downloads"].as_array().unwrap().iter().map(words).collect()
    }
}
