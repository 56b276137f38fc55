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

fn in_openais_form(message: &Message) -> Value {
    let mut value = message.with_parts(true, part);
    let calls = value.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        *arguments = arguments.to_string().into();
    }
    value
}

fn is_chat(path: &Path) -> bool {
    let is_turn =
        |message: &Message| ["system", "user", "assistant", "tool"].contains(&message.role.as_str());
    read_with(path, |video| Ok(Media::Video(video.into()))).is_ok_and(|messages| messages.iter().all(is_turn))
}

/// It replaces an earlier chat, all at once, and no other file.
pub fn write(path: &Path, messages: &[Message]) -> Result<()> {
    if messages.is_empty() {
        return Err(Error::InvalidInput("there is nothing to save yet".into()));
    }
    let old = path.metadata().ok();
    let refusal = |problem| Error::InvalidInput(format!("{} {problem}; choose another name", path.display()));
    if old.as_ref().is_some_and(|old| old.permissions().readonly()) {
        return Err(refusal("is read-only"));
    }
    if old.as_ref().is_some_and(|old| !old.is_file() || old.len() > 0) && !is_chat(path) {
        return Err(refusal("exists, and is no saved chat"));
    }
    let text = format!("{:#}\n", Value::from_iter(messages.iter().map(in_openais_form)));
    let target =
        path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(Error::io("write", path))?;
    let write = || {
        // The library's error would name its temporary file.
        let mut file = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(&target))
            .map_err(|cause| cause.kind())?;
        old.map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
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
    read_with(path, Media::video_file)
}

fn read_with(path: &Path, open_video: fn(&Path) -> Result<Media>) -> Result<Vec<Message>> {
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
            message.media.insert(place, (0, open_video(Path::new(&file))?));
        }
        Ok(message)
    };
    read_values(path)?.into_iter().enumerate().map(read_one).collect()
}
