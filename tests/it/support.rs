//! Fixtures, copies of them to damage, and running the binary.

use std::{
    fs,
    io::{Read, Write},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde::Deserialize;
use serde_json::{Map, Value};
use tempfile::TempDir;

pub const SMALL: &str = "llama-f16";
pub const SHARDED: &str = "llama-bf16-sharded";
const HANG: Duration = Duration::from_secs(300);

pub fn test_data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(path)
}

pub fn fixture(name: &str) -> PathBuf {
    test_data("fixtures").join(name)
}

/// What transformers computed in float32.
#[derive(Deserialize)]
pub struct Expected {
    pub cases: Vec<Case>,
    pub perplexity: Option<Perplexity>,
}

#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub prompt: String,
    pub raw: bool,
    pub system: Option<String>,
    /// In tests/data/pictures.
    #[serde(default)]
    pub files: Vec<String>,
    pub prompt_ids: Vec<u32>,
    pub token_ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub text: String,
}

#[derive(Deserialize)]
pub struct Perplexity {
    pub text: String,
    pub window: u32,
    pub value: f64,
}

impl Expected {
    pub fn read(path: &Path) -> Self {
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    }

    pub fn of(folder: &Path) -> Self {
        Self::read(&folder.join("expected.json"))
    }
}

pub fn case(fixture_name: &str, name: &str) -> Case {
    Expected::of(&fixture(fixture_name)).cases.into_iter().find(|case| case.name == name).unwrap()
}

/// A fixture in a folder of its own.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn of(name: &str) -> Self {
        let copy = Self(tempfile::tempdir().unwrap());
        for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            copy.write(entry.file_name().to_str().unwrap(), fs::read(entry.path()).unwrap());
        }
        copy
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path().join(file)).unwrap()
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path().join(file), content).unwrap();
    }

    pub fn remove(&self, file: &str) {
        fs::remove_file(self.path().join(file)).unwrap();
    }

    pub fn set(&self, file: &str, field: &str, value: Value) {
        let mut fields: Map<String, Value> = serde_json::from_slice(&self.read(file)).unwrap();
        fields.insert(field.into(), value);
        self.write(file, serde_json::to_vec(&fields).unwrap());
    }

    /// Edits a safetensors file's header, and the bytes that follow it.
    pub fn edit_weights(&self, file: &str, edit: impl FnOnce(&mut Map<String, Value>, &mut [u8])) {
        let mut bytes = self.read(file);
        let header_bytes = u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        let (header, data) = bytes[8..].split_at_mut(header_bytes);
        let mut header = serde_json::from_slice(header).unwrap();
        edit(&mut header, data);
        let header = serde_json::to_vec(&header).unwrap();
        self.write(file, [&(header.len() as u64).to_le_bytes()[..], &header, data].concat());
    }
}

/// The binary, kept off the network. It runs on the first adapter, so that the shaders are tested with no GPU too.
pub fn sluice(arguments: &[&str]) -> Command {
    piped(Path::new(env!("CARGO_BIN_EXE_sluice")), arguments)
}

pub fn piped(binary: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(binary);
    command.args(arguments).env("HF_HUB_OFFLINE", "1").env_remove("SLUICE_LOG").env("SLUICE_DEVICE", "0");
    command.env("SLUICE_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn run(model: &Path, flags: &[&str]) -> Command {
    let mut command = sluice(&["run"]);
    command.arg(model).args(flags);
    command
}

#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Fails on a hang or a panic.
pub fn wait(child: Child) -> Finished {
    wait_up_to(child, HANG)
}

pub fn wait_up_to(mut child: Child, limit: Duration) -> Finished {
    fn drain(pipe: Option<impl Read + Send + 'static>) -> thread::JoinHandle<String> {
        thread::spawn(|| pipe.map_or(String::new(), |pipe| std::io::read_to_string(pipe).unwrap()))
    }
    let stdout = drain(child.stdout.take());
    let stderr = drain(child.stderr.take());
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < limit {
        thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    let status = child.wait().unwrap().code();
    let finished = Finished { status, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() };
    assert!(start.elapsed() < limit && !finished.stderr.contains("panicked"), "{finished:?}");
    finished
}

pub trait Finish {
    fn finish_with(&mut self, input: &[u8]) -> Finished;

    fn finish(&mut self) -> Finished {
        self.finish_with(b"")
    }
}

impl Finish for Command {
    fn finish_with(&mut self, input: &[u8]) -> Finished {
        let mut child = self.spawn().unwrap();
        // A command that fails early reads none of it.
        child.stdin.take().unwrap().write_all(input).ok();
        wait(child)
    }
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:?}");
        self
    }

    /// The one object that is all of standard output.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeded().stdout).unwrap()
    }

    /// One message, which has all these words, and no result.
    #[track_caller]
    pub fn assert_refused(&self, status: i32, words: &[&str]) {
        let errors = Vec::from_iter(self.stderr.lines().filter(|line| line.starts_with("error: ")));
        // Mesa's loader says this by itself where there is no desktop.
        let errors = Vec::from_iter(errors.into_iter().filter(|line| !line.contains("XDG_RUNTIME_DIR")));
        assert_eq!((self.status, self.stdout.as_str(), errors.len()), (Some(status), "", 1), "{self:?}");
        for word in words {
            assert!(errors[0].contains(word), "`{word}` is not in: {}", errors[0]);
        }
    }
}

pub fn ids(value: &Value) -> Vec<u32> {
    Vec::deserialize(value).unwrap()
}
