//! `sluice batch`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finish, SMALL, Scratch, case, fixture, ids, sluice, test_data, wait};

struct Files(TempDir);

impl Files {
    fn with(input: impl AsRef<[u8]>) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        fs::write(files.path("in"), input).unwrap();
        files
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, output: &str, flags: &[&str]) -> Command {
        self.command_for(&fixture(SMALL), output, flags)
    }

    fn command_for(&self, model: &Path, output: &str, flags: &[&str]) -> Command {
        let mut command = sluice(&["batch", "--temp", "0", "-n", "8", "--json"]);
        command.arg(model).arg("-i").arg(self.path("in")).arg("-o").arg(self.path(output)).args(flags);
        command
    }

    fn results(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.path("out")).unwrap();
        let mut results: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        results.sort_by_key(|result| result["id"].to_string());
        results
    }
}

fn numbered(count: usize) -> String {
    (0..count)
        .map(|index| format!("{}\n", json!({"id": format!("p{index}"), "prompt": format!("water {index}")})))
        .collect()
}

#[test]
fn answers_match_transformers_and_bad_lines_get_errors() {
    let chat = case(SMALL, "chat");
    let lines = [
        json!({"prompt": chat.prompt}).to_string(),
        "{broken".into(),
        json!({"id": "m", "messages": [{"role": "user", "content": chat.prompt}], "max_tokens": 3})
            .to_string(),
        json!({"id": "m", "prompt": "again"}).to_string(),
        json!({"text": "no prompt"}).to_string(),
        json!({"prompt": "long ".repeat(3000)}).to_string(),
    ];
    let files = Files::with([lines.join("\n").as_bytes(), b"\n{\"prompt\": \"\xff\"}"].concat());
    // How much is drafted depends on how long the passes take.
    let totals = files.command("out", &["--draft", "none"]).finish().json();
    assert_eq!([&totals["answered"], &totals["failed"], &totals["passes"]], [2, 5, 8]);
    let results = files.results();
    let answer = |id: Value| {
        ids(&results.iter().find(|r| r["id"] == id && r["error"].is_null()).unwrap()["token_ids"])
    };
    assert_eq!(
        (answer(json!(1)), answer(json!("m"))),
        (chat.token_ids.clone(), chat.token_ids[..3].to_vec())
    );
    for words in [
        "line 2: it is not JSON",
        "line 4: line 3 has the id",
        "line 5: it needs",
        "line 6: the prompt is too long",
        "line 7:",
    ] {
        assert!(
            results
                .iter()
                .any(|result| result["error"].as_str().is_some_and(|error| error.starts_with(words))),
            "{words}"
        );
    }
    assert_eq!(files.command("out", &[]).finish().json()["skipped"], 2);
    assert_eq!(files.results(), results);
}

#[test]
fn files_as_people_save_them_give_the_same_results() {
    let clean = Files::with(numbered(4));
    let saved = Files::with(format!("\u{feff}{}", numbered(4).trim_end().replace('\n', "\r\n \r\n")));
    for files in [&clean, &saved] {
        assert_eq!(files.command("out", &[]).finish().json()["answered"], 4);
    }
    assert_eq!(saved.results(), clean.results());
}

#[test]
fn a_run_that_is_killed_at_any_moment_loses_and_repeats_no_line() {
    let whole = Files::with(numbered(24));
    let killed = Files::with(numbered(24));
    whole.command("out", &[]).finish().succeeded();
    let written = || fs::metadata(killed.path("out")).map_or(0, |metadata| metadata.len());
    for pause in [0, 3, 11] {
        let before = written();
        let mut child = killed.command("out", &["--parallel", "3"]).spawn().unwrap();
        while written() == before && child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(1));
        }
        thread::sleep(Duration::from_millis(pause));
        child.kill().unwrap();
        wait(child);
    }
    killed.command("out", &[]).finish().succeeded();
    assert_eq!(killed.results(), whole.results());
    // A kill may also fall inside a write.
    let bytes = fs::read(whole.path("out")).unwrap();
    let last_line = bytes[..bytes.len() - 1].iter().rposition(|&byte| byte == b'\n').unwrap() + 1;
    for end in [last_line + 1, last_line + 9, last_line + 22, bytes.len() - 2, bytes.len() - 1] {
        fs::write(killed.path("out"), &bytes[..end]).unwrap();
        killed.command("out", &[]).finish().succeeded();
        assert_eq!(killed.results(), whole.results());
    }
    // A power cut leaves NULs in the place of what it lost.
    for end in [last_line + 22, bytes.len() - 1, bytes.len()] {
        fs::write(killed.path("out"), [&bytes[..end], &[0; 5000]].concat()).unwrap();
        killed.command("out", &[]).finish().succeeded();
        assert_eq!(killed.results(), whole.results());
    }
}

#[test]
fn an_existing_file_is_never_overwritten() {
    let files = Files::with(numbered(2));
    files.command("in", &[]).finish().assert_refused(1, &["is the input too", "another output"]);
    assert_eq!(fs::read_to_string(files.path("in")).unwrap(), numbered(2));
    fs::write(files.path("notes"), "my notes").unwrap();
    files.command("notes", &[]).finish().assert_refused(1, &["no result"]);
    assert_eq!(fs::read_to_string(files.path("notes")).unwrap(), "my notes");

    files.command("out", &[]).finish().succeeded();
    let results = files.results();
    for (old, new) in [("water", "fire"), ("{", r#"{"system": "In French.", "#)] {
        fs::write(files.path("in"), numbered(2).replace(old, new)).unwrap();
        files.command("out", &[]).finish().assert_refused(1, &["another prompt"]);
    }
    assert_eq!(files.results(), results);
}

#[test]
fn the_output_of_the_last_release_resumes() {
    let files = Files::with(fs::read(test_data("released/batch-input.jsonl")).unwrap());
    let stored = fs::read(test_data("released/batch-output.jsonl")).unwrap();
    fs::write(files.path("out"), &stored).unwrap();
    let totals = files.command("out", &[]).finish().json();
    assert_eq!([&totals["skipped"], &totals["answered"], &totals["failed"]], [4, 0, 1]);
    assert_eq!(fs::read(files.path("out")).unwrap(), stored);

    // That release ignored `system`.
    let input = fs::read_to_string(files.path("in")).unwrap();
    fs::write(files.path("in"), input.replace("\"prompt\"", "\"system\": \"Be brief.\", \"prompt\""))
        .unwrap();
    assert_eq!(files.command("out", &[]).finish().json()["skipped"], 4);
}

#[test]
fn a_line_takes_what_the_server_takes() {
    let case = case(SMALL, "chat-system");
    let stop: String = case.text.chars().skip(3).take(2).collect();
    let parts = json!([{"role": "user", "content": [{"type": "text", "text": case.prompt}]}]);
    let lines = [
        json!({"custom_id": "c", "prompt": case.prompt, "system": case.system, "max_completion_tokens": 3, "colour": 1}),
        json!({"messages": parts, "system": case.system, "stop": stop, "logprobs": true, "colour": 2, "n": 2}),
        json!({"custom_id": 7, "prompt": "a", "top_p": 7}),
    ];
    let files = Files::with(lines.map(|line| format!("{line}\n")).concat());
    let finished = files.command("out", &[]).finish().succeeded();
    assert_eq!(["`colour`", "`n`"].map(|name| finished.stderr.matches(name).count()), [1, 1], "{finished:?}");
    let [first, second, third] = &files.results()[..] else { panic!("{finished:?}") };
    assert_eq!((&first["id"], &first["custom_id"]), (&json!(1), &json!("c")));
    assert_eq!(ids(&first["token_ids"]), case.token_ids[..3]);
    assert_eq!(second["text"], case.text.split(&stop).next().unwrap());
    assert_eq!(second["logprobs"]["content"].as_array().unwrap().len(), ids(&second["token_ids"]).len());
    assert!(third["custom_id"] == 7 && third["error"].as_str().unwrap().contains("top-p"));

    let tools = json!([{"type": "function", "function": {"name": "level"}}]);
    let files = Files::with(
        json!({"prompt": "a", "tools": tools, "chat_template_kwargs": {"script": "qwen"}}).to_string(),
    );
    files.command_for(&test_data("scripted"), "out", &[]).finish().succeeded();
    assert_eq!(files.results()[0]["tool_calls"][0]["function"]["name"], "level");
}

#[test]
fn a_run_in_which_every_line_failed_fails() {
    let finished = Files::with("{}\n[]\n").command("out", &[]).finish();
    assert!(
        finished.status == Some(1) && finished.stderr.contains("error: every line failed"),
        "{finished:?}"
    );
    Files::with("").command("out", &[]).finish().succeeded();
}

#[test]
fn results_are_added_only_to_those_of_the_same_weights() {
    let files = Files::with(numbered(1));
    files.command("out", &[]).finish().succeeded();
    // It is stored, so it may never change.
    assert_eq!(files.results()[0]["model_digest"], "676a3fec60edc59a");
    fs::write(files.path("in"), numbered(2)).unwrap();
    let copy = Scratch::of(SMALL);
    assert_eq!(files.command_for(copy.path(), "out", &[]).finish().json()["answered"], 1);
    copy.edit_weights("model.safetensors", |_, bytes| bytes[0] ^= 1);
    files.command_for(copy.path(), "out", &[]).finish().assert_refused(1, &["another model"]);
    assert_eq!(files.results().len(), 2);
}

#[test]
fn openais_lines_are_read_and_thinking_is_told_apart() {
    let line = |id, url, body| {
        json!({"custom_id": id, "method": "POST", "url": url, "body": body}).to_string() + "\n"
    };
    let files = Files::with(
        [
            line(
                "a",
                "/v1/chat/completions",
                json!({"model": "any", "messages": [{"role": "user", "content": "Hi"}]}),
            ),
            line("b", "/v1/completions", json!({"prompt": "<|plain|>"})),
            line("c", "/v1/embeddings", json!({"input": "Hi"})),
        ]
        .concat(),
    );
    let run = |flags: &[&str]| files.command_for(&test_data("scripted"), "out", flags).finish().json();
    run(&[]);
    let [a, b, c] = &files.results()[..] else { panic!() };
    assert_eq!(
        json!([a["custom_id"], a["reasoning_content"], a["content"]]),
        json!(["a", "Let me look.", "It is 3 metres."])
    );
    assert!(a["text"].as_str().unwrap().starts_with("<think>") && b["text"] == "The gate is open.");
    assert!(c["error"].as_str().unwrap().contains("/v1/embeddings"));
    assert_eq!(run(&[])["skipped"], 2);
    fs::remove_file(files.path("out")).unwrap();
    run(&["--hide-thinking"]);
    assert!(!fs::read_to_string(files.path("out")).unwrap().contains("look"));
}

#[cfg(unix)]
#[test]
fn ctrl_c_says_how_far_it_came_and_how_to_go_on() {
    let files = Files::with(numbered(500));
    let child = files
        .command("out", &["--parallel", "1"])
        .args(crate::server::SLOW)
        .args(["--stop", "e"])
        .spawn()
        .unwrap();
    while !files.path("out").metadata().is_ok_and(|file| file.len() > 0) {
        thread::sleep(Duration::from_millis(10));
    }
    assert!(Command::new("kill").args(["-INT", &child.id().to_string()]).status().unwrap().success());
    let stopped = wait(child);
    let words = format!("stopped with {} of 500 lines done", files.results().len());
    assert!(stopped.status == Some(130) && stopped.stderr.contains(&words), "{stopped:?}");
    assert!(stopped.stderr.contains("the same command goes on"));
}
