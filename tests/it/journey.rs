//! One user, from choosing a model to removing it.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::{
    hub::{Home, mock::ID},
    server::{CHAT, Server},
    support::*,
    terminal::Terminal,
};

/// The files that Python finds, which must be all that the cache holds and be usable offline.
fn files_that_python_reads(home: &Home) -> Value {
    const SCAN: &str = "
import json, huggingface_hub as hub
scan = hub.scan_cache_dir()
assert not scan.warnings, scan.warnings
files = [(repo.repo_id, file.file_name) for repo in scan.repos for one in repo.revisions for file in one.files]
sizes = [len(open(hub.hf_hub_download(*file, local_files_only=True), 'rb').read()) for file in files]
assert sum(sizes) == scan.size_on_disk
print(json.dumps(sorted(name for _, name in files)))";
    let python =
        std::env::var_os("SLUICE_PYTHON").expect("SLUICE_PYTHON names a Python with huggingface_hub");
    let mut scan = Command::new(python);
    scan.args(["-c", SCAN])
        .env("HF_HOME", home.path("hf"))
        .env("HF_HUB_OFFLINE", "1")
        .env_remove("HF_HUB_CACHE");
    let output = scan.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
#[ignore = "needs Python's huggingface_hub, which scripts/test installs"]
fn a_user_plans_pulls_chats_serves_and_removes() {
    let home = Home::with_quantizations();
    let [small, large] = ["Q4_0", "Q8_0"].map(|tag| format!("{ID}:{tag}"));

    let table = home.sluice(&["plan", ID, "--machine", "rx6400"]).finish().succeeded().stdout;
    assert!(
        table.contains("tokens/s") && table.find("\nQ4_0 ").unwrap() < table.find("\nQ8_0 ").unwrap(),
        "{table}"
    );
    assert!(home.downloads().is_empty());

    for name in [&small, &large] {
        home.sluice(&["pull", name]).finish().succeeded();
    }
    assert_eq!(home.downloads(), [format!("{small} ready"), format!("{large} ready")]);
    assert_eq!(files_that_python_reads(&home), json!(["m-Q4_0.gguf", "m-Q8_0.gguf"]));

    let chat =
        || Terminal::running(home.sluice(&["chat", "model:q4_0", "-n", "4", "--temp", "0", "--ignore-eos"]));
    let mut first = chat();
    first.exchange(&[
        ("", "> "),
        ("Hello\r", "reached --max-tokens"),
        ("/save chat.json\r", "saved 2 messages"),
    ]);
    let mut second = chat();
    second.exchange(&[("", "> "), ("/load chat.json\r", "loaded 2"), ("Why?\r", "reached --max-tokens")]);
    second.exchange(&[("/save chat.json\r", "saved 4 messages")]);
    drop((first, second));

    let saved: Vec<Value> = serde_json::from_slice(&fs::read(home.path("chat.json")).unwrap()).unwrap();
    let server = Server::of(home.sluice(&["serve", "--temp", "0", "--ignore-eos"]));
    let answer =
        server.post(CHAT, json!({"model": "model:Q4_0", "messages": saved[..3], "max_tokens": 4})).json();
    assert_eq!(answer["choices"][0]["message"]["content"], saved[3]["content"]);
    drop(server);

    for (reply, outcome) in [("\r", "kept "), ("y\r", "removed ")] {
        let mut removal = Terminal::running(home.sluice(&["rm", "model:q8_0"]));
        removal.exchange(&[("", &format!("remove {large} (")), (reply, outcome)]);
    }
    assert_eq!(home.downloads(), [format!("{small} ready")]);
    assert_eq!(files_that_python_reads(&home), json!(["m-Q4_0.gguf"]));
    home.sluice(&["rm", "--yes", "model"]).finish().succeeded();
    assert_eq!(files_that_python_reads(&home), json!([]));
}
