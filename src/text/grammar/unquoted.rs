//! Grammars for the forms of call whose arguments are no JSON object. Their structure is written here, and
//! llguidance takes each value that is JSON.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::rules::{Rules, json_rule, literal};

const QUOTE: &str = "<|\"|>";
const MAX_DEPTH: usize = 32;
/// Keywords that hold nothing to anything.
const ANNOTATIONS: [&str; 13] = [
    "discriminator",
    "title",
    "description",
    "default",
    "examples",
    "$schema",
    "$id",
    "$comment",
    "$defs",
    "definitions",
    "deprecated",
    "readOnly",
    "writeOnly",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Tags {
    /// Qwen3.5's.
    Parameters,
    /// GLM-4.5's.
    KeysAndValues,
    /// Gemma 4's, in which nested values are no JSON either.
    Braced,
}

/// The error completes a sentence.
type Rule = Result<String, String>;

struct Writer<'a> {
    rules: &'a mut Rules,
    root: &'a Value,
    tags: Tags,
    is_strict: bool,
    /// The rule of each `$ref` in Gemma's notation.
    references: HashMap<String, String>,
}

pub fn arguments(rules: &mut Rules, schema: &Value, tags: Tags, is_strict: bool) -> Rule {
    Writer { rules, root: schema, tags, is_strict, references: HashMap::new() }.object(schema, 0)
}

impl Writer<'_> {
    fn understand(&self, schema: &Value, keywords: &[&str]) -> Result<(), String> {
        let is_known = |keyword: &&String| ANNOTATIONS.iter().chain(keywords).any(|known| known == keyword);
        match schema
            .as_object()
            .into_iter()
            .flat_map(|fields| fields.keys())
            .find(|keyword| !is_known(keyword))
        {
            Some(keyword) if self.is_strict => Err(format!("`{keyword}` is not implemented there")),
            _ => Ok(()),
        }
    }

    /// Its properties in their order, and no others.
    fn object(&mut self, schema: &Value, depth: usize) -> Rule {
        self.understand(schema, &["type", "properties", "required", "additionalProperties"])?;
        let required =
            Vec::from_iter(schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
        if let Some(key) = required.iter().find(|key| schema["properties"].get(key).is_none()) {
            return Err(format!("`{key}` is required, but is none of the properties"));
        }
        // What may follow once some property is written, and while none is.
        let (mut later, mut first) = (literal(""), literal(""));
        let comma = literal(if self.tags == Tags::Braced { "," } else { "" });
        for (key, own) in schema["properties"].as_object().into_iter().flatten().rev() {
            let property = self.property(key, own, depth)?;
            let given = self.rules.add(&format!("{property} {later}"));
            let unless = |other: &str| {
                if required.contains(&key.as_str()) { String::new() } else { format!("| {other}") }
            };
            first = self.rules.add(&format!("{given} {}", unless(&first)));
            later = self.rules.add(&format!("{comma} {given} {}", unless(&later)));
        }
        Ok(match self.tags {
            Tags::Braced => format!(r#""{{" {first} "}}""#),
            _ => first,
        })
    }

    fn property(&mut self, key: &str, schema: &Value, depth: usize) -> Rule {
        let (head, closing) = match self.tags {
            Tags::Parameters => (literal(&format!("<parameter={key}>\n")), "\n</parameter>\n"),
            Tags::KeysAndValues => (
                format!(r#""\n"? {} "\n"? "<arg_value>""#, literal(&format!("<arg_key>{key}</arg_key>"))),
                "</arg_value>",
            ),
            Tags::Braced => (literal(&format!("{key}:")), ""),
        };
        Ok(format!("{head} ({})", self.value(schema, closing, depth + 1)?))
    }

    /// With the `closing` after it.
    fn value(&mut self, schema: &Value, closing: &str, depth: usize) -> Rule {
        if depth > MAX_DEPTH || self.rules.is_too_large() {
            return Err("it is too costly".into());
        }
        if let Some(target) = schema["$ref"].as_str() {
            self.understand(schema, &["$ref"])?;
            return self.reference(target, closing, depth);
        }
        let listed =
            schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice));
        if let Some(values) = listed {
            self.understand(schema, &["const", "enum", "type"])?;
            let each = values.iter().map(|value| literal(&(self.spelled(value) + closing)));
            return Ok(Vec::from_iter(each).join(" | "));
        }
        let of_type = |kind: &Value| {
            let mut own = schema.clone();
            own["type"] = kind.clone();
            own
        };
        let lone = schema["allOf"].as_array().filter(|parts| parts.len() == 1);
        // A discriminator promises that no value fits two branches.
        let one_of =
            schema["oneOf"].as_array().filter(|_| !self.is_strict || schema.get("discriminator").is_some());
        let branches = match (schema["anyOf"].as_array().or(lone).or(one_of), &schema["type"]) {
            (Some(branches), _) => {
                self.understand(schema, &["anyOf", "allOf", "oneOf"]).map(|()| branches.clone())?
            }
            (_, Value::Array(kinds)) => kinds.iter().map(of_type).collect(),
            (_, Value::Null) if self.tags == Tags::Braced && schema.get("properties").is_some() => {
                vec![of_type(&"object".into())]
            }
            (_, Value::Null) if self.tags == Tags::Braced => {
                self.understand(schema, &[])?;
                let kinds = json!({"type": ["string", "number", "boolean", "null", "array", "object"]});
                return self.shared("any value", &kinds, closing, depth);
            }
            _ => return self.typed(schema, closing, depth),
        };
        let each = branches.iter().map(|branch| self.value(branch, closing, depth + 1));
        Ok(each.collect::<Result<Vec<_>, _>>()?.join(" | "))
    }

    fn reference(&mut self, target: &str, closing: &str, depth: usize) -> Rule {
        let schema = target.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        self.shared(target, schema.ok_or_else(|| format!("`{target}` is not in it"))?, closing, depth)
    }

    /// One rule for all the uses of a schema, which may then hold itself.
    fn shared(&mut self, target: &str, schema: &Value, closing: &str, depth: usize) -> Rule {
        if let Some(rule) = self.references.get(target) {
            return Ok(rule.clone());
        }
        let rule = self.rules.reserve();
        self.references.insert(target.into(), rule.clone());
        let body = self.value(schema, closing, depth + 1)?;
        self.rules.define(&rule, &body);
        Ok(rule)
    }

    fn typed(&mut self, schema: &Value, closing: &str, depth: usize) -> Rule {
        let bound = |keyword: &str| schema[keyword].as_u64().map_or(String::new(), |count| count.to_string());
        match (schema["type"].as_str(), self.tags) {
            (Some("string"), tags) => {
                self.understand(schema, &["type", "minLength", "maxLength"])?;
                let pattern = format!("/(?s:.{{{:0>1},{}}})/", bound("minLength"), bound("maxLength"));
                Ok(match tags {
                    Tags::Braced => format!("{} {}", literal(QUOTE), self.rules.until(&pattern, QUOTE)),
                    _ => self.rules.until(&pattern, closing),
                })
            }
            (Some("object"), Tags::Braced)
                if schema.get("properties").is_none() && schema["additionalProperties"] != false =>
            {
                self.understand(schema, &["type", "additionalProperties"])?;
                let value = self.value(&schema["additionalProperties"], closing, depth + 1)?;
                let entry = self.rules.add(&format!(r#"/[A-Za-z0-9_]{{1,64}}/ ":" ({value})"#));
                let may_be_empty = if schema["minProperties"].as_u64() > Some(0) { "" } else { "?" };
                Ok(format!(r#""{{" ({entry} ("," {entry})*){may_be_empty} "}}""#))
            }
            (Some("object"), Tags::Braced) => self.object(schema, depth),
            (Some("array"), Tags::Braced) => {
                self.understand(schema, &["type", "items", "minItems", "maxItems"])?;
                let item = self.value(&schema["items"], closing, depth + 1)?;
                let item = self.rules.add(&item);
                let least = schema["minItems"].as_u64().unwrap_or(0);
                let most = match schema["maxItems"].as_u64() {
                    Some(0) => return Ok(literal("[]")),
                    most => most.map_or(String::new(), |most| (most - 1).to_string()),
                };
                let items = format!(r#"({item} ("," {item}){{{},{most}}})"#, least.saturating_sub(1));
                Ok(format!(r#""[" {items}{} "]""#, if least == 0 { "?" } else { "" }))
            }
            _ => {
                // The whole schema goes with it, for what it refers to.
                let mut own = json!({"allOf": [schema], "$defs": {"whole": self.root}});
                point_into_whole(&mut own);
                Ok(format!("{} {}", self.rules.add(&json_rule(&own, self.is_strict)), literal(closing)))
            }
        }
    }

    fn spelled(&self, value: &Value) -> String {
        let joined = |parts: Vec<String>| parts.join(",");
        match (value, self.tags) {
            (Value::String(text), Tags::Braced) => format!("{QUOTE}{text}{QUOTE}"),
            (Value::String(text), _) => text.clone(),
            (Value::Array(items), Tags::Braced) => {
                format!("[{}]", joined(items.iter().map(|item| self.spelled(item)).collect()))
            }
            (Value::Object(fields), Tags::Braced) => {
                format!(
                    "{{{}}}",
                    joined(
                        fields.iter().map(|(key, value)| format!("{key}:{}", self.spelled(value))).collect()
                    )
                )
            }
            _ => value.to_string(),
        }
    }
}

fn point_into_whole(schema: &mut Value) {
    if let Some(pointer) = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#')) {
        schema["$ref"] = format!("#/$defs/whole{pointer}").into();
    }
    match schema {
        Value::Array(items) => items.iter_mut().for_each(point_into_whole),
        Value::Object(fields) => fields.values_mut().for_each(point_into_whole),
        _ => {}
    }
}
