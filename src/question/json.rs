//! Parses JSON from outside, in memory that stays near its size.

use serde_json::{Map, Value};

/// A value takes a hundred times the room of `0,`, and a template needs several copies of it. An
/// agent's longest conversations have a fifth as many.
pub const MAX_VALUES: usize = 100_000;

/// No fewer than the values that the text holds.
pub fn count_values(json: &[u8]) -> usize {
    let mut bytes = json.iter();
    let mut is_in_string = false;
    let mut count = 1;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// The error completes a sentence about the text.
pub fn parse_object(json: &[u8]) -> Result<Map<String, Value>, String> {
    if count_values(json) > MAX_VALUES {
        return Err(format!("has more than the limit of {MAX_VALUES} JSON values"));
    }
    match serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err("is not a JSON object, like {\"prompt\": \"Hello\"}".into()),
        Err(cause) => Err(format!("is not JSON ({})", cause.to_string().replace("line 1 ", ""))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_counted_outside_strings_only() {
        assert_eq!(count_values(br#"{"a,[": [1, "\",{\\"], "b": {"c": null}}"#), 6);
    }
}
