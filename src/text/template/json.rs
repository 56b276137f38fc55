//! The `tojson` filter of transformers, which is Python's `json.dumps`. Jinja's own escapes HTML.

use minijinja::{
    Error, State, Value,
    value::{Kwargs, ValueKind},
};

use super::printing::{MAX_DEPTH, invalid};

const MAX_INDENT: usize = 100;

pub fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none()) {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => Some(" ".repeat(usize::try_from(width)?.min(MAX_INDENT))),
        None => None,
    };
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let mut writer = Writer {
        state,
        text: String::new(),
        indent,
        separators,
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct Writer<'a, 'template, 'environment> {
    state: &'a State<'template, 'environment>,
    text: String,
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.collection(value, depth),
            _ => self.write(&scalar(value)?),
        }
    }

    fn collection(&mut self, collection: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("tojson: the value is nested too deeply"));
        }
        let is_map = collection.kind() == ValueKind::Map;
        let items = collection.try_iter()?.map(|item| self.state.consume_fuel(1).map(|()| item));
        let mut items = items.collect::<Result<Vec<_>, _>>()?;
        if is_map && self.sort_keys {
            items.sort();
        }
        self.write(if is_map { "{" } else { "[" })?;
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.write(&self.separators[0].clone())?;
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.string(&item.as_str().map_or_else(|| scalar(item), |key| Ok(key.to_owned()))?)?;
                self.write(&self.separators[1].clone())?;
                self.value(&collection.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.write(if is_map { "}" } else { "]" })
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return self.write(&quoted);
        }
        let escaped = quoted.encode_utf16().map(|unit| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        });
        self.write(&escaped.collect::<String>())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent.clone() else { return Ok(()) };
        self.write("\n")?;
        (0..depth).try_for_each(|_| self.write(&indent))
    }

    fn write(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(1 + text.len() as u64 / 64)?;
        self.text.push_str(text);
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => Ok(float(f64::try_from(value.clone())?)),
        other => Err(invalid(format!("tojson: JSON has no {other} values"))),
    }
}

/// Rust's debug form switches to an exponent where Python does; Python signs and pads it.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
