//! Finds a model's chat templates, where transformers looks for them.

use std::path::Path;

use serde_json::Value;

use crate::{
    checkpoint::hub::NAMED_TEMPLATES,
    error::{Error, Result},
    small_file,
};

fn read(path: &Path) -> Result<Option<String>> {
    let Some(bytes) = small_file::read(path)? else { return Ok(None) };
    if bytes.is_empty() || bytes.contains(&0) {
        return Err(small_file::damaged(path)("it is empty, or has NUL bytes"));
    }
    String::from_utf8(bytes).map(Some).map_err(small_file::damaged(path))
}

/// The templates of tokenizer_config.json, which is `configured`, or else of the processor's file.
fn listed(folder: &Path, configured: Option<&Value>) -> Result<Value> {
    match configured {
        Some(entry) => Ok(entry.clone()),
        None => {
            Ok(small_file::read_object(&folder.join("chat_template.json"))?.remove("chat_template").into())
        }
    }
}

fn named<'a>(templates: &'a Value, name: &str) -> Option<&'a str> {
    match templates {
        Value::Array(list) => list.iter().find(|one| one["name"] == name)?["template"].as_str(),
        other => other[name].as_str(),
    }
}

pub fn default_source(folder: &Path, configured: Option<&Value>) -> Result<Option<String>> {
    if let Some(source) = read(&folder.join("chat_template.jinja"))? {
        return Ok(Some(source));
    }
    let templates = listed(folder, configured)?;
    match templates.as_str().or(named(&templates, "default")) {
        Some(source) => Ok(Some(source.to_owned())),
        None if templates.is_null() => Ok(None),
        None => {
            Err(Error::Template("`chat_template` is no text, nor a list with one named \"default\"".into()))
        }
    }
}

/// The one for conversations with tools, if that is another.
pub fn tool_use_source(folder: &Path, configured: Option<&Value>) -> Result<Option<String>> {
    small_file::refuse_dangling(&folder.join(NAMED_TEMPLATES))?;
    let file = read(&folder.join(NAMED_TEMPLATES).join("tool_use.jinja"))?;
    // Files take the place of all that a config lists.
    if file.is_some() || folder.join("chat_template.jinja").exists() {
        return Ok(file);
    }
    Ok(named(&listed(folder, configured)?, "tool_use").map(str::to_owned))
}

/// The default template and the one for tools, of a model that has no folder.
pub fn configured_sources(configured: Option<&Value>) -> [Result<Option<String>>; 2] {
    ["default", "tool_use"]
        .map(|name| Ok(configured.and_then(|templates| named(templates, name)).map(Into::into)))
}
