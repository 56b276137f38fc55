//! Which values a template may print.

use minijinja::{ErrorKind, State, value::ValueKind};

/// Of a value that is printed. A namespace can hold itself.
pub const MAX_DEPTH: usize = 100;

/// minijinja prints a value with no limit on its depth or its items, so they are walked first.
pub fn check_printable(
    state: &State,
    value: &minijinja::Value,
    depth: usize,
) -> Result<(), minijinja::Error> {
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        return Ok(());
    }
    if depth == MAX_DEPTH {
        return Err(invalid("a value is nested too deeply, or holds itself"));
    }
    value.try_iter()?.try_for_each(|item| {
        state.consume_fuel(1)?;
        let inner = if value.kind() == ValueKind::Map { value.get_item(&item)? } else { item };
        check_printable(state, &inner, depth + 1)
    })
}

pub fn printed(state: &State, value: &minijinja::Value) -> Result<String, minijinja::Error> {
    check_printable(state, value, 0).map(|()| value.to_string())
}

pub fn invalid(problem: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, problem.into())
}
