//! gpt-oss's Harmony: an answer is a row of messages, each with a header that says what it is.

use super::{
    cursor::{Cursor, Miss, Parsed},
    tool_call::ToolCall,
};

pub const END: &str = "<|end|>";
const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
pub const TOKENS: &[&str] = &[END, START, CHANNEL, CONSTRAIN, MESSAGE];

pub enum Header {
    Thinking,
    Content,
    /// With its body.
    Call(ToolCall),
}

/// Reads the end of a message, the next one's header, or both. The prompt has begun the first header.
pub fn read(text: &mut Cursor, is_first: bool, has_tools: bool) -> Parsed<Header> {
    let has_ended = text.accept(END)?;
    let mut header = *text;
    let has_begun = header.accept(START)? || header.sees(CHANNEL)? || is_first && header.sees("to=")?;
    let fields = match if has_begun { header.until(MESSAGE) } else { Err(Miss::Mismatch) } {
        Err(Miss::Mismatch) if has_ended => return Ok(Header::Content),
        fields => fields?,
    };
    *text = header;
    let words = fields.replace(CHANNEL, " ").replace(CONSTRAIN, " ");
    let recipient = words.split_whitespace().find_map(|word| word.strip_prefix("to="));
    if let Some(recipient) = recipient.filter(|_| has_tools) {
        let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
        match header.json().and_then(|arguments| ToolCall::new(name, arguments)) {
            Err(Miss::Mismatch) => {}
            call => {
                *text = header;
                return call.map(Header::Call);
            }
        }
    }
    let is_thinking = words.split_whitespace().any(|word| word == "analysis");
    Ok(if is_thinking { Header::Thinking } else { Header::Content })
}
