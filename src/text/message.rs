//! One turn of a conversation.

use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::media::{Media, Still};

/// Extra values for a chat template, such as `enable_thinking`.
pub type Variables = serde_json::Map<String, serde_json::Value>;

/// One turn of a conversation.
///
/// Its content always reaches the model as text: a typed `<|im_end|>` is no control token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, or another role that the chat template knows.
    pub role: String,
    /// What is said.
    pub content: String,
    /// What else a template may read, such as `tool_calls` and `reasoning_content`.
    #[serde(flatten)]
    pub(crate) fields: Variables,
    /// In order, each with the byte of the content that it comes before.
    #[serde(skip)]
    pub(crate) media: Vec<(usize, Media)>,
    /// The bytes of the content at which one part of text ends and another starts.
    #[serde(skip)]
    pub(crate) part_starts: Vec<usize>,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            fields: Variables::new(),
            media: Vec::new(),
            part_starts: Vec::new(),
        }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// An earlier answer of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// Adds an image before the text, from the bytes of a PNG, JPEG or WebP file.
    #[must_use]
    pub fn with_image(mut self, file: impl Into<Vec<u8>>) -> Self {
        let name = format!("picture {} of a message", self.media.len() + 1);
        self.media.push((0, Media::Image(Still { name, bytes: Arc::new(file.into()) })));
        self
    }

    /// Adds a video before the text. The `ffmpeg` program decodes it.
    #[must_use]
    pub fn with_video(mut self, file: impl Into<PathBuf>) -> Self {
        self.media.push((0, Media::Video(file.into())));
        self
    }

    pub(crate) fn with_media(self, media: impl IntoIterator<Item = Media>) -> Self {
        Self { media: media.into_iter().map(|one| (0, one)).collect(), ..self }
    }

    /// As JSON. The content is a list if it has pictures, or has parts that the reader `takes_parts` of.
    /// Otherwise parts are joined by newlines, as in vLLM.
    pub(crate) fn with_parts(&self, takes_parts: bool, picture: fn(&Media) -> Value) -> Value {
        let mut message = json!(self);
        let pictures = self.media.iter().map(|(place, media)| (*place, Some(picture(media))));
        let mut cuts = Vec::from_iter(pictures.chain(self.part_starts.iter().map(|&place| (place, None))));
        if !cuts.is_empty() {
            cuts.sort_by_key(|cut| cut.0);
            let mut parts = Vec::new();
            let mut start = 0;
            for (end, picture) in cuts.into_iter().chain([(self.content.len(), None)]) {
                // The content is public, and may have been changed since.
                let text = self.content.get(start..end).filter(|text| !text.is_empty());
                parts.extend(text.map(|text| json!({"type": "text", "text": text})));
                parts.extend(picture);
                start = end;
            }
            message["content"] = match takes_parts || !self.media.is_empty() {
                true => parts.into(),
                false => {
                    Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str())).join("\n").into()
                }
            };
        }
        message
    }

    pub(super) fn for_template(&self, takes_parts: bool) -> Value {
        let mut message = self.with_parts(takes_parts, |media| json!({"type": media.kind()}));
        // As in transformers, templates find the thinking under either of their names for it.
        let names = ["reasoning_content", "thinking", "reasoning"];
        if let Some(thinking) =
            names.iter().find_map(|&name| self.fields.get(name).filter(|text| !text.is_null()))
        {
            message["reasoning_content"] = thinking.clone();
            if !self.fields.contains_key("thinking") {
                message["thinking"] = thinking.clone();
            }
        }
        message
    }
}
