use serde_json::{Value, json};

use super::*;
use crate::{
    random::Random,
    text::{Ending, Reply, ReplyReader, ReplyStart, reply::ReplyFormat, tests::with_template},
};

/// Something that each family's template has in it.
const TEMPLATES: [&str; 12] = [
    "<tool_call>",
    "<tool_call><function=",
    "<tool_call><arg_key>",
    "ipython",
    "[TOOL_CALLS]",
    "[TOOL_CALLS][ARGS]",
    "[gMASK]",
    "<|channel|><|return|>",
    "<|tool_call>",
    "<|tool_calls_section_begin|>",
    "<｜tool▁calls▁begin｜>",
    "<|/tool|>",
];

fn tools() -> Vec<Value> {
    let properties = json!({
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "gate": {"$ref": "#/$defs/Gate"},
        "days": {"type": "integer", "minimum": 2, "maximum": 4},
        "more": {"type": "array", "items": {"$ref": "#/$defs/Gate"}, "minItems": 1, "maxItems": 2},
    });
    let schema = json!({"properties": properties, "required": ["gate", "more"], "additionalProperties": false, "$defs": {"Gate": {"enum": ["7", "8"]}}});
    vec![
        json!({"function": {"name": "level", "strict": true, "parameters": schema}}),
        json!({"function": {"name": "stop"}}),
    ]
}

/// Follows `start` as far as it goes, and then draws at random until the grammar lets it end.
fn answer(template: &str, constraint: &Constraint, start: &str, seed: u64) -> Reply {
    let tokenizer = with_template("byte-level", "");
    let format = ReplyFormat::of(template);
    let end = tokenizer.end_token().unwrap();
    let lark = constraint.lark(&format, ReplyStart::default(), !start.is_empty(), &tools()).unwrap();
    let grammars = Grammars::new(&tokenizer, &[], &[end]).unwrap();
    let mut grammar = grammars.compile(lark.clone()).unwrap_or_else(|error| panic!("{error}\n{lark}"));
    let mut tokens = tokenizer.encode_piece(start).unwrap();
    tokens.iter().for_each(|&token| grammar.accept(token).unwrap_or_else(|error| panic!("{start}: {error}")));
    let mut random = Random::new(seed);
    while !grammar.is_complete() {
        let mut logits = Vec::from_iter((0..1024).map(|_| random.below(1 << 20) as f32));
        logits[end as usize] = f32::MAX;
        grammar.mask(&mut logits).unwrap();
        let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32;
        grammar.accept(best).unwrap();
        tokens.extend((best != end).then_some(best));
        assert!(tokens.len() < 600, "{lark}");
    }
    let text =
        String::from_utf8(tokens.iter().flat_map(|&token| tokenizer.token_bytes(token)).collect()).unwrap();
    let mut reader = ReplyReader::new(format.only_as_written(), ReplyStart::default(), tools());
    let mut reply = Reply::default();
    [reader.push(&text), reader.finish(Ending::Whole)].concat().iter().for_each(|piece| reply.add(piece));
    reply
}

#[track_caller]
fn assert_fits(reply: &Reply) {
    assert!(!reply.calls.is_empty(), "{reply:?}");
    for call in &reply.calls {
        let is_gate = |value: &Value| *value == "7" || *value == "8";
        let given = json!(call.arguments);
        let fits = match call.name.as_str() {
            "stop" => call.arguments.is_empty(),
            _ => {
                is_gate(&given["gate"])
                    && given["more"]
                        .as_array()
                        .is_some_and(|more| (1..=2).contains(&more.len()) && more.iter().all(is_gate))
                    && given.get("days").is_none_or(|days| (2..=4).contains(&days.as_u64().unwrap()))
                    && (given["note"].is_null() || given["note"].as_str().unwrap().chars().count() <= 3)
            }
        };
        assert!(fits, "{reply:?}");
    }
}

#[test]
fn a_forced_call_is_read_back_and_fits_its_schema_in_every_family() {
    for template in TEMPLATES {
        for seed in 0..6 {
            let required = Constraint {
                calls: Calls::Required,
                allows_one_call_only: seed > 1,
                ..Constraint::default()
            };
            let reply = answer(template, &required, "", seed);
            assert_fits(&reply);
            assert_eq!(reply.content, "", "{template}");
            let named =
                answer(template, &Constraint { calls: Calls::Named("level".into()), ..required }, "", seed);
            assert_fits(&named);
            assert_eq!(Vec::from_iter(named.calls.iter().map(|call| &call.name)), ["level"], "{template}");
        }
    }
}

#[test]
fn beside_a_strict_tool_text_is_free_until_a_call_opens() {
    for (template, opening) in [
        (TEMPLATES[0], "Wait.\n<tool_call>"),
        (TEMPLATES[1], "Wait.\n<tool_call>"),
        (TEMPLATES[3], "{"),
        (TEMPLATES[6], "Wait.\nlevel\n"),
        (TEMPLATES[7], "<|channel|>commentary to=functions."),
        (TEMPLATES[8], "<|tool_call>"),
        (TEMPLATES[9], "Wait.<|tool_calls_section_begin|>"),
    ] {
        assert_fits(&answer(template, &Constraint::default(), opening, 0));
        assert_eq!(answer(template, &Constraint::default(), "It is <7>.", 0).content, "It is <7>.");
    }
}

#[test]
fn thinking_stays_free_before_a_schema() {
    let constraint = Constraint { schema: Some(json!({"const": [7]})), ..Constraint::default() };
    for (template, start) in [
        (TEMPLATES[0], "<think>\nno {JSON\n</think>\n\n["),
        (TEMPLATES[7], "<|channel|>analysis<|message|>no {JSON<|end|><|start|>assistant<|channel|>final"),
        (TEMPLATES[8], "<|channel>thought\nno {JSON<channel|>["),
    ] {
        let reply = answer(template, &constraint, start, 0);
        assert_eq!((&*reply.thinking, &*reply.content), ("no {JSON", "[7]"));
    }
}

#[test]
fn gemmas_notation_has_unions_maps_and_values_of_any_type() {
    let pet = |kind| json!({"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]});
    let properties = json!({
        "pet": {"oneOf": [pet("cat"), pet("dog")], "discriminator": {"propertyName": "kind"}},
        "ages": {"type": "object", "additionalProperties": {"type": "integer"}},
        "more": {},
    });
    let tools =
        [json!({"function": {"name": "f", "strict": true, "parameters": {"properties": properties}}})];
    let required = Constraint { calls: Calls::Required, ..Constraint::default() };
    let lark = required.lark(&ReplyFormat::of("<|tool_call>"), ReplyStart::default(), false, &tools).unwrap();
    let tokenizer = with_template("byte-level", "");
    let grammars = Grammars::new(&tokenizer, &[], &[tokenizer.end_token().unwrap()]).unwrap();
    let accepts = |arguments: &str| {
        let mut grammar = grammars.compile(lark.clone()).unwrap();
        let tokens =
            tokenizer.encode_piece(&format!("<|tool_call>call:f{{{arguments}}}<tool_call|>")).unwrap();
        tokens.into_iter().all(|token| grammar.accept(token).is_ok())
    };
    assert!(accepts(r#"pet:{kind:<|"|>dog<|"|>},ages:{Rex:3,Tom:4},more:[{a:null},1]"#));
    assert!(!accepts(r#"pet:<|"|>dog<|"|>"#) && !accepts("ages:{Rex:true}"));
}
