//! Where an answer ends and what it consists of, on a model that recites.

use serde_json::{Value, json};

use crate::{
    server::{CHAT, Server},
    support::*,
};

/// The pieces of the scripted fixture's usual answer, each of them one token.
const SCRIPT: [&str; 4] = ["<think>\nLet me", " look.\n</th", "ink>\n\nIt is", " 3 metres."];

/// A model that answers with these four tokens. Those that start with `!` are special.
pub fn reciting(pieces: [&str; 4]) -> Scratch {
    let model = Scratch::of("../scripted");
    let mut tokenizer: Value = serde_json::from_slice(&model.read("tokenizer.json")).unwrap();
    for token in tokenizer["added_tokens"].as_array_mut().unwrap() {
        if let Some(place) = SCRIPT.iter().position(|&piece| token["content"] == piece) {
            token["content"] = pieces[place].trim_start_matches('!').into();
            token["special"] = pieces[place].starts_with('!').into();
        }
    }
    model.write("tokenizer.json", tokenizer.to_string());
    model
}

/// So that the template is taken for that of a family with these words in it.
fn mention(model: &Scratch, words: &str) {
    let template = String::from_utf8(model.read("chat_template.jinja")).unwrap();
    model.write("chat_template.jinja", format!("{{#- {words} -#}}{template}"));
}

fn choice(server: &Server, mut body: Value) -> Value {
    body["messages"] = json!([{"role": "user", "content": "How high?"}]);
    server.post(CHAT, body).json()["choices"][0].clone()
}

fn answer(model: &Scratch, flags: &[&str]) -> Value {
    let report = run(model.path(), &["--json", "-p", "Hi", "-n", "9"]).args(flags).finish().json();
    json!([report["text"], report["finish_reason"]])
}

#[test]
fn an_answer_ends_at_a_token_that_only_the_tokenizer_or_the_template_names() {
    let model = reciting(["One", " two", " three", " four"]);
    for file in ["config.json", "generation_config.json"] {
        model.set(file, "eos_token_id", 0.into());
    }
    let length = |flags: &[&str]| {
        ids(&run(model.path(), &["--json", "-n", "9"]).args(flags).finish().json()["token_ids"]).len()
    };
    assert_eq!(length(&["--raw", "-p", "<|thinking|>"]), 4);
    model.set("tokenizer_config.json", "eos_token", "<|plain|>".into());
    assert_eq!((length(&["-p", "Hi"]), length(&["-p", "Hi", "--ignore-eos"])), (4, 9));
}

#[test]
fn a_stop_string_may_be_or_hold_a_special_token() {
    let model = reciting(["One\n", "!<|eot|>", "user:", " four"]);
    assert_eq!(answer(&model, &["--stop", "<|eot|>"]), json!(["One\n", "stop"]));
    assert_eq!(answer(&model, &["--stop", "\n<|eot|>user"]), json!(["One", "stop"]));
    assert_eq!(answer(&model, &["--stop", "<|eot|>tool"]), json!(["One\nuser: four", "stop"]));
    let server = Server::start(model.path(), &[]);
    let tools = json!([{"type": "function", "function": {"name": "level"}}]);
    assert_eq!(
        choice(&server, json!({"stop": "\n<|eot|>user", "tools": tools}))["message"]["content"],
        "One"
    );
}

#[test]
fn special_tags_part_the_answer_and_stop_strings_apply_to_its_content() {
    let model = reciting(["!<think>", "Is it the END?\n", "!</think>", "\n\nNot yet. END now."]);
    let server = Server::start(model.path(), &[]);
    let message =
        |content| json!({"role": "assistant", "content": content, "reasoning_content": "Is it the END?"});
    assert_eq!(choice(&server, json!({"stop": ["END"]}))["message"], message("Not yet. "));
    assert_eq!(choice(&server, json!({"stop": ["\n"]}))["message"], message("Not yet. END now."));
    assert_eq!(answer(&model, &[])[0], "<think>Is it the END?\n</think>\n\nNot yet. END now.");
}

#[test]
fn calls_whose_marks_are_special_tokens_are_calls() {
    let tools = json!([{"type": "function", "function": {"name": "level"}}]);
    for (family, pieces, count) in [
        (
            "<tool_call>",
            ["!<tool_call>", r#"{"name": "level", "#, r#""arguments": {"a": 1}}"#, "!</tool_call>"],
            1,
        ),
        ("[TOOL_CALLS]", ["![TOOL_CALLS]", "level", "![ARGS]", r#"{"a": 1}"#], 1),
        ("[gMASK]", ["level\n{\"a\": 1}", "!<|assistant|>", "level\n{\"a\":1}", "!<|observation|>"], 2),
    ] {
        let model = reciting(pieces);
        mention(&model, family);
        let choice = choice(&Server::start(model.path(), &[]), json!({"tools": tools, "stop": ["1"]}));
        let calls = choice["message"]["tool_calls"].as_array().unwrap_or_else(|| panic!("{choice}"));
        assert_eq!((&choice["finish_reason"], calls.len()), (&json!("tool_calls"), count));
        assert_eq!(calls[count - 1]["function"], json!({"name": "level", "arguments": "{\"a\":1}"}));
        assert!(choice["message"]["content"].is_null());
    }
}

#[test]
fn a_final_message_is_continued_on_request() {
    let server = Server::start(&fixture(SMALL), &["--temp", "0", "-n", "6", "--ignore-eos"]);
    let messages =
        json!([{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Since the"}]);
    let body = json!({"messages": messages, "continue_final_message": true, "add_generation_prompt": false});
    let continued = server.post(CHAT, body).json();
    let opened = run(&fixture(SMALL), &["--json", "-n", "0", "-p", "Why?"]).finish().json();
    let begun = run(&fixture(SMALL), &["--json", "-n", "0", "--raw", "-p", "Since the"]).finish().json();
    let expected = ids(&opened["prompt_ids"]).len() + ids(&begun["prompt_ids"]).len();
    assert_eq!(continued["usage"]["prompt_tokens"], expected);
    assert!(
        server.post(CHAT, json!({"messages": messages})).json()["usage"]["prompt_tokens"].as_u64().unwrap()
            > expected as u64
    );
    let both = json!({"messages": messages, "continue_final_message": true, "add_generation_prompt": true});
    server.post(CHAT, both).assert_refused(400, "add_generation_prompt");
}

#[test]
fn a_run_tells_thinking_from_content_and_can_leave_it_out() {
    let model = test_data("scripted");
    let parts = |flags: &[&str]| {
        let report = run(&model, &["--json", "-p", "Hi"]).args(flags).finish().json();
        json!([report["text"], report["reasoning_content"], report["content"]])
    };
    assert_eq!(parts(&[]), json!([SCRIPT.concat(), "Let me look.", "It is 3 metres."]));
    assert_eq!(parts(&["--hide-thinking"]), json!(["It is 3 metres.", null, "It is 3 metres."]));
    assert_eq!(parts(&["--stop", "."]), json!(["<think>\nLet me look", "Let me look", ""]));
    assert_eq!(parts(&["--no-think"]), json!(["The gate is open.", null, "The gate is open."]));
    assert_eq!(run(&model, &["-p", "Hi"]).finish().stdout, SCRIPT.concat() + "\n");
    assert_eq!(run(&model, &["-p", "Hi", "--hide-thinking"]).finish().stdout, "It is 3 metres.\n");
}
