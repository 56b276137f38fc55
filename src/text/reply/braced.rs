//! Gemma 4's notation for arguments: JSON, but with bare keys, and a token for quotes that nothing escapes.

use serde_json::{Map, Value};

use super::cursor::{Cursor, Miss, Parsed};

pub const QUOTE: &str = "<|\"|>";
const MAX_DEPTH: usize = 64;

pub fn read(text: &mut Cursor) -> Parsed<Value> {
    value(text, 0)
}

fn value(text: &mut Cursor, depth: usize) -> Parsed<Value> {
    if depth > MAX_DEPTH {
        return Err(Miss::Mismatch);
    }
    if text.accept(QUOTE)? {
        return text.until(QUOTE).map(Value::from);
    }
    if text.accept("[")? {
        return items(text, "]", |text| value(text, depth + 1)).map(Value::Array);
    }
    if text.accept("{")? {
        let fields = items(text, "}", |text| Ok((key(text)?.to_owned(), value(text, depth + 1)?)))?;
        return Ok(Map::from_iter(fields).into());
    }
    match text.before(&[',', ']', '}'])?.trim() {
        // As its template prints it.
        "None" => Ok(Value::Null),
        word => serde_json::from_str(word).map_err(|_| Miss::Mismatch),
    }
}

fn key<'a>(text: &mut Cursor<'a>) -> Parsed<&'a str> {
    let key = if text.accept(QUOTE)? { text.until(QUOTE)? } else { text.before(&[':', '}'])?.trim() };
    text.expect(":").map(|()| key)
}

fn items<T>(text: &mut Cursor, closing: &str, item: impl Fn(&mut Cursor) -> Parsed<T>) -> Parsed<Vec<T>> {
    let mut items = Vec::new();
    while !text.accept(closing)? {
        items.push(item(text)?);
        if !text.sees(closing)? {
            text.expect(",")?;
        }
    }
    Ok(items)
}
