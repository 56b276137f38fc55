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
fn at_a_full_context_the_oldest_turns_are_dropped_but_still_saved() {
    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("chat.json");
    let turns = "Hi\n/stats\n".repeat(12);
    let typed = format!("{}\n/nonsense\n{turns}/save {}\n", "water ".repeat(300), saved.display());
    let finished = chat(&fixture(SMALL), &["-c", "256", "-n", "8", "--ignore-eos", "--temp", "0"], &typed);
    for words in ["error: the prompt is too long", "no command", "no longer sees the", "saved 24 messages"] {
        assert!(finished.stderr.contains(words), "{words}: {finished:?}");
    }
    let lengths = Vec::from_iter(prompts(&finished).into_iter().map(|prompt| prompt.0));
    let after_drops = Vec::from_iter(lengths.windows(2).filter(|pair| pair[1] < pair[0]).map(|pair| pair[1]));
    assert!(lengths.len() == 12 && lengths.iter().all(|&length| length <= 248), "{lengths:?}");
    assert!(
        !after_drops.is_empty() && after_drops.iter().all(|&length| length > lengths[0] && length <= 128)
    );
}

#[test]
fn a_saved_chat_is_plain_messages_and_replaces_no_other_file() {
    let model = Scratch::of("../scripted");
    let sample = std::fs::read_to_string(test_data("saved-chat.json")).unwrap();
    model.write("windows.json", format!("\u{feff}{}", sample.replace('\n', "\r\n")));
    const TEAM: &str = r#"[{"name": "Ann", "role": "admin"}]"#;
    model.write("team.json", TEAM);
    let typed = "/system Be brief.\nHow high is the Öre?\n/retry\n/save new.json\n/save config.json\n/save team.json\n\
        /clear\n/load windows.json\n/load config.json\n/save again.json\n";
    let finished = sluice(&["chat", "."]).current_dir(model.path()).finish_with(typed.as_bytes()).succeeded();
    assert_eq!([model.read("new.json"), model.read("again.json")], [sample.as_bytes(); 2], "{finished:?}");
    assert_eq!(finished.stderr.matches("is no saved chat").count(), 3);
    assert_eq!(model.read("team.json"), TEAM.as_bytes());
    assert_eq!(finished.stdout.matches("It is 3 metres.").count(), 2);
}

#[test]
fn a_saved_chat_keeps_its_pictures() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(test_data("pictures/wide.png"), folder.path().join("a.png")).unwrap();
    let chat = |typed: &str| {
        let mut command = sluice(&["chat", "--device", "cpu", "--temp", "0", "-n", "4"]);
        command
            .arg(fixture(crate::pictures::SEEING))
            .current_dir(folder.path())
            .finish_with(typed.as_bytes())
            .succeeded()
    };
    let first = chat("/image a.png\nWhat is it?\n/stats\n/save chat.json\n");
    std::fs::remove_file(folder.path().join("a.png")).unwrap();
    let second = chat("/load chat.json\n/retry\n/stats\n");
    assert_eq!((prompts(&first), &first.stdout), (prompts(&second), &second.stdout));
}

#[test]
fn settings_thinking_and_files_reach_the_next_answer() {
    let scripted = chat(&test_data("scripted"), &[], "/think off\nHi\n/think on\n/think hide\nHi\n/?\n");
    assert_eq!(scripted.stdout, "The gate is open.\n\nIt is 3 metres.\n\n");
    assert!(scripted.stderr.contains("/retry "));

    let model = Scratch::of(SMALL);
    model.write("note.txt", "\u{feff}one\r\ntwo\r\n");
    let note = model.path().join("note.txt");
    let expected =
        run(model.path(), &["--temp", "0", "-n", "5", "-p", "Sum up", "-f"]).arg(&note).finish().stdout;
    let typed = format!(
        "/set temp 0\n/set max_tokens 9\n/set max-tokens default\n/set top-p 7\n/set tea 1\n/read {}\nSum up\n",
        note.display()
    );
    let finished = chat(model.path(), &["-n", "5"], &typed);
    assert_eq!(finished.stdout.trim_end(), expected.trim_end());
    assert!(finished.stderr.contains("no setting tea") && !finished.stderr.contains("top-p is now"));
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
