//! Parts a chat answer into thinking, content and tool calls, as it arrives.

use serde_json::Value;

use super::{
    Message,
    tool_call::{self, ToolCall},
};

const THINK: [&str; 2] = ["<think>", "</think>"];
const CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Thinking(String),
    Content(String),
    Call(ToolCall),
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
            Piece::Call(call) => self.calls.push(call.clone()),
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

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Nothing but blanks so far.
    Start,
    Thinking,
    /// The thinking is over, and nothing but blanks has followed.
    BeforeContent,
    Content,
    Call,
    /// Llama 3's calls have no tags, so an answer that opens with a brace is held to its end.
    Json,
}

pub struct ReplyReader {
    /// With none, whatever looks like a call is content.
    tools: Vec<Value>,
    state: State,
    held: String,
    /// Blanks beside a tag are layout, and belong to no piece.
    follows_tag: bool,
    /// The blanks before the open call, in case that it turns out to be content.
    before_call: String,
}

impl ReplyReader {
    pub fn new(opens_thinking: bool, tools: Vec<Value>) -> Self {
        let state = if opens_thinking { State::Thinking } else { State::Start };
        Self { tools, state, held: String::new(), follows_tag: opens_thinking, before_call: String::new() }
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.held += text;
        let mut pieces = Vec::new();
        while let Some(next) = self.advance(&mut pieces) {
            self.state = next;
        }
        pieces
    }

    /// What was held back. A call that is unfinished or malformed is content, so nothing is lost.
    pub fn finish(&mut self) -> Vec<Piece> {
        let held = std::mem::take(&mut self.held);
        match self.state {
            State::Call => vec![Piece::Content(format!("{}{}{held}", self.before_call, CALL[0]))],
            _ if held.is_empty() => Vec::new(),
            State::Thinking => vec![Piece::Thinking(held)],
            State::Json => self.untagged_calls(&held).unwrap_or_else(|| vec![Piece::Content(held)]),
            _ => vec![Piece::Content(held)],
        }
    }

    /// Gives the next state, or nothing if that needs more text.
    fn advance(&mut self, pieces: &mut Vec<Piece>) -> Option<State> {
        if self.follows_tag {
            self.held = self.held.trim_start().to_owned();
            self.follows_tag = self.held.is_empty();
        }
        let start = self.held.trim_start();
        match self.state {
            State::Content if self.tools.is_empty() => {
                pieces
                    .extend((!self.held.is_empty()).then(|| Piece::Content(std::mem::take(&mut self.held))));
                None
            }
            _ if start.is_empty() => None,
            State::Start => match start.strip_prefix(THINK[0]) {
                Some(rest) => {
                    (self.held, self.follows_tag) = (rest.to_owned(), true);
                    Some(State::Thinking)
                }
                None => (!THINK[0].starts_with(start)).then_some(State::BeforeContent),
            },
            State::Thinking => {
                self.pass_until(THINK[1], Piece::Thinking, pieces)?;
                self.follows_tag = true;
                Some(State::BeforeContent)
            }
            State::BeforeContent if start.starts_with('{') && !self.tools.is_empty() => Some(State::Json),
            State::BeforeContent => Some(State::Content),
            State::Content => {
                self.before_call = self.pass_until(CALL[0], Piece::Content, pieces)?;
                Some(State::Call)
            }
            State::Call => {
                let (body, rest) = self.held.split_once(CALL[1])?;
                let json = serde_json::from_str(body).ok();
                let call = json.and_then(|json| ToolCall::from_json(&json));
                let call = call.or_else(|| ToolCall::from_xml(body, &self.tools));
                self.follows_tag = call.is_some();
                let as_written = || Piece::Content([&self.before_call, CALL[0], body, CALL[1]].concat());
                pieces.push(call.map_or_else(as_written, Piece::Call));
                self.held = rest.to_owned();
                Some(State::Content)
            }
            State::Json => None,
        }
    }

    /// Passes text on, but for blanks and a start of `tag` at its end. Once the tag has come, drops it
    /// and gives the blanks before it.
    fn pass_until(
        &mut self,
        tag: &str,
        piece: fn(String) -> Piece,
        pieces: &mut Vec<Piece>,
    ) -> Option<String> {
        let found = self.held.find(tag);
        let begun = || (0..tag.len()).rev().find(|&bytes| self.held.ends_with(&tag[..bytes])).unwrap_or(0);
        let end = found.unwrap_or_else(|| self.held.len() - begun());
        let text: String = self.held.drain(..self.held[..end].trim_end().len()).collect();
        let blanks = end - text.len();
        pieces.extend((!text.is_empty()).then(|| piece(text)));
        found.map(|_| self.held.drain(..blanks + tag.len()).take_while(|c| c.is_whitespace()).collect())
    }

    /// One object after another, with or without semicolons, each of which names a known tool.
    fn untagged_calls(&self, mut text: &str) -> Option<Vec<Piece>> {
        let mut calls = Vec::new();
        while !text.is_empty() {
            let mut values = serde_json::Deserializer::from_str(text).into_iter();
            let call = ToolCall::from_json(&values.next()?.ok()?)?;
            tool_call::find(&self.tools, &call.name)?;
            calls.push(Piece::Call(call));
            text = text[values.byte_offset()..].trim_start_matches(|c: char| c == ';' || c.is_whitespace());
        }
        Some(calls)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The reply, which must be the same however the text is cut.
    fn read(text: &str, opens_thinking: bool, has_tools: bool) -> (String, String, Value) {
        let properties =
            json!({"zip": {"type": "string"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}});
        let tool = json!({"function": {"name": "level", "parameters": {"properties": properties}}});
        let [whole, rest @ ..] = [usize::MAX, 1, 2, 7].map(|length| {
            let mut reader =
                ReplyReader::new(opens_thinking, Vec::from_iter(has_tools.then(|| tool.clone())));
            let mut reply = Reply::default();
            for part in Vec::from_iter(text.chars()).chunks(length) {
                reader.push(&String::from_iter(part)).iter().for_each(|piece| reply.add(piece));
            }
            reader.finish().iter().for_each(|piece| reply.add(piece));
            reply
        });
        assert!(rest.iter().all(|cut| *cut == whole), "{whole:?} but {rest:?}");
        let calls = whole.calls.into_iter().map(|call| json!([call.name, call.arguments])).collect();
        (whole.thinking, whole.content, calls)
    }

    #[test]
    fn thinking_is_parted_from_content() {
        let parts = |thinking: &str, content: &str| (thinking.into(), content.into(), json!([]));
        assert_eq!(read("\n<think>\na < 水\n</think>\n\nb \n", false, false), parts("a < 水", "b \n"));
        assert_eq!(read("a\n</think>\n\nb</think>", true, true), parts("a", "b</think>"));
        assert_eq!(read("cut off </thi", true, false), parts("cut off </thi", ""));
    }

    #[test]
    fn what_is_no_call_stays_as_it_was_written() {
        for text in [
            " <thin ice> <think>a</think> ",
            "a \n<tool_call>{\"name\": 1}</tool_call> b",
            "a\n<tool_call>\n{\"name\": \"level\"",
            "{\"name\": \"Ada\", \"parameters\": {}}",
            "{ no JSON",
            "  ",
        ] {
            assert_eq!(read(text, false, true), (String::new(), text.into(), json!([])));
        }
        let call = "<tool_call>{\"name\": \"level\", \"arguments\": {}}</tool_call>";
        assert_eq!(read(call, false, false).1, call);
    }

    #[test]
    fn each_form_of_call_is_read() {
        let qwen = "<tool_call>\n{\"name\": \"level\", \"arguments\": {\"zip\": \"07\"}}\n</tool_call>";
        let twice = json!([["level", {"zip": "07"}], ["level", {"zip": "07"}]]);
        assert_eq!(
            read(&format!("Wait.\n{qwen}\n{qwen}\n"), false, true),
            ("".into(), "Wait.".into(), twice.clone())
        );
        let llama = "{\"name\": \"level\", \"parameters\": {\"zip\": \"07\"}}";
        assert_eq!(read(&format!("{llama}; {llama}"), false, true), ("".into(), "".into(), twice));

        let values = [("zip", "7"), ("note", "null"), ("days", "7"), ("tide", "True"), ("text", " a\n\nb")];
        let body = values.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
        let xml = format!("hm</think>\n\n<tool_call>\n<function=level>\n{body}</function>\n</tool_call>");
        let arguments = json!({"zip": "7", "note": null, "days": 7, "tide": true, "text": " a\n\nb"});
        assert_eq!(read(&xml, true, true), ("hm".into(), "".into(), json!([["level", arguments]])));
    }
}
