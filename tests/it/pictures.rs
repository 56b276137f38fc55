//! Images and videos through the command line.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

use crate::{oracle::check, support::*};

pub const SEEING: &str = "qwen3_5-vision";

pub fn picture_cases(name: &str) -> Vec<Case> {
    Expected::read(&fixture(name).join("pictures.json")).cases
}

fn show(model: &Path, files: &[&str], flags: &[&str]) -> Command {
    let mut command = run(model, &["--temp", "0", "--ignore-eos", "-n", "8", "--json"]);
    for file in files {
        command
            .arg(if file.ends_with(".mkv") { "--video" } else { "--image" })
            .arg(test_data("pictures").join(file));
    }
    command.args(flags);
    command
}

fn ask(model: &Path, files: &[&str], flags: &[&str]) -> Finished {
    show(model, files, flags).args(["-p", "What?"]).finish()
}

#[test]
fn images_and_a_clip_match_transformers() {
    for (name, flags) in [
        (SEEING, &["--mode", "resident"][..]),
        ("qwen3_5-vision-nf4", &["--mode", "stream", "--vram", "2MiB"]),
    ] {
        let cases = picture_cases(name);
        assert_eq!(cases.len(), 4);
        for case in cases {
            let files = Vec::from_iter(case.files.iter().map(String::as_str));
            check(
                name,
                &case,
                &show(&fixture(name), &files, flags).args(["-p", &case.prompt]).finish().json(),
            );
        }
    }
}

#[test]
fn text_reads_none_of_the_tower() {
    let read = |flags: &[&str]| ask(&fixture(SEEING), &[], &[&["--draft", "none"], flags].concat()).json();
    for report in [read(&[]), read(&["--text-only"])] {
        assert_eq!(report["profile"]["read_bytes"], report["placement"]["vram_bytes"]);
    }
    // Not even its shapes are looked at.
    let broken = Scratch::of(SEEING);
    broken.edit_weights("model.safetensors", |header, _| {
        let tensor = header.remove("model.visual.merger.norm.bias").unwrap();
        header.insert("spare".into(), tensor);
    });
    ask(broken.path(), &[], &[]).succeeded();
    ask(broken.path(), &["grey.png"], &[]).assert_refused(1, &["merger.norm.bias is missing"]);
}

#[test]
fn a_picture_is_scaled_down_to_the_pixel_limit_and_to_the_budget() {
    let tokens =
        |report: Value| ids(&report["prompt_ids"]).chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap();
    let whole = ask(&fixture(SEEING), &["wide.png"], &[]);
    let limited = ask(&fixture(SEEING), &["wide.png"], &["--max-pixels", "20000"]);
    let tight = ask(&fixture(SEEING), &["wide.png"], &["--vram", "800KiB"]);
    let notices = [&whole, &limited, &tight].map(|run| run.stderr.contains("wide.png is scaled down to"));
    assert_eq!(notices, [false, false, true]);
    assert_eq!([whole.json(), limited.json()].map(tokens), [12 * 6, 6 * 3]);
    let tight = tight.json();
    assert!(tight["peak_vram_bytes"].as_u64().unwrap() <= 800 << 10 && tokens(tight) < 72);
}

#[test]
fn a_model_that_cannot_see_says_why() {
    for file in ["grey.png", "clip.mkv"] {
        ask(&fixture(SEEING), &[file], &["--text-only"]).assert_refused(1, &["--text-only"]);
        ask(&fixture(SMALL), &[file], &[]).assert_refused(1, &["no vision tower"]);
    }
    ask(&fixture("qwen3_5-text-resaved"), &["grey.png"], &[]).assert_refused(1, &["no vision tower"]);
    ask(&fixture(SEEING), &["grey.png"], &["--raw"]).assert_refused(2, &["--raw"]);
    ask(&fixture(SEEING), &["wide.png"], &["-c", "64"])
        .assert_refused(1, &["context holds 64", "--max-pixels"]);
    let copy = Scratch::of(SEEING);
    copy.set("preprocessor_config.json", "resample", json!(2));
    ask(copy.path(), &["grey.png"], &[]).assert_refused(1, &["`resample` is 2"]);
    copy.remove("preprocessor_config.json");
    ask(copy.path(), &["grey.png"], &[]).assert_refused(1, &["preprocessor_config.json", "missing"]);
    copy.write("chat_template.jinja", "{{ messages[0].content | map(attribute='text') | join }}");
    ask(copy.path(), &["grey.png"], &[]).assert_refused(1, &["does not give each picture one place"]);
}

#[test]
fn a_file_that_is_no_picture_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let whole = fs::read(test_data("pictures/wide.png")).unwrap();
    for (name, bytes, problem) in [
        ("cut.png", &whole[..whole.len() / 2], "is damaged"),
        ("empty.jpg", &[], "is no PNG, JPEG or WebP"),
        ("text.mkv", b"hello", "is damaged or no video"),
    ] {
        let path = folder.path().join(name);
        ask(&fixture(SEEING), &[path.to_str().unwrap()], &[]).assert_refused(1, &["cannot read", name]);
        fs::write(&path, bytes).unwrap();
        ask(&fixture(SEEING), &[path.to_str().unwrap()], &[]).assert_refused(1, &[name, problem]);
    }
    let without_ffmpeg =
        |file| show(&fixture(SEEING), &[file], &["-p", ""]).env("PATH", folder.path()).finish();
    without_ffmpeg("clip.mkv").assert_refused(1, &["needs the ffmpeg program"]);
    without_ffmpeg("grey.png").succeeded();
}

#[test]
fn a_chat_takes_an_image_with_the_next_message() {
    let case = &picture_cases(SEEING)[0];
    let file = test_data("pictures").join(&case.files[0]);
    let typed = format!("/image nowhere.png\n/image '{}'\n{}\n", file.display(), case.prompt);
    let mut chat = sluice(&["chat", "--temp", "0", "--ignore-eos", "-n", "8"]);
    let finished = chat.arg(fixture(SEEING)).finish_with(typed.as_bytes()).succeeded();
    assert!(finished.stderr.contains("error: cannot read nowhere.png"));
    assert_eq!(finished.stdout.trim(), case.text.trim());
}
