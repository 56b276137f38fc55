//! Gives an unquoted argument its type. Only the tool's schema can tell the text "7" from the number.

use serde_json::Value;

/// Bounds the work on a schema that refers to itself.
const MAX_SCHEMAS: usize = 256;

/// `parameters` is the tool's whole schema.
pub fn typed(text: &str, parameters: &Value, key: &str) -> Value {
    let value = match text.trim() {
        // Older templates show earlier calls in Python's spelling, and models follow them.
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        json => serde_json::from_str(json).unwrap_or_else(|_| text.into()),
    };
    let objects = alternatives(parameters, vec![parameters]);
    let own = objects.iter().filter_map(|object| object["properties"].get(key));
    let mut own = Vec::from_iter(own);
    if own.is_empty() {
        own.extend(objects.iter().map(|object| &object["additionalProperties"]));
    }
    let schemas = alternatives(parameters, own);
    let lists = |value: &Value| {
        schemas.iter().any(|schema| {
            one_or_many(schema, "const").chain(one_or_many(schema, "enum")).any(|one| one == value)
        })
    };
    let allows = |kind: &str| schemas.iter().any(|schema| one_or_many(schema, "type").any(|one| one == kind));
    let is_null = value.is_null() && (allows("null") || lists(&value));
    if lists(&text.into()) || allows("string") && !is_null { text.into() } else { value }
}

fn one_or_many<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    schema
        .get(keyword)
        .into_iter()
        .flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
}

/// These schemas, and all that they refer to or combine.
fn alternatives<'a>(root: &'a Value, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
    for place in 0..MAX_SCHEMAS {
        let Some(&schema) = schemas.get(place) else { break };
        schemas.extend(schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)));
        let parts = ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|keyword| one_or_many(schema, keyword));
        schemas.extend(parts.take(MAX_SCHEMAS));
    }
    schemas
}
