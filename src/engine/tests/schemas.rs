//! Answers that are held to a schema, with drafts and in shared passes.

use serde_json::{Value, json};

use super::*;

fn held(folder: &Path, schema: Value, seed: u64) -> Request {
    let mut request = request(folder, 5, 200);
    request.constraint.schema = Some(schema);
    request.sampling.temperature = Some((seed % 2) as f32);
    request.sampling.seed = Some(seed);
    request
}

#[test]
fn no_drafter_and_no_neighbour_changes_a_held_answer() {
    let cpu = open_cpu();
    let word = json!({"type": "string", "minLength": 8, "maxLength": 20});
    let pair =
        json!({"properties": {"first word": word, "second word": word}, "additionalProperties": false});
    let schema = json!({"type": "array", "minItems": 2, "maxItems": 2, "items": {
        "allOf": [pair, {"type": "object", "required": ["first word", "second word"]}],
    }});
    for name in [FLOAT, HYBRID, "qwen3_5-mtp"] {
        let folder = fixture(name);
        let mut requests = Vec::from_iter((0..4).map(|seed| held(&folder, schema.clone(), seed)));
        requests.push(request(&folder, 5, 30));
        let text = |report: &Report| report.text.clone();
        let alone = Vec::from_iter(requests.iter().map(|one| text(&run(&cpu, &folder, &undrafted(), one))));
        assert!(serde_json::from_str::<Value>(&alone[0]).unwrap()[1]["second word"].is_string());
        let own = Draft::Model(folder.to_str().unwrap().into());
        let mut accepted = 0;
        for draft in [Draft::None, Draft::Auto, own] {
            let options = Options { draft, draft_tokens: Some(6), ..from_disk() };
            let reports = together(&mut load(&cpu, &folder, &options), &requests);
            assert_eq!(Vec::from_iter(reports.iter().map(text)), alone, "{name} {options:?}");
            accepted += reports[..4].iter().map(|report| report.draft.accepted_tokens).sum::<usize>();
        }
        assert!(accepted > 0, "{name}");
    }
}

#[test]
fn forced_tokens_cost_no_pass_of_their_own() {
    let folder = fixture(FLOAT);
    let keys = ["the upper gate is open", "the lower gate is open"];
    let properties = Value::from_iter(keys.map(|key| (key, json!({"type": "boolean"}))));
    let schema =
        json!({"type": "object", "properties": properties, "required": keys, "additionalProperties": false});
    let report = run(&open_cpu(), &folder, &undrafted(), &held(&folder, schema, 0));
    assert!(report.token_ids.len() > 25 && report.passes <= 6, "{report:?}");
}
