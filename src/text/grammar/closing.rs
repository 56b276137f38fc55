//! Keeps an answer to the properties that its schema names.
//!
//! JSON Schema allows others unless it says not to, and pydantic never says so. A model then invents them without
//! end. An answer without any still satisfies the schema as it was given.

use serde_json::Value;

const NAMED_PARTS: [&str; 3] = ["properties", "$defs", "definitions"];
const PARTS: [&str; 6] = ["items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"];

pub fn closed(schema: &Value) -> Value {
    let mut closed = schema.clone();
    if close(&mut closed) { closed } else { schema.clone() }
}

/// Gives up where an object must satisfy several schemas, each of which may name only some of its properties.
fn close(schema: &mut Value) -> bool {
    let has = |keywords: &[&str]| keywords.iter().any(|keyword| schema.get(keyword).is_some());
    let is_combined = schema["allOf"].as_array().is_some_and(|parts| parts.len() > 1)
        || has(&["$ref", "allOf", "anyOf", "oneOf"]) && has(&["properties", "required", "minProperties"])
        || has(&["oneOf"]) && !has(&["discriminator"]);
    if is_combined {
        return false;
    }
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let names_all = (schema["properties"].as_object())
        .is_some_and(|named| !named.is_empty() && required.all(|name| named.contains_key(name)));
    if names_all && !has(&["additionalProperties", "patternProperties", "minProperties"]) {
        schema["additionalProperties"] = false.into();
    }
    schema.as_object_mut().into_iter().flatten().all(|(keyword, value)| match value {
        Value::Object(parts) if NAMED_PARTS.contains(&keyword.as_str()) => parts.values_mut().all(close),
        _ if !PARTS.contains(&keyword.as_str()) => true,
        Value::Array(parts) => parts.iter_mut().all(close),
        part => close(part),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn objects_are_closed_at_any_depth_unless_more_was_asked_for() {
        let open = json!({"properties": {"a": {}}});
        let shut = json!({"properties": {"a": {}}, "additionalProperties": false});
        let around = |object| json!({"$defs": {"one": object}, "items": {"anyOf": [object]}, "const": open});
        assert_eq!(closed(&around(&open)), around(&shut));
        for schema in [
            json!({"properties": {}}),
            json!({"properties": {"a": {}}, "required": ["b"]}),
            json!({"properties": {"a": {}}, "additionalProperties": true}),
            json!({"$defs": {"one": open}, "allOf": [{"$ref": "#/$defs/one"}, {"required": ["b"]}]}),
        ] {
            assert_eq!(closed(&schema), schema);
        }
    }
}
