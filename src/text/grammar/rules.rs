//! A grammar's rules, as they are written down.

use serde_json::{Value, json};

pub const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// A JSON string is a Lark string too.
pub fn literal(text: &str) -> String {
    json!(text).to_string()
}

/// One fixed layout leaves no room for endless blanks, and lets more tokens be forced.
pub fn json_rule(schema: &Value, is_strict: bool) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
    schema["x-guidance"] = json!({
        "item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false,
        "lenient": !is_strict, "coerce_one_of": !is_strict,
    });
    format!("%json {schema}")
}

#[derive(Default)]
pub struct Rules {
    pub text: String,
    count: usize,
}

impl Rules {
    /// Gives its name.
    pub fn add(&mut self, body: &str) -> String {
        self.add_as("", body)
    }

    /// Text that matches `pattern`, up to and with the first `end`.
    pub fn until(&mut self, pattern: &str, end: &str) -> String {
        self.add_as("[lazy]", &format!("{pattern} {}", literal(end)))
    }

    /// For a rule that refers to itself, and is then given by [`Self::define`].
    pub fn reserve(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.text += &format!("{name}: {body}\n");
    }

    pub fn is_too_large(&self) -> bool {
        self.text.len() > MAX_SCHEMA_BYTES
    }

    fn add_as(&mut self, attributes: &str, body: &str) -> String {
        let name = self.reserve();
        self.define(&format!("{name}{attributes}"), body);
        name
    }
}
