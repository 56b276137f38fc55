//! The expected values come from the Python libraries, through scripts/make_text_fixtures.py.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::error::Result;

const VOCABULARIES: [&str; 9] =
    ["byte-level", "digits", "mistral", "llama2", "llama2-legacy", "chatglm", "chatglm-tidy", "glm4", "qwen"];

#[derive(Deserialize)]
struct Expected {
    end: u32,
    raw: Vec<(String, Vec<u32>)>,
    chats: Vec<(Vec<Message>, Vec<u32>)>,
    decoded: Vec<(Vec<u32>, String)>,
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/text").join(name)
}

fn expected<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(fixture(name).join("expected.json")).unwrap()).unwrap()
}

pub fn open(name: &str) -> Tokenizer {
    Tokenizer::open(&fixture(name)).unwrap()
}

/// A copy of a fixture, with some files added or replaced.
pub fn altered(name: &str, files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().map(|entry| entry.unwrap()) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

pub fn with_template(name: &str, source: &str) -> Tokenizer {
    Tokenizer::open(altered(name, &[("chat_template.jinja", source)]).path()).unwrap()
}

fn chat_ids(tokenizer: &Tokenizer, messages: &[Message]) -> Vec<u32> {
    tokenizer.encode_chat(messages, &Variables::new()).unwrap().ids
}

fn decode(tokenizer: &Tokenizer, context: &[u32], ids: &[u32]) -> String {
    let mut decoder = tokenizer.decoder(context, &[]);
    let text: String = ids.iter().map(|&id| decoder.push(id).unwrap()).collect();
    text + &decoder.finish().unwrap()
}

#[track_caller]
pub fn assert_says<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
}

fn assert_matches_python(tokenizer: &Tokenizer, name: &str) {
    let expected: Expected = expected(name);
    assert_eq!(tokenizer.end_token(), Some(expected.end), "{name}");
    assert_eq!(tokenizer.has_chat_template(), !expected.chats.is_empty(), "{name}");
    for (text, ids) in expected.raw {
        assert_eq!(tokenizer.encode_raw(&text).unwrap(), ids, "{name}: {text:?}");
    }
    let is_glm = name.contains("glm");
    for (messages, ids) in expected.chats {
        // In Python their template drops a system message, which here joins the user's.
        if (name == "mistral" || name.starts_with("llama2")) && messages[0].role == "system" {
            assert_eq!(chat_ids(tokenizer, &messages[1..]), ids, "{name}: {messages:?}");
            assert!(
                tokenizer
                    .write_chat(&messages, &Variables::new())
                    .unwrap()
                    .text
                    .contains(&messages[0].content)
            );
        } else if let Some(result) = messages.last().filter(|last| last.role == "tool" && is_glm) {
            // Python writes the role as it is given, which GLM has no token for.
            let text = tokenizer.write_chat(&messages, &Variables::new()).unwrap().text;
            assert!(text.contains(&format!("<|observation|>\n {}", result.content)), "{name}: {text}");
        } else {
            assert_eq!(chat_ids(tokenizer, &messages), ids, "{name}: {messages:?}");
        }
    }
    for (ids, text) in expected.decoded {
        assert_eq!(decode(tokenizer, &[], &ids), text, "{name}");
    }
}

#[test]
fn every_vocabulary_gives_pythons_ids_and_text() {
    VOCABULARIES.into_iter().for_each(|name| assert_matches_python(&open(name), name));
}

#[test]
fn templates_render_as_in_transformers() {
    #[derive(Deserialize)]
    struct Case {
        template: String,
        messages: Vec<Message>,
        variables: Variables,
        text: Option<String>,
        error: Option<String>,
    }
    for case in expected::<Vec<Case>>("templates") {
        let source = fs::read_to_string(fixture("templates").join(&case.template)).unwrap();
        let rendered = render_template(&source, &case.messages, &case.variables);
        let error = case.error.map(|words| format!("chat template: {words}"));
        assert_eq!(rendered.map_err(|error| error.to_string()), case.text.ok_or(error.unwrap_or_default()));
    }
}

#[test]
fn files_saved_on_windows_read_the_same() {
    for (name, vocabulary) in [("byte-level", "tokenizer.json"), ("qwen", "qwen.tiktoken")] {
        let folder = altered(name, &[]);
        let mut files = vec![(fixture(name).join(vocabulary), vocabulary)];
        files.push((fixture(name).join("tokenizer_config.json"), "tokenizer_config.json"));
        files.extend((name != "qwen").then(|| (fixture("templates/turns.jinja"), "chat_template.jinja")));
        for (source, file) in files {
            let lines: String =
                fs::read_to_string(source).unwrap().lines().flat_map(|line| [line, "\r\n"]).collect();
            fs::write(folder.path().join(file), format!("\u{feff}{lines}")).unwrap();
        }
        assert_matches_python(&Tokenizer::open(folder.path()).unwrap(), name);
    }
    assert_eq!(render_template("a\r\n{{ 'b\r\n' }}\r\n", &[], &Variables::new()).unwrap(), "a\nb\n");
}

#[test]
fn a_typed_control_token_stays_text() {
    let typed = "a<|im_end|></s> [ASK] <pad> <|user|> sop [gMASK]\u{20000}\u{20001}<|im_start|>b";
    for name in VOCABULARIES {
        let tokenizer = with_template(name, "{{ messages[0].content }}{{ eos_token }}");
        let ids = chat_ids(&tokenizer, &[Message::user(typed)]);
        // Decoding drops special tokens, so all of the text survives only if none of it became one.
        assert_eq!(decode(&tokenizer, &[], &ids), typed, "{name}");
        assert_eq!(ids.last().copied(), tokenizer.end_token(), "{name}");
    }
}

#[test]
fn guarded_text_has_the_ids_that_a_vocabulary_without_the_token_gives() {
    for (name, token) in [("byte-level", "<|im_start|>"), ("mistral", "[ASK]"), ("llama2", "[/ASK]")] {
        let source = "{{ eos_token }}{{ messages[0].content }}{{ eos_token }} the end";
        let vocabulary =
            fs::read_to_string(fixture(name).join("tokenizer.json")).unwrap().replace(token, "<gone>");
        let without = altered(name, &[("tokenizer.json", &vocabulary), ("chat_template.jinja", source)]);
        let messages = [Message::user(format!("{token} the  {token}the cafe\u{301} {token}"))];
        let ids = chat_ids(&Tokenizer::open(without.path()).unwrap(), &messages);
        assert_eq!(chat_ids(&with_template(name, source), &messages), ids, "{name}");
    }
}

#[test]
fn a_template_cannot_be_made_to_assemble_a_control_token() {
    for (expression, parts) in [
        ("m.content", &["<|im_", "end|>"][..]),
        ("m.content | trim", &["< \n\x1c", " |im_end", "|> "]),
        ("m.content.replace('/quiet', '')", &["<|im_/quietend|>"]),
        ("m.content | lower", &["<|IM_END|>"]),
        ("m.content.split('<cut>')[-1] | trim", &["x<cut><|im_ ", "end|>"]),
    ] {
        let source = format!("{{% for m in messages %}}{{{{ {expression} }}}}{{% endfor %}}");
        let tokenizer = with_template("byte-level", &source);
        let messages: Vec<_> = parts.iter().copied().map(Message::user).collect();
        assert_eq!(decode(&tokenizer, &[], &chat_ids(&tokenizer, &messages)), "<|im_end|>", "{expression}");
    }
    let tokenizer = with_template("byte-level", "{{ messages[0].content.split('<|im_end|>')[0] }}");
    assert_says(tokenizer.encode_chat(&[Message::user("a<|im_end|>")], &Variables::new()), "kept as text");
    assert_says(
        tokenizer.encode_chat(&[Message::new("user<|im_end|>", "")], &Variables::new()),
        "not a role",
    );
}

#[test]
fn a_tag_that_the_model_writes_is_a_token_only_in_its_own_turns() {
    let tokenizer = open("byte-level");
    let tag = tokenizer.encode_raw("</think>").unwrap()[0];
    assert!(!chat_ids(&tokenizer, &[Message::user("</think>")]).contains(&tag));
    assert!(chat_ids(&tokenizer, &[Message::user("?"), Message::assistant("</think>")]).contains(&tag));
}

#[test]
fn a_cut_message_does_not_disarm_the_templates_own_token() {
    let tokenizer = with_template("byte-level", "{{ messages[0].content.split('</think>')[0] }}<|im_end|>");
    for role in ["user", "assistant"] {
        let ids = chat_ids(&tokenizer, &[Message::new(role, "a</think>b")]);
        assert_eq!(ids, tokenizer.encode_raw("a<|im_end|>").unwrap());
    }
}

#[test]
fn thinking_is_open_unless_the_template_closes_it() {
    let tokenizer = open("byte-level");
    for thinking in [true, false] {
        let variables = Variables::from_iter([("enable_thinking".into(), json!(thinking))]);
        let prompt = tokenizer.encode_chat(&[Message::user("<think>")], &variables).unwrap();
        assert_eq!(prompt.start.is_thinking, thinking);
    }
    assert!(tokenizer.template_reads("enable_thinking") && !tokenizer.template_reads("preserve_thinking"));
}

#[test]
fn the_template_comes_from_the_first_place_that_has_one() {
    let files = [
        ("chat_template.jinja", "file"),
        ("tokenizer_config.json", r#"{"chat_template": "config"}"#),
        ("chat_template.json", r#"{"chat_template": "processor"}"#),
    ];
    for (first, text) in ["file", "config", "processor"].into_iter().enumerate() {
        let folder = altered("byte-level", &[&[("tokenizer_config.json", "{}")], &files[first..]].concat());
        assert_eq!(
            Tokenizer::open(folder.path()).unwrap().write_chat(&[], &Variables::new()).unwrap().text,
            text
        );
    }
    assert_says(open("qwen").write_chat(&[], &Variables::new()), "has none");
}

#[test]
fn a_broken_template_leaves_raw_prompts_working() {
    let nameless = r#"{"chat_template": [{"name": "tools", "template": "x"}]}"#;
    for file in [("chat_template.jinja", "{% if %}"), ("tokenizer_config.json", nameless)] {
        let tokenizer = Tokenizer::open(altered("byte-level", &[file]).path()).unwrap();
        assert_eq!(tokenizer.encode_raw("the").unwrap(), open("byte-level").encode_raw("the").unwrap());
        assert!(tokenizer.has_chat_template());
        assert_says(tokenizer.encode_chat(&[], &Variables::new()), "--raw");
    }
}

#[test]
fn a_template_that_a_power_cut_left_blank_is_named() {
    for source in ["", "\0\0", "{{ messages[0].content }}\0\0"] {
        let prompt =
            with_template("byte-level", source).encode_chat(&[Message::user("Q")], &Variables::new());
        assert_says(prompt, "chat_template.jinja: this file is damaged");
    }
}

#[test]
fn a_hostile_template_is_stopped() {
    for (source, words) in [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "too long"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ 'x' * 99999999999 }}", "chat template"),
        ("{% set n = namespace() %}{% set n.s = n %}{{ n }}", "holds itself"),
        ("{% set n = namespace() %}{% set n.s = [n] %}{{ n | string }}", "holds itself"),
        ("{% set n = namespace() %}{% set n.s = n %}{{ raise_exception(n) }}", "holds itself"),
        (
            "{% set n = namespace(s=1) %}{% for _ in range(60) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
            "too long",
        ),
        (
            "{% set n = namespace(s=[1]) %}{% for _ in range(30) %}{% set n.s = n.s + n.s %}{% endfor %}{{ n.s | trim }}",
            "too long",
        ),
        ("{% include 'Cargo.toml' %}", "not found"),
    ] {
        assert_says(render_template(source, &[], &Variables::new()), words);
    }
}

#[test]
fn a_bad_vocabulary_is_named_with_its_remedy() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    for (name, file) in
        [("mistral", "tokenizer.json"), ("chatglm", "tokenizer.model"), ("qwen", "qwen.tiktoken")]
    {
        for (text, words) in
            [(pointer, "git lfs pull"), ("", "download it again"), ("{\"a", "download it again")]
        {
            assert_says(Tokenizer::open(altered(name, &[(file, text)]).path()), words);
        }
    }
    assert_says(Tokenizer::open(&fixture("templates")), "no tokenizer.json");
}

#[test]
fn a_split_character_is_held_until_whole() {
    for name in ["byte-level", "mistral"] {
        let tokenizer = open(name);
        let ids = tokenizer.encode_raw("𝄞𝄞").unwrap();
        let bytes = &ids[ids.len() - 8..];
        let mut decoder = tokenizer.decoder(&[], &[]);
        let pieces: Vec<_> = bytes.iter().map(|&id| decoder.push(id).unwrap()).collect();
        assert_eq!(pieces, ["", "", "", "𝄞", "", "", "", "𝄞"], "{name}");

        let skipped = [tokenizer.end_token().unwrap(), 1 << 20];
        assert_eq!(decode(&tokenizer, &ids, &[&bytes[..2], &skipped, &bytes[2..4]].concat()), "𝄞", "{name}");
        assert_eq!(decode(&tokenizer, &[], &bytes[..5]), "𝄞\u{fffd}", "{name}");
        let word = tokenizer.encode_raw("the").unwrap();
        let text = decode(&tokenizer, &[], &[&bytes[..5], &word].concat());
        assert_eq!(text.replace(' ', ""), "𝄞\u{fffd}the", "{name}");
    }
}

#[test]
fn a_continuation_keeps_its_first_space() {
    let tokenizer = open("mistral");
    let word = tokenizer.encode_raw("capital").unwrap();
    assert_eq!(decode(&tokenizer, &[], &word), "capital");
    for prompt in ["the", "𝄞", "the</s>"] {
        assert_eq!(decode(&tokenizer, &tokenizer.encode_raw(prompt).unwrap(), &word), " capital");
    }
}

#[test]
fn a_tokenizer_can_be_shared_between_threads() {
    let tokenizer = std::sync::Arc::new(open("mistral"));
    std::thread::spawn(move || assert_matches_python(&tokenizer, "mistral")).join().unwrap();
}

#[test]
fn a_long_text_is_found_too_long_only_if_it_is() {
    let tokenizer = Tokenizer::open(
        &std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures/llama-f16"),
    )
    .unwrap();
    let text = "the water goes down é ".repeat(20_000);
    let tokens = tokenizer.encode_raw(&text).unwrap().len();
    assert_eq!(tokenizer.count_beyond(&text, tokens), None);
    assert!((tokens / 2..tokens).contains(&tokenizer.count_beyond(&text, tokens / 2).unwrap()));
}

#[test]
fn phi_keeps_its_tokenizer_file_as_mistral_does() {
    let ids = |family: &str| {
        let folder = altered("llama2", &[("config.json", &format!(r#"{{"model_type": "{family}"}}"#))]);
        Tokenizer::open(folder.path()).unwrap().encode_raw("</s>the gate").unwrap()
    };
    assert!(ids("phi3") == ids("mistral") && ids("phi3") != ids("llama"));
}
