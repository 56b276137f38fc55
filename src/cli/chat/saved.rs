//! A saved chat: a JSON list of messages in OpenAI's form. Every later release must go on reading it.

use std::{io::Write, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use crate::{
    cli::input,
    error::{Error, Result},
    media::Media,
    question::read_messages,
    text::Message,
};

const MAX_FILE_BYTES: usize = 1 << 30;

fn part(media: &Media) -> Value {
    match media {
        Media::Image(still) => {
            let kind = image::guess_format(&still.bytes).map_or("image/png", |format| format.to_mime_type());
            let url = format!("data:{kind};base64,{}", STANDARD.encode(&*still.bytes));
            json!({"type": "image_url", "image_url": {"url": url}})
        }
        Media::Video(path) => {
            json!({"type": "video", "path": std::path::absolute(path).as_ref().unwrap_or(path).to_string_lossy()})
        }
    }
}

/// It replaces an earlier chat, all at once, and no other file.
pub fn write(path: &Path, messages: &[Message]) -> Result<()> {
    if messages.is_empty() {
        return Err(Error::InvalidInput("there is nothing to save yet".into()));
    }
    let is_empty_file = |file: std::fs::Metadata| file.is_file() && file.len() == 0;
    if !path.metadata().map_or(true, is_empty_file) && read_values(path).is_err() {
        return Err(Error::InvalidInput(format!(
            "{} exists, and is no saved chat; choose another name",
            path.display()
        )));
    }
    let text =
        format!("{:#}\n", Value::from_iter(messages.iter().map(|message| message.with_parts(true, part))));
    let target =
        path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(Error::io("write", path))?;
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(&target))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(&target).map(drop)?)
    };
    write().map_err(Error::io("write", path))
}

fn no_chat(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::InvalidInput(format!("{} is no saved chat: {problem}", path.display()))
}

fn read_values(path: &Path) -> Result<Vec<Value>> {
    if path.exists() && !path.is_file() {
        return Err(no_chat(path, "it is not a file"));
    }
    let text = input::read_text(Some(&Path::new(".").join(path)), MAX_FILE_BYTES)?;
    match serde_json::from_str(&text).map_err(|cause| no_chat(path, cause))? {
        Value::Array(all) if all.iter().all(|message| message["role"].is_string()) => Ok(all),
        _ => Err(no_chat(path, "it should be a list of messages, each with a `role` and a `content`")),
    }
}

pub fn read(path: &Path) -> Result<Vec<Message>> {
    let read_one = |(index, mut value): (usize, Value)| {
        // A video stays in its own file, which no request may name.
        let parts = value["content"].as_array().into_iter().flatten();
        let pictures = parts.filter(|part| part["type"] != "text").enumerate();
        let videos =
            pictures.filter_map(|(place, part)| Some((place, part.get("path")?.as_str()?.to_owned())));
        let videos = Vec::from_iter(videos);
        if let Some(parts) = value["content"].as_array_mut() {
            parts.retain(|part| part["type"] == "text" || !part["path"].is_string());
        }
        let wrong = |problem: String| no_chat(path, problem.replace("messages[0]", &format!("[{index}]")));
        let mut message =
            read_messages(vec![value], None, true).map_err(|refusal| wrong(refusal.message))?.remove(0);
        for (place, file) in videos {
            message.media.insert(place, (0, Media::video_file(Path::new(&file))?));
        }
        Ok(message)
    };
    read_values(path)?.into_iter().enumerate().map(read_one).collect()
}
