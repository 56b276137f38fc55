//! Conversations through templates with each family's habits.

use std::fs;

use serde_json::{Value, json};

use super::{tests::*, *};
use crate::{error::Result, random::Random};

const WITH_TOOLS: [&str; 7] = [
    "json-in-tags",
    "parameters",
    "keys-and-values",
    "one-bare-call",
    "bracketed-list",
    "bracketed-names",
    "metadata",
];

fn family(name: &str) -> Tokenizer {
    with_template(
        "byte-level",
        &fs::read_to_string(fixture("families").join(format!("{name}.jinja"))).unwrap(),
    )
}

fn try_write(tokenizer: &Tokenizer, messages: Value, variables: Value) -> Result<String> {
    let messages: Vec<Message> = serde_json::from_value(messages).unwrap();
    let variables = variables.as_object().unwrap();
    tokenizer.encode_chat(&messages, variables)?;
    Ok(tokenizer.write_chat(&messages, variables)?.text)
}

fn write(name: &str, messages: Value) -> String {
    try_write(&family(name), messages, json!({})).unwrap()
}

fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn calling(calls: &[ToolCall]) -> Value {
    let calls = calls.iter().enumerate().map(|(index, call)| {
        json!({"id": format!("call_{index}"), "function": {"name": call.name, "arguments": call.arguments}})
    });
    json!({"role": "assistant", "content": "", "tool_calls": Value::from_iter(calls)})
}

/// A question, two calls, and their results in the other order.
fn two_calls() -> Value {
    let call = |name: &str| ToolCall {
        name: name.into(),
        arguments: Variables::from_iter([("a".into(), 1.into())]),
    };
    let result = |id, text| json!({"role": "tool", "tool_call_id": id, "content": text});
    json!([
        say("user", "Q"),
        calling(&[call("up"), call("down")]),
        result("call_1", "LOW"),
        result("call_0", "HIGH")
    ])
}

#[test]
fn no_message_vanishes_from_any_family_s_prompt() {
    let mut messages = two_calls();
    let list = messages.as_array_mut().unwrap();
    list.splice(..0, [say("system", "FIRST"), say("system", "SECOND")]);
    list.extend([say("assistant", "DONE"), say("system", "THIRD"), say("user", "MORE")]);
    for name in WITH_TOOLS.into_iter().chain(["plain"]) {
        let text = write(name, messages.clone());
        for words in ["FIRST", "SECOND", "THIRD", "Q", "up", "down", "LOW", "HIGH", "DONE", "MORE"] {
            assert_eq!(text.matches(words).count(), 1, "{name} and {words}: {text}");
        }
    }
    let lost = try_write(&family("plain"), json!([say("user", "a"), say("critic", "b")]), json!({}));
    assert_says(lost, "leaves out a message in the role \"critic\"");
}

#[test]
fn an_empty_result_does_not_vanish() {
    let messages = json!([say("user", "Q"), say("tool", "")]);
    let skipping =
        "{% for turn in messages if turn.content %}{{ turn.role }}:{{ turn.content }}|{% endfor %}";
    let written = try_write(&with_template("byte-level", skipping), messages.clone(), json!({}));
    assert_eq!(written.unwrap(), "user:Q|tool: |");
    assert!(write("metadata", messages.clone()).contains("<|observation|>\n<|assistant|>"));
    assert!(write("plain", messages).contains("<tool_response>"));
}

#[test]
fn a_conversation_is_recast_only_as_far_as_its_template_needs() {
    let systems = json!([say("system", "A"), say("system", "B"), say("user", "Q")]);
    assert!(
        write("parameters", systems.clone())
            .starts_with("<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user")
    );
    assert_eq!(write("json-in-tags", systems.clone()).matches("system").count(), 2);
    assert_eq!(write("bracketed-list", systems), "[INST]A\n\nB\n\nQ[/INST]");
    assert_eq!(
        write("one-bare-call", two_calls()).replace("<|im_start|>", "").replace("<|im_end|>", "|"),
        "user\nQ|assistant\n{\"name\": \"up\", \"parameters\": {\"a\": 1}}|tool\nHIGH|\
         assistant\n{\"name\": \"down\", \"parameters\": {\"a\": 1}}|tool\nLOW|assistant\n"
    );
    assert_eq!(
        write("metadata", two_calls()),
        "[gMASK]<|user|>\nQ<|assistant|>up\n{\"a\": 1}<|assistant|>down\n{\"a\": 1}\
         <|observation|>\nLOW<|observation|>\nHIGH<|assistant|>"
    );
}

#[test]
fn calls_that_a_template_writes_parse_back_to_themselves() {
    let properties =
        json!({"text": {"type": "string"}, "count": {"type": "integer"}, "nested": {"type": "object"}});
    let tools = ["level", "level_2", "get-tide"]
        .map(|name| json!({"function": {"name": name, "parameters": {"properties": properties}}}));
    let fragments = [
        "7",
        "null",
        "\n",
        " ",
        "\"",
        "\\",
        "水",
        "}",
        "]",
        ";",
        "</tool_call>",
        "<tool_call>",
        "</parameter>.",
        "</arg_value>.",
        "[TOOL_CALLS]",
        "</think>",
    ];
    for name in WITH_TOOLS {
        let tokenizer = family(name);
        let variables = json!({"tools": tools});
        let prompt = try_write(&tokenizer, json!([say("user", "Q")]), variables.clone()).unwrap();
        for seed in 0..60 {
            let mut random = Random::new(seed);
            let mut pick = |count: usize| random.below(count as u32) as usize;
            let count = if name == "one-bare-call" { 1 } else { 1 + pick(3) };
            let calls = Vec::from_iter((0..count).map(|_| {
                let text = String::from_iter((0..pick(5)).map(|_| fragments[pick(fragments.len())]));
                let all = [
                    ("text", json!(text)),
                    ("count", json!(pick(9))),
                    ("nested", json!({"list": [text, null]})),
                ];
                ToolCall {
                    name: tools[pick(tools.len())]["function"]["name"].as_str().unwrap().into(),
                    arguments: all
                        .into_iter()
                        .filter(|_| pick(4) > 0)
                        .map(|(key, value)| (key.into(), value))
                        .collect(),
                }
            }));
            let messages: Vec<Message> =
                serde_json::from_value(json!([say("user", "Q"), calling(&calls)])).unwrap();
            let mut variables = variables.as_object().unwrap().clone();
            variables.insert("add_generation_prompt".into(), false.into());
            let text = tokenizer.write_chat(&messages, &variables).unwrap().text;
            let answer = text
                .strip_prefix(&prompt)
                .unwrap()
                .trim_end()
                .trim_end_matches("<|im_end|>")
                .trim_end_matches("</s>");

            let mut reader =
                ReplyReader::new(tokenizer.reply_format(true), ReplyStart::default(), tools.to_vec());
            let mut reply = Reply::default();
            [reader.push(answer), reader.finish(Ending::Whole)]
                .concat()
                .iter()
                .for_each(|piece| reply.add(piece));
            assert_eq!(reply, Reply { calls, ..Reply::default() }, "{name}: {answer}");
        }
    }
}

#[test]
fn the_last_message_is_continued_only_on_request() {
    let begun = |name, text, continues| {
        try_write(
            &family(name),
            json!([say("user", "Q"), say("assistant", text)]),
            json!({CONTINUE: continues}),
        )
        .unwrap()
    };
    assert!(begun("json-in-tags", "It is ", true).ends_with("Q<|im_end|>\n<|im_start|>assistant\nIt is "));
    assert!(begun("parameters", "It is ", true).ends_with("assistant\nIt is"), "this template trims");
    assert!(begun("json-in-tags", "It is", false).ends_with("It is<|im_end|>\n<|im_start|>assistant\n"));
    let until_the_calls = two_calls().as_array().unwrap()[..2].into();
    assert_says(
        try_write(&family("parameters"), until_the_calls, json!({CONTINUE: true})),
        "ends in a tool call",
    );
    let variables = Variables::from_iter([(CONTINUE.into(), true.into())]);
    for (text, is_thinking) in [("<think>So", true), ("<think>So</think>It", false), ("It", false)] {
        let prompt =
            family("json-in-tags").encode_chat(&[Message::user("Q"), Message::assistant(text)], &variables);
        assert_eq!(prompt.unwrap().start, ReplyStart { is_thinking, is_continued: true });
    }
}

#[test]
fn thinking_and_parts_reach_a_template_as_in_transformers_and_vllm() {
    for field in ["reasoning_content", "reasoning", "thinking"] {
        let answer = json!({"role": "assistant", "content": "A", field: "R"});
        assert!(write("parameters", json!([say("user", "Q"), answer])).contains("<think>R</think>A"));
    }
    let parted = [Message { part_starts: vec![1], ..Message::user("ab") }];
    for (name, joined) in [("parameters", "user\nab<"), ("json-in-tags", "user\na\nb<")] {
        assert!(family(name).write_chat(&parted, &Variables::new()).unwrap().text.contains(joined), "{name}");
    }
}

#[test]
fn tools_get_the_template_that_is_named_for_them() {
    let with_tools = "tools {{ tools | length }} {{ messages[0].content }}";
    let usual = "usual {{ messages[0].content }}";
    let list = json!([{"name": "default", "template": usual}, {"name": "tool_use", "template": with_tools}]);
    let listed =
        altered("byte-level", &[("tokenizer_config.json", &json!({"chat_template": list}).to_string())]);
    let in_files = altered("byte-level", &[("chat_template.jinja", usual)]);
    fs::create_dir(in_files.path().join("additional_chat_templates")).unwrap();
    fs::write(in_files.path().join("additional_chat_templates/tool_use.jinja"), with_tools).unwrap();
    for folder in [listed, in_files] {
        let tokenizer = Tokenizer::open(folder.path()).unwrap();
        let ask = |variables| try_write(&tokenizer, json!([say("user", "Q")]), variables).unwrap();
        assert!(tokenizer.takes_tools());
        assert_eq!([ask(json!({})), ask(json!({"tools": [{}]}))], ["usual Q", "tools 1 Q"]);
    }
}

#[test]
fn a_raw_prompt_gets_one_start_token() {
    let tokenizer = open("mistral");
    let start = tokenizer.encode_raw("").unwrap();
    assert_eq!(
        tokenizer.encode_prompt("<s>the").unwrap(),
        tokenizer.encode_raw("<s>the").unwrap()[start.len()..]
    );
    assert_eq!(tokenizer.encode_prompt("the<s>").unwrap(), tokenizer.encode_raw("the<s>").unwrap());
    assert_eq!((start.len(), tokenizer.encode_prompt("<s>").unwrap()), (1, start));
}

#[test]
fn much_text_that_the_template_does_not_use_is_refused() {
    let answer = json!({"role": "assistant", "content": "A", "reasoning_content": "<".repeat(5 << 20)});
    assert_says(try_write(&family("plain"), json!([answer]), json!({})), "does not use");
    let answer = json!({"role": "assistant", "content": "A", "reasoning": "a".repeat(3 << 19)});
    assert!(try_write(&family("plain"), json!([answer]), json!({})).unwrap().contains('A'));
}

#[test]
fn harmony_gets_one_call_and_one_text_in_a_turn() {
    let mut messages = two_calls();
    messages[1]["content"] = "Wait.".into();
    messages[1]["reasoning_content"] = "Hm.".into();
    let text = write("harmony", messages);
    let parts = ["Hm.\n\nWait.<|end|>", "to=functions.up", "HIGH", "to=functions.down", "LOW"];
    assert!(parts.map(|part| text.find(part).expect(&text)).is_sorted(), "{text}");
}

#[test]
fn kimi_s_calls_are_named_by_their_ids() {
    let text = write("named-ids", two_calls());
    assert!(text.contains("LOW for functions.down:1, not functions.up:0"), "{text}");
}
