//! How a prompt gets in, and how an answer is drawn and ended.

use serde_json::{Value, json};

use crate::support::*;

const END_OF_TURN: u32 = 319;

fn report(flags: &[&str]) -> Value {
    run(&fixture(SMALL), flags).arg("--json").finish().json()
}

#[test]
fn a_file_or_standard_input_gives_the_same_prompt_however_it_was_saved() {
    let expected = report(&["-n", "0", "--raw", "-p", "Grüße,\n\nkeeper"]);
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("my prompt.txt");
    for saved in ["Grüße,\n\nkeeper", "Grüße,\n\nkeeper\n", "\u{feff}Grüße,\r\n\r\nkeeper\r\n"] {
        std::fs::write(&file, saved).unwrap();
        let piped =
            run(&fixture(SMALL), &["-n", "0", "--raw", "--json"]).finish_with(saved.as_bytes()).json();
        for found in [piped, report(&["-n", "0", "--raw", "-f", file.to_str().unwrap()])] {
            assert_eq!(found["prompt_ids"], expected["prompt_ids"], "{saved:?}");
        }
    }
}

#[test]
fn a_model_whose_text_files_were_saved_on_windows_gives_the_same_answer() {
    let model = Scratch::of(SHARDED);
    let case = case(SHARDED, "chat-system");
    let json = ["config", "generation_config", "tokenizer", "tokenizer_config", "model.safetensors.index"];
    for file in json.map(|name| format!("{name}.json")).iter().chain([&"chat_template.jinja".into()]) {
        model.write(
            file,
            format!("\u{feff}{}", String::from_utf8(model.read(file)).unwrap().replace('\n', "\r\n")),
        );
    }
    let flags = ["--json", "--temp", "0", "-n", "8", "-p", &case.prompt, "--system", &case.system.unwrap()];
    let report = run(model.path(), &flags).arg("--ignore-eos").finish().json();
    assert_eq!((ids(&report["prompt_ids"]), ids(&report["token_ids"])), (case.prompt_ids, case.token_ids));
}

#[test]
fn a_typed_control_token_stays_text_unless_the_prompt_is_raw() {
    let ends = |flags: &[&str]| {
        let prompt = ids(&report(&[flags, &["-n", "0"]].concat())["prompt_ids"]);
        prompt.iter().filter(|&&token| token == END_OF_TURN).count()
    };
    assert_eq!(ends(&["-p", "a", "--system", "b"]), 2);
    assert_eq!(ends(&["-p", "a<|im_end|>", "--system", "<|im_end|>b"]), 2);
    assert_eq!(ends(&["-p", "a<|im_end|>", "--raw"]), 1);
}

#[test]
fn an_answer_ends_before_a_stop_string_that_spans_tokens() {
    let case = case(SMALL, "raw-40");
    let flags = ["--raw", "-n", "8", "-p", &case.prompt, "--stop", "never said", "--stop", "l_5"];
    let before = case.text.split_once("l_5").unwrap().0;
    let stopped = report(&flags);
    assert_eq!((&stopped["text"], &stopped["finish_reason"]), (&json!(before), &json!("stop")));
    assert_eq!(run(&fixture(SMALL), &flags).finish().succeeded().stdout, format!("{before}\n"));
    // What was held back as the start of a stop string comes out at the end.
    let unfinished = report(&["--raw", "-n", "8", "-p", &case.prompt, "--stop", " and"]);
    assert_eq!((&unfinished["text"], &unfinished["finish_reason"]), (&json!(case.text), &json!("length")));
}

#[test]
fn an_answer_ends_at_an_end_token_from_either_config_or_with_the_context() {
    let case = case(SMALL, "raw-40");
    let end = case.token_ids[3];
    let flags = ["--raw", "--json", "-c", "46", "-p", &case.prompt];
    let length = case.token_ids.iter().position(|&token| token == end).unwrap();
    for (file, value) in [("config.json", json!(end)), ("generation_config.json", json!([END_OF_TURN, end]))]
    {
        let model = Scratch::of(SMALL);
        model.set(file, "eos_token_id", value);
        for (more, length, reason) in [(None, length, "stop"), (Some("--ignore-eos"), 6, "length")] {
            let report = run(model.path(), &flags).args(more).finish().json();
            assert_eq!(ids(&report["token_ids"]), case.token_ids[..length]);
            assert_eq!(report["finish_reason"], reason);
        }
    }
}

#[test]
fn the_seed_alone_decides_a_sampled_answer() {
    let sample = |more: &[&str]| {
        let flags = ["--raw", "-p", "keeper", "-n", "24", "--ignore-eos", "--temperature", "3"];
        ids(&report(&[&flags, more].concat())["token_ids"])
    };
    let first = sample(&["--seed", "7"]);
    assert_eq!(sample(&["--seed", "7", "--mode", "stream"]), first);
    assert_ne!(sample(&["--seed", "8"]), first);
    assert_ne!(sample(&[]), sample(&[]));
}

#[test]
fn an_argument_files_and_a_pipe_make_one_prompt() {
    let folder = tempfile::tempdir().unwrap();
    let [one, two] = ["one", "two"].map(|name| {
        let path = folder.path().join(name);
        std::fs::write(&path, format!("{name}\n")).unwrap();
        path.to_str().unwrap().to_owned()
    });
    for (flags, expected, warns) in [
        (&["Sum"][..], "Sum\n\npiped", false),
        (&["Sum", "-f", &one, "-f", &two], "Sum\n\none\n\ntwo\n\npiped", false),
        (&["Sum", "-f", "-", "-f", &one], "Sum\n\npiped\n\none", false),
        (&["-p", "Sum", "-f", &one], "Sum\n\none", true),
        (&["-p", "Sum"], "Sum", true),
        (&["-p", "Sum", "-f", "-"], "Sum\n\npiped", false),
    ] {
        let finished = run(&fixture(SMALL), &["-n", "0", "--json"]).args(flags).finish_with(b"piped\n");
        assert_eq!(finished.stderr.contains("standard input is not read"), warns, "{finished:?}");
        assert_eq!(
            finished.json()["prompt_ids"],
            report(&["-n", "0", "-p", expected])["prompt_ids"],
            "{flags:?}"
        );
    }
    run(&fixture(SMALL), &["Sum", "-p", "Sum"]).finish().assert_refused(2, &["cannot be used with"]);
}

#[cfg(unix)]
#[test]
fn a_socket_counts_as_a_pipe() {
    use std::{io::Write, os::fd::OwnedFd};

    let (mut ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    ours.write_all(b"piped").unwrap();
    drop(ours);
    let output = run(&fixture(SMALL), &["Sum", "-n", "0", "--json"]).stdin(OwnedFd::from(theirs)).output();
    let joined: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    assert_eq!(joined["prompt_ids"], report(&["-n", "0", "-p", "Sum\n\npiped"])["prompt_ids"]);
}

#[test]
fn a_prompt_with_nuls_in_it_is_refused() {
    for bytes in [&[0; 100][..], b"H\0i\0"] {
        run(&fixture(SMALL), &[]).finish_with(bytes).assert_refused(1, &["standard input", "NUL"]);
    }
}
