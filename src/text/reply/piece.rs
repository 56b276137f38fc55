//! An answer in pieces, and joined.

use super::tool_call::ToolCall;
use crate::text::message::Message;

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Thinking(String),
    Content(String),
    /// With the text that it was read from, unless that was given as thinking.
    Calls(Vec<ToolCall>, String),
    /// A tag, or the blanks beside one.
    Layout(String),
}

impl Piece {
    /// All of an answer's pieces together spell the answer.
    pub fn text(&self) -> &str {
        let (Self::Thinking(text) | Self::Content(text) | Self::Calls(_, text) | Self::Layout(text)) = self;
        text
    }
}

/// The pieces, joined.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub thinking: String,
    pub content: String,
    pub calls: Vec<ToolCall>,
}

impl Reply {
    pub fn add(&mut self, piece: &Piece) {
        match piece {
            Piece::Thinking(text) => self.thinking += text,
            Piece::Content(text) => self.content += text,
            Piece::Calls(calls, _) => self.calls.extend_from_slice(calls),
            Piece::Layout(_) => {}
        }
    }

    /// As the conversation's next prompt should hold it.
    pub fn into_message(self) -> Message {
        let mut message = Message::assistant(self.content);
        if !self.thinking.is_empty() {
            message.fields.insert("reasoning_content".into(), self.thinking.into());
        }
        message
    }
}
