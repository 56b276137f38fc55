//! Reads a model's configs and other small files, as git and Windows editors leave them.

use std::{fs, io::ErrorKind, path::Path};

use regex::bytes::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// A plain `pull` leaves alone what is in the cache.
pub const REMEDY: &str = "download it again (`sluice pull --verify` repairs a model from the hub)";

/// A file's bytes without a byte-order mark, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    let mut bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return refuse_dangling(path).map(|()| None),
        other => other.map_err(Error::io("read", path))?,
    };
    if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(..3);
    }
    if bytes.starts_with(b"version https://git-lfs") {
        let problem = "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder";
        return Err(Error::checkpoint(path, problem));
    }
    Ok(Some(bytes))
}

/// A link that leads nowhere is a file that was lost, not one that the model never had.
pub fn refuse_dangling(path: &Path) -> Result<()> {
    let Some(target) = fs::read_link(path).ok().filter(|_| !path.exists()) else { return Ok(()) };
    let problem = format!(
        "this is a link to {}, which does not exist; download it again, or copy the model with `cp -rL`",
        target.display()
    );
    Err(Error::checkpoint(path, problem))
}

/// A file's JSON object, which is empty if there is no such file.
pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    Ok(read_json(path)?.unwrap_or_default())
}

/// A file's JSON as Python writes it, or `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(bytes) = read(path)? else { return Ok(None) };
    let parsed = serde_json::from_slice(&bytes).or_else(|_| serde_json::from_slice(&tag_non_finite(&bytes)));
    parsed.map(Some).map_err(damaged(path))
}

/// Spells Python's bare `Infinity` and `NaN` as transformers 5 does. Unlike a null, that cannot pass for
/// an absent field and take its default.
fn tag_non_finite(json: &[u8]) -> Vec<u8> {
    let string_or_number =
        Regex::new(r#"(?s-u)"(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("a valid pattern");
    let tag = |found: &Captures| match found.get(1) {
        Some(number) => [br#"{"__float__":""#, number.as_bytes(), br#""}"#].concat(),
        None => found[0].to_vec(),
    };
    string_or_number.replace_all(json, tag).into_owned()
}

/// For `map_err`: the file cannot be parsed.
pub fn damaged<E: std::fmt::Display>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::checkpoint(path, format!("this file is damaged ({cause}); {REMEDY}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pythons_numbers_are_tagged_and_strings_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, r#"{"NaN": "é \" Infinity \\", "limits": [-Infinity, NaN]}"#).unwrap();
        let limits = json!([{"__float__": "-Infinity"}, {"__float__": "NaN"}]);
        let expected = json!({"NaN": "é \" Infinity \\", "limits": limits});
        assert_eq!(read_json(file.path()).unwrap(), Some(expected));
    }
}
