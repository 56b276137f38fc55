use serde_json::{Value, json};

use super::*;
use crate::random::Random;

const QWEN: &str = "<tool_call>";
const MISTRAL: &str = "[TOOL_CALLS]";
const GLM: &str = "[gMASK]";
const HARMONY: &str = "<|channel|><|return|>";
const GEMMA: &str = "<|tool_call>";
const KIMI: &str = "<|tool_calls_section_begin|>";
const DEEPSEEK: &str = "<｜tool▁calls▁begin｜>";
const PHI: &str = "<|/tool|>";
const CALL: &str = r#"{"name": "level", "arguments": {"zip": "07"}}"#;
const FUNCTION: &str = "<function=level>\n<parameter=zip>\n07\n</parameter>\n</function>";

fn tools() -> Vec<Value> {
    let properties = json!({
        "zip": {"type": "string"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "gate": {"$ref": "#/$defs/Gate"},
        "gates": {"allOf": [{"$ref": "#/$defs/Loop"}]},
        "count": {"enum": [7, 8]},
    });
    let definitions =
        json!({"Gate": {"enum": ["7", "8"]}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"const": "1"}]}});
    vec![
        json!({"function": {"name": "level", "parameters": {"properties": properties, "$defs": definitions}}}),
    ]
}

struct Reading {
    /// Something that the family's template has in it.
    template: &'static str,
    start: ReplyStart,
    tools: Vec<Value>,
    ending: Ending,
}

impl Reading {
    fn of(template: &'static str) -> Self {
        Self { template, start: ReplyStart::default(), tools: tools(), ending: Ending::Whole }
    }

    fn in_thinking(self) -> Self {
        Self { start: ReplyStart { is_thinking: true, is_continued: false }, ..self }
    }

    fn cut(&self, text: &str, mut next_length: impl FnMut() -> usize) -> Reply {
        let mut reader = ReplyReader::new(ReplyFormat::of(self.template), self.start, self.tools.clone());
        let mut characters = text.chars().peekable();
        let mut pieces = Vec::new();
        while characters.peek().is_some() {
            pieces.extend(reader.push(&String::from_iter(characters.by_ref().take(next_length()))));
        }
        pieces.extend(reader.finish(self.ending));
        assert_eq!(String::from_iter(pieces.iter().map(Piece::text)), text, "no text is lost");
        let mut reply = Reply::default();
        pieces.iter().for_each(|piece| reply.add(piece));
        reply
    }

    /// The thinking, the content and the calls, which must be the same however the text is cut.
    #[track_caller]
    fn read(&self, text: &str) -> Value {
        let whole = self.cut(text, || usize::MAX);
        let mut random = Random::new(text.len() as u64);
        assert_eq!(self.cut(text, || 1), whole, "{text:?}");
        assert_eq!(self.cut(text, || 1 + random.below(9) as usize), whole, "{text:?}");
        let calls = Value::from_iter(whole.calls.into_iter().map(|call| json!([call.name, call.arguments])));
        json!([whole.thinking, whole.content, calls])
    }
}

fn calls(count: usize) -> Value {
    vec![json!(["level", {"zip": "07"}]); count].into()
}

#[test]
fn thinking_is_parted_from_content() {
    let plain = Reading { tools: Vec::new(), ..Reading::of(QWEN) };
    assert_eq!(plain.read("\n<think>\na < 水\n</think>\n\nb \n"), json!(["a < 水", "b \n", []]));
    let opened = Reading::of(QWEN).in_thinking();
    assert_eq!(opened.read("a\n</think>\n\nb</think>"), json!(["a", "b</think>", []]));
    assert_eq!(opened.read("cut off </thi"), json!(["cut off </thi", "", []]));
    assert_eq!(Reading::of("[THINK]").read("[THINK]a[/THINK]b"), json!(["a", "b", []]));
    let continued =
        |is_thinking| Reading { start: ReplyStart { is_thinking, is_continued: true }, ..Reading::of(QWEN) };
    assert_eq!(continued(true).read(" on</think> b"), json!([" on", "b", []]));
    assert_eq!(continued(false).read(" <think>a"), json!(["", " <think>a", []]));
}

#[test]
fn what_is_no_call_stays_as_it_was_written() {
    let unknown = |text: &str| text.replace("level", "other");
    for (template, text) in [
        (QWEN, " <thin ice> <think>a</think> ".into()),
        (QWEN, "a \n<tool_call>{\"name\": 1}</tool_call> b".into()),
        (QWEN, "a\n<tool_call>\n{\"name\": \"level\"".into()),
        (QWEN, "{\"name\": \"Ada\", \"parameters\": {}}".into()),
        (QWEN, format!("{CALL} is how a call looks")),
        (QWEN, format!("Write {CALL}")),
        (QWEN, "{ no JSON".into()),
        (QWEN, "  ".into()),
        (QWEN, "put it in <tool_call>tags</tool_call>".into()),
        (QWEN, unknown(FUNCTION)),
        (QWEN, unknown(&format!("<tool_call>{CALL}"))),
        (QWEN, format!("[TOOL_CALLS][{CALL}]")),
        (MISTRAL, "[TOOL_CALLS][]".into()),
        (GLM, "\nThe level\n{\"zip\": \"07\"}".into()),
        (GLM, "\nlevel {\"zip\": \"07\"}\nlevels\n{}".into()),
    ] {
        assert_eq!(Reading::of(template).read(&text), json!(["", text, []]));
    }
    let call = format!("<tool_call>{CALL}</tool_call>");
    assert_eq!(Reading { tools: Vec::new(), ..Reading::of(QWEN) }.read(&call), json!(["", call, []]));
    let cut_short = "<tool_call>level\n<arg_key>zip</arg_key>\n<arg_value>07</arg_value>\n";
    assert_eq!(
        Reading { ending: Ending::Cut, ..Reading::of(QWEN) }.read(cut_short),
        json!(["", cut_short, []])
    );
    assert_eq!(Reading::of(QWEN).read(cut_short), json!(["", "", calls(1)]));
}

#[test]
fn each_family_s_calls_are_read() {
    let arguments = r#"{"zip": "07"}"#;
    let llama = CALL.replace("arguments", "parameters");
    let keyed = "<tool_call>level\n<arg_key>zip</arg_key>\n<arg_value>07</arg_value>\n</tool_call>";
    let kimi = format!(
        "<|tool_call_begin|>functions.level:0<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    );
    let deepseek = [
        format!("level<｜tool▁sep｜>{arguments}"),
        format!("function<｜tool▁sep｜>level\n```json\n{arguments}\n```"),
    ]
    .map(|call| format!("<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"));
    for (template, text, content) in [
        (QWEN, format!("Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n"), "Wait."),
        (QWEN, format!("<tool_call>\n{FUNCTION}\n</tool_call>\n{keyed}"), ""),
        (QWEN, format!("{llama}; {llama}"), ""),
        (QWEN, format!("Wait.<|python_tag|>{llama}\n{llama}"), "Wait."),
        (MISTRAL, format!("[TOOL_CALLS] [{CALL}, {CALL}]"), ""),
        (MISTRAL, format!("Wait.[TOOL_CALLS]level{arguments}[TOOL_CALLS]level[ARGS]{arguments}"), "Wait."),
        (MISTRAL, format!("[TOOL_CALLS]level[CALL_ID]a1b2c3d4e[ARGS]{arguments}").repeat(2), ""),
        (GEMMA, r#"<|tool_call>call:level{zip:<|"|>07<|"|>}<tool_call|>"#.repeat(2), ""),
        (PHI, format!("Wait.<|tool_call|>[{CALL}, {CALL}]<|/tool_call|>"), "Wait."),
        (KIMI, format!("Wait.{KIMI}{kimi}{kimi}<|tool_calls_section_end|>"), "Wait."),
        (DEEPSEEK, format!("{DEEPSEEK}{}\n{}<｜tool▁calls▁end｜>", deepseek[0], deepseek[1]), ""),
        (GLM, format!("level\n{arguments}<|assistant|>level\n{arguments}"), ""),
        (GLM, format!("Wait.\nlevel\n{arguments}\nlevel \n{arguments}"), "Wait."),
    ] {
        assert_eq!(Reading::of(template).read(&text), json!(["", content, calls(2)]), "{text}");
    }
    let unknown = Reading::of(QWEN).read("<tool_call>{\"name\": \"other\"}</tool_call>");
    assert_eq!(unknown, json!(["", "", [["other", {}]]]), "the client can tell the model so");
}

#[test]
fn harmony_s_headers_say_what_each_message_is() {
    let reading = Reading::of(HARMONY);
    let thought = "<|channel|>analysis<|message|>a < b<|end|><|start|>assistant";
    let answer = format!("{thought}<|channel|>final<|message|>It is 7.");
    assert_eq!(reading.read(&answer), json!(["a < b", "It is 7.", []]));
    assert_eq!(reading.read("<|channel|>final<|message|>to=me<|end|>"), json!(["", "to=me", []]));
    assert_eq!(reading.read("to=be or not"), json!(["", "to=be or not", []]));
    for header in [
        "<|channel|>commentary to=functions.level <|constrain|>json",
        "<|channel|>analysis to=functions.level<|constrain|>json",
        " to=functions.level<|channel|>commentary json",
    ] {
        let call = format!(r#"{header}<|message|>{{"zip": "07"}}"#);
        assert_eq!(reading.read(&call), json!(["", "", calls(1)]));
        let preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
        assert_eq!(reading.read(&format!("{thought}{call}")), json!(["a < b", "", calls(1)]));
        assert_eq!(reading.read(&format!("{thought}{preamble}{call}")), json!(["a < b", "Wait.", calls(1)]));
    }
    let cut = "<|channel|>commentary to=functions.level<|message|>{\"zip";
    assert_eq!(reading.read(cut), json!(["", "{\"zip", []]));
}

#[test]
fn gemma_s_thinking_and_nested_arguments_are_read() {
    let reading = Reading::of(GEMMA);
    assert_eq!(reading.read("<|channel>thought\nhm\n<channel|>b"), json!(["hm", "b", []]));
    let call =
        |arguments: &str| format!("<|tool_call>call:level{}<tool_call|>", arguments.replace('\'', "<|\"|>"));
    let arguments = json!({"a": [1.5, true, null, {"b c": "}, \"\\"}], "d": {}});
    let read = reading.read(&call("{a:[1.5,true,None,{'b c':'}, \"\\'}],d:{}}"));
    assert_eq!(read, json!(["", "", [["level", arguments]]]));
    for broken in [call("{zip:words}"), call(&format!("{{a:{}", "[".repeat(100)))] {
        assert_eq!(reading.read(&broken), json!(["", broken, []]));
    }
}

#[test]
fn a_call_with_a_tag_missing_or_misplaced_counts_if_it_names_an_offered_tool() {
    let reading = Reading::of(QWEN);
    for text in [
        FUNCTION.into(),
        format!("{FUNCTION}\n</tool_call>"),
        format!("<tool_call>\n{FUNCTION}"),
        format!("<tool_call>{CALL}\n"),
        format!("{CALL}\n</tool_call>"),
    ] {
        assert_eq!(reading.read(&text), json!(["", "", calls(1)]), "{text}");
    }
    let tags = "a</tool_call></parameter></arg_value>b";
    for body in [CALL, FUNCTION, "level<arg_key>zip</arg_key><arg_value>07</arg_value>"] {
        let text = format!("<tool_call>{}</tool_call>", body.replace("07", tags));
        assert_eq!(reading.read(&text), json!(["", "", [["level", {"zip": tags}]]]));
    }
}

#[test]
fn no_argument_or_call_swallows_the_next_for_want_of_a_closing_tag() {
    let qwen = "<tool_call>\n<function=level>\n<parameter=zip>\n07\n</parameter>\n\
                <parameter=note>\nhi\n</parameter>\n</function>\n</tool_call>\n";
    let glm = "<tool_call>level<arg_key>zip</arg_key><arg_value>07</arg_value>\
               <arg_key>note</arg_key><arg_value>hi</arg_value></tool_call>\n";
    let call = json!(["level", {"zip": "07", "note": "hi"}]);
    for whole in [qwen.repeat(2), glm.repeat(2)] {
        for tag in ["</parameter>\n", "</function>\n", "</arg_value>", "</tool_call>"] {
            for (start, _) in whole.match_indices(tag) {
                let text = [&whole[..start], &whole[start + tag.len()..]].concat();
                assert_eq!(Reading::of(QWEN).read(&text), json!(["", "", [call, call]]), "{text}");
            }
        }
    }
    let quoted = "a\n<parameter=zip>\n<parameter=other>\n</function>\nb";
    let read = Reading::of(QWEN).read(&FUNCTION.replace("07", quoted));
    assert_eq!(read, json!(["", "", [["level", {"zip": quoted}]]]));
}

#[test]
fn content_on_both_sides_of_a_call_stays_apart() {
    let text = format!("Before.\n<tool_call>{CALL}</tool_call>\nAfter.");
    assert_eq!(Reading::of(QWEN).read(&text), json!(["", "Before.\nAfter.", calls(1)]));
}

#[test]
fn a_call_in_the_thinking_counts_unless_the_model_thinks_better_of_it() {
    let reading = Reading::of(QWEN).in_thinking();
    let call = format!("<tool_call>{CALL}</tool_call>");
    let draft = call.replace("07", "99");
    for (thinking, answer, content, count) in [
        (format!("hm\n{call}"), String::new(), "", 1),
        (format!("hm\n{call}\n{call}"), "\n</think>Wait.".into(), "Wait.", 2),
        (format!("{draft} No. {call} Yes."), "</think>".into(), "", 1),
        (format!("hm\n{call}"), format!("\n</think>\n{call}"), "", 1),
        (format!("Maybe {draft} No."), format!("</think>{call}"), "", 1),
        (format!("Maybe {draft} No."), "</think>It is 7.".into(), "It is 7.", 0),
    ] {
        assert_eq!(reading.read(&format!("{thinking}{answer}")), json!([thinking, content, calls(count)]));
    }
    let unknown = call.replace("level", "other");
    assert_eq!(reading.read(&format!("{unknown}</think>b")), json!([unknown, "b", []]));
}

#[test]
fn unquoted_arguments_get_the_types_of_their_schemas() {
    let values = [
        ("zip", "7", json!("7")),
        ("note", "null", json!(null)),
        ("gate", "7", json!("7")),
        ("gates", "1", json!("1")),
        ("count", "7", json!(7)),
        ("days", "7", json!(7)),
        ("tide", "True", json!(true)),
        ("text", " a\n\nb", json!(" a\n\nb")),
    ];
    let body = String::from_iter(
        values.iter().map(|(key, text, _)| format!("<parameter={key}>\n{text}\n</parameter>\n")),
    );
    let arguments = Value::from_iter(values.map(|(key, _, value)| (key, value)));
    let text = format!("<tool_call>\n<function=level>\n{body}</function>\n</tool_call>");
    assert_eq!(Reading::of(QWEN).read(&text), json!(["", "", [["level", arguments]]]));
}

#[test]
fn any_reply_parses_the_same_wherever_it_is_cut_and_loses_no_text() {
    #[rustfmt::skip]
    let fragments = [
        "<think>", "</think>", "<tool_call>", "</tool_call>", CALL, FUNCTION, "<function=level>", "</function>",
        "<parameter=zip>", "</parameter>", "<arg_key>zip</arg_key>", "<arg_value>", "</arg_value>", "[TOOL_CALLS]",
        "[ARGS]", "[CALL_ID]", "<|assistant|>", "<|python_tag|>", "level", "level\n", r#"{"zip": -1.5e3, "a": "\ud83d\ude00"}"#,
        "<|channel|>analysis", "<|channel|>", " to=functions.level", "<|message|>", "<|end|>", "<|start|>assistant",
        "<|tool_call>call:level{", "zip:", "<|\"|>", "<|channel>thought", "<channel|>",
        "{", "}", "[", "]", "\"", ";", "<", "\n", "\n\n", " ", "水", "words",
    ];
    let mut with_calls = 0;
    for seed in 0..12_000 {
        let mut random = Random::new(seed);
        let mut pick = |count: usize| random.below(count as u32) as usize;
        let reading = Reading {
            start: ReplyStart { is_thinking: pick(4) == 0, is_continued: pick(8) == 0 },
            tools: if pick(8) == 0 { Vec::new() } else { tools() },
            ending: [Ending::Cut, Ending::Whole][pick(2)],
            template: [QWEN, QWEN, MISTRAL, GLM, HARMONY, GEMMA][pick(6)],
        };
        let text = String::from_iter((0..pick(12)).map(|_| fragments[pick(fragments.len())]));
        with_calls += usize::from(reading.read(&text)[2] != json!([]));
    }
    assert!(with_calls > 300, "{with_calls}");
}
