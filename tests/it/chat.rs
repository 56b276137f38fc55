//! `sluice chat`, through a pipe.

use std::path::Path;

use crate::support::*;

pub fn chat(model: &Path, flags: &[&str], typed: &str) -> Finished {
    sluice(&["chat"]).arg(model).args(flags).finish_with(typed.as_bytes()).succeeded()
}

/// For each /stats, the prompt's tokens and how many of them were reused.
pub fn prompts(finished: &Finished) -> Vec<(usize, usize)> {
    let counts = finished.stderr.lines().filter_map(|line| {
        let (tokens, rest) = line.split_once("after ")?.1.split_once(" of prompt")?;
        let reused = rest.strip_prefix(" (").map_or("0", |rest| rest.split_once(' ').unwrap().0);
        Some((tokens.parse().unwrap(), reused.parse().unwrap()))
    });
    counts.collect()
}

#[test]
fn turns_reuse_the_conversation_until_it_is_cleared() {
    for name in [SMALL, "qwen3_5-nf4"] {
        let case = case(name, "chat-system");
        let system = case.system.unwrap();
        let question = &case.prompt;
        let typed =
            format!("/system {system}\n{question}\n/stats\nWhy?\n/stats\n/clear\n\n{question}\r\n/stats\n");
        let finished = chat(&fixture(name), &["--temp", "0", "-n", "8"], &typed);
        let answer = format!("{}\n\n", case.text);
        assert!(finished.stdout.starts_with(&answer) && finished.stdout.ends_with(&answer), "{finished:?}");
        let [first, second, third] = prompts(&finished)[..] else { panic!("{finished:?}") };
        assert_eq!((first, third.0), ((case.prompt_ids.len(), 0), first.0));
        assert!(second.0 > first.0 && second.1 >= first.0, "{finished:?}");
    }
}

#[test]
fn several_lines_make_one_message() {
    let flags = ["--temp", "0", "-n", "8"];
    let expected = run(&fixture(SMALL), &flags).args(["-p", "/a\n\nb"]).finish().succeeded().stdout;
    for typed in
        ["\"\"\"\n/a\n\nb\n\"\"\"", "//a\\\n\\\nb", "\u{feff}\"\"\"/a\r\n\r\nb\"\"\"\r\n/exit\r\nmore"]
    {
        let answered = chat(&fixture(SMALL), &flags, typed);
        assert_eq!(answered.stdout.trim_end(), expected.trim_end(), "{typed:?}: {answered:?}");
    }
}

#[test]
fn thinking_is_dimmed_and_can_be_turned_off() {
    let model = test_data("scripted");
    let coloured = sluice(&["chat"]).arg(&model).env("CLICOLOR_FORCE", "1").finish_with(b"Hi").succeeded();
    assert_eq!(coloured.stdout, "\x1b[2mLet me\x1b[0m\x1b[2m look.\x1b[0m\n\nIt is 3 metres.\n\n");
    assert_eq!(chat(&model, &["--no-think"], "Hi").stdout, "The gate is open.\n\n");
}

#[test]
fn a_slow_run_that_starts_thinking_mentions_no_think() {
    let slow = ["-p", "Hi", "--mode", "stream", "--ram", "0", "--read-limit", "50k"];
    let notes = |more: &[&str]| run(&test_data("scripted"), &slow).args(more).finish().succeeded().stderr;
    assert!(notes(&["-n", "1"]).contains("--no-think"));
    assert!(!notes(&["-n", "1", "--no-think"]).contains("--no-think"));
}

#[test]
fn a_full_context_is_explained_and_the_chat_goes_on() {
    let typed = format!("{}\n/nonsense\nHi\n/stats\n", "water ".repeat(100));
    let finished = chat(&fixture(SMALL), &["-c", "64", "--ignore-eos"], &typed);
    assert_eq!(finished.stderr.matches("the context is full; /clear").count(), 2, "{finished:?}");
    assert!(finished.stderr.contains("no command") && finished.stderr.contains("context: 64 of 64"));
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_the_answer_and_not_the_chat() {
    use std::io::{Read, Write};

    let slow = ["chat", "--ignore-eos", "--mode", "stream", "--ram", "0", "--read-limit", "1m"];
    let mut child = sluice(&slow).arg(fixture(SMALL)).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"Hi\n/system Be brief.\n").unwrap();
    // A byte of the answer would spoil the text that follows it, so the rest is not read as text.
    let mut answer = child.stdout.take().unwrap();
    answer.read_exact(&mut [0]).unwrap();
    assert!(
        std::process::Command::new("kill")
            .args(["-INT", &child.id().to_string()])
            .status()
            .unwrap()
            .success()
    );
    let finished = wait(child).succeeded();
    assert!(finished.stderr.contains("stopped\nthe system message is set"), "{finished:?}");
}
