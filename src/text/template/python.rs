//! What templates expect of Python, where minijinja and its `pycompat` lack it or differ.

use minijinja::{
    Environment, Error, State, Value,
    value::{ValueKind, from_args},
};

use super::printing::{invalid, printed};

pub fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(method);
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
            .map_err(|cause| invalid(cause.to_string()))
    });
    environment.add_filter("trim", |state: &State, value: &Value, characters: Option<&str>| {
        printed(state, value).map(|text| text.trim_matches(stripped(characters)).to_owned())
    });
    environment.add_function("namespace", super::queue::namespace);
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
}

/// Python's `str.isspace`, which also counts the four ASCII separators.
pub fn is_blank(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

fn stripped(characters: Option<&str>) -> impl Fn(char) -> bool {
    move |c| characters.map_or(is_blank(c), |characters| characters.contains(c))
}

/// In Python a string and a mapping are sequences, and `None` is not iterable.
fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), String | Seq | Map | Iterable | Undefined)
}

fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name) {
        (Some(text), "strip" | "lstrip" | "rstrip") => {
            let (characters,): (Option<&str>,) = from_args(arguments)?;
            let text = if name == "rstrip" { text } else { text.trim_start_matches(stripped(characters)) };
            Ok(if name == "lstrip" { text } else { text.trim_end_matches(stripped(characters)) }.into())
        }
        (Some(text), "removeprefix" | "removesuffix") => {
            let (end,): (&str,) = from_args(arguments)?;
            let rest = if name == "removeprefix" { text.strip_prefix(end) } else { text.strip_suffix(end) };
            Ok(rest.unwrap_or(text).into())
        }
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(arguments)?;
            let (halves, unsplit) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            Ok(halves.map_or(unsplit, |(before, after)| [before, separator, after]).into_iter().collect())
        }
        (Some(text), "split") if arguments.is_empty() => {
            Ok(text.split(is_blank).filter(|word| !word.is_empty()).collect())
        }
        (Some(text), "rsplit") => {
            let (separator, splits): (&str, Option<i64>) = from_args(arguments)?;
            let most = splits.and_then(|splits| usize::try_from(splits).ok()).map_or(usize::MAX, |n| n + 1);
            state.consume_fuel(text.rsplitn(most, separator).count() as u64)?;
            Ok(text.rsplitn(most, separator).collect::<Vec<_>>().into_iter().rev().collect())
        }
        // Python counts characters, as slices do.
        (Some(text), "find" | "rfind") if arguments.len() == 1 => {
            let (part,): (&str,) = from_args(arguments)?;
            let found = if name == "find" { text.find(part) } else { text.rfind(part) };
            Ok(found.map_or(Value::from(-1), |at| text[..at].chars().count().into()))
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    }
}
