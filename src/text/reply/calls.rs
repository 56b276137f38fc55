//! The forms in which models write a tool call.

use serde_json::{Map, Value};

use super::{
    braced,
    cursor::{Cursor, Miss, Parsed},
    format::Syntax,
    schema::typed,
    tool_call::ToolCall,
};

const OPENING: &str = "<tool_call>";
const CLOSING: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const PYTHON_TAG: &str = "<|python_tag|>";
const BRACKETS: &str = "[TOOL_CALLS]";
const BRACED: &str = "<|tool_call>";
const NEXT_TURN: &str = "<|assistant|>";

/// Where in an answer a call may start.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Place {
    Anywhere,
    LineStart,
    /// Before any content.
    AnswerStart,
}

pub struct Found {
    pub calls: Vec<ToolCall>,
    /// Its tags leave no doubt that a call was meant, whatever it names.
    pub is_regular: bool,
}

/// OpenAI's `tools`.
#[derive(Default)]
pub struct Tools(pub Vec<Value>);

impl Tools {
    fn functions(&self) -> impl Iterator<Item = &Value> {
        self.0.iter().map(|tool| tool.get("function").unwrap_or(tool))
    }

    pub fn find(&self, name: &str) -> Option<&Value> {
        self.functions().find(|function| function["name"] == name)
    }

    fn has_parameter(&self, tool: &str, key: &str) -> bool {
        self.find(tool).is_some_and(|function| function["parameters"]["properties"].get(key).is_some())
    }

    fn argument(&self, tool: &str, key: &str, text: &str) -> (String, Value) {
        let parameters = self.find(tool).map_or(&Value::Null, |function| &function["parameters"]);
        (key.to_owned(), typed(text, parameters, key))
    }
}

impl Syntax {
    /// The texts that a call in this syntax starts with.
    pub(super) fn openings(self, tools: &Tools) -> Vec<(String, Place)> {
        let anywhere = |text: &str| (text.to_owned(), Place::Anywhere);
        match self {
            Self::Tagged => vec![anywhere(OPENING)],
            Self::Function => vec![anywhere(FUNCTION)],
            Self::Bare => vec![("{".into(), Place::AnswerStart), anywhere(PYTHON_TAG)],
            Self::Bracketed => vec![anywhere(BRACKETS)],
            Self::Braced => vec![anywhere(BRACED)],
            Self::Listed([opening, _]) | Self::Sectioned(&[opening, ..]) => vec![anywhere(opening)],
            Self::NamedLine => {
                let names = tools.functions().filter_map(|function| function["name"].as_str());
                let names = names.filter(|name| !name.is_empty());
                names.map(|name| (name.to_owned(), Place::LineStart)).chain([anywhere(NEXT_TURN)]).collect()
            }
        }
    }

    pub(super) fn read(self, text: &mut Cursor, tools: &Tools) -> Parsed<Found> {
        let irregular = |call| Found { calls: vec![call], is_regular: false };
        let regular = |calls| Found { calls, is_regular: true };
        match self {
            Self::Tagged => tagged(text, tools),
            Self::Function => {
                let call = function(text, tools)?;
                text.accept(CLOSING)?;
                Ok(irregular(call))
            }
            Self::Bare => bare(text).map(irregular),
            Self::Bracketed => bracketed(text).map(regular),
            Self::Braced => {
                text.expect(BRACED)?;
                text.expect("call:")?;
                let call = ToolCall::new(text.name()?, braced::read(text)?)?;
                Ok(Found { calls: vec![call], is_regular: text.accept("<tool_call|>")? })
            }
            Self::Listed([opening, closing]) => {
                text.expect(opening)?;
                Ok(Found { calls: listed(text)?, is_regular: text.accept(closing)? })
            }
            Self::Sectioned(tags) => sectioned(text, tags).map(regular),
            Self::NamedLine => {
                text.accept(NEXT_TURN)?;
                let name = text.name()?;
                let blanks = &text.rest[..text.rest.len() - text.rest.trim_start().len()];
                let call = ToolCall::new(name, text.json()?)?;
                if blanks.contains('\n') { Ok(irregular(call)) } else { Err(Miss::Mismatch) }
            }
        }
    }
}

fn tagged(text: &mut Cursor, tools: &Tools) -> Parsed<Found> {
    text.expect(OPENING)?;
    let start = text.rest;
    let call = if text.sees("{")? {
        let mut object = text.json()?;
        // A tool that takes nothing is often called with nothing.
        if object.as_object().is_some_and(|fields| fields.len() == 1) {
            object["arguments"] = Map::new().into();
        }
        ToolCall::from_json(&object)?
    } else if text.sees(FUNCTION)? {
        function(text, tools)?
    } else {
        keys_and_values(text, tools)?
    };
    let body = &start[..start.len() - text.rest.len()];
    Ok(Found { calls: vec![call], is_regular: text.accept(CLOSING)? && !body.contains(CLOSING) })
}

/// A limit does not end a call: cut short, it would pass for one with fewer arguments.
fn is_over(next: Cursor) -> Parsed<bool> {
    Ok(next.sees(CLOSING)? || next.sees(OPENING)? || next.is_done()?)
}

/// Whether `</tool_call>` comes next, and then another call or nothing.
fn is_between_calls(mut next: Cursor) -> Parsed<bool> {
    Ok(next.accept(CLOSING)? && (next.sees(OPENING)? || next.is_done()?))
}

/// Qwen3.5's `<function=NAME><parameter=KEY>VALUE</parameter></function>`.
fn function(text: &mut Cursor, tools: &Tools) -> Parsed<ToolCall> {
    const PARAMETER: &str = "<parameter=";
    const END: &str = "</function>";
    text.expect(FUNCTION)?;
    let name = text.name()?;
    text.expect(">")?;
    let mut arguments = Map::new();
    while text.accept(PARAMETER)? {
        let key = text.until(">")?;
        let is_new =
            |other: &str| other != key && !arguments.contains_key(other) && tools.has_parameter(name, other);
        let value = text.unquoted(
            "</parameter>",
            |next| Ok(next.sees(PARAMETER)? || next.sees(END)? || is_over(next)?),
            |mut next| match () {
                () if next.accept(PARAMETER)? => next.is_name(is_new),
                () if next.accept(END)? => is_over(next),
                () => is_between_calls(next),
            },
        )?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments.extend([tools.argument(name, key, value.strip_suffix('\n').unwrap_or(value))]);
    }
    // A lone opening tag may be prose about it.
    let is_call = text.accept(END)? || text.sees(CLOSING)? || !arguments.is_empty() && is_over(*text)?;
    if is_call { Ok(ToolCall { name: name.to_owned(), arguments }) } else { Err(Miss::Mismatch) }
}

/// GLM-4.5's `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`.
fn keys_and_values(text: &mut Cursor, tools: &Tools) -> Parsed<ToolCall> {
    const KEY: &str = "<arg_key>";
    let name = text.name()?;
    let mut arguments = Map::new();
    while text.accept(KEY)? {
        let key = text.until("</arg_key>")?;
        text.expect("<arg_value>")?;
        let is_new =
            |other: &str| other != key && !arguments.contains_key(other) && tools.has_parameter(name, other);
        let value = text.unquoted(
            "</arg_value>",
            |next| Ok(next.sees(KEY)? || is_over(next)?),
            |mut next| if next.accept(KEY)? { next.is_name(is_new) } else { is_between_calls(next) },
        )?;
        arguments.extend([tools.argument(name, key, value)]);
    }
    // A lone word between the tags may be prose about them.
    let is_call = is_over(*text)? && (!arguments.is_empty() || tools.find(name).is_some());
    if is_call { Ok(ToolCall { name: name.to_owned(), arguments }) } else { Err(Miss::Mismatch) }
}

/// Llama 3's. An object that prose follows is an example, not a call.
fn bare(text: &mut Cursor) -> Parsed<ToolCall> {
    text.accept(PYTHON_TAG)?;
    let call = ToolCall::from_json(&text.json()?)?;
    let stands_alone = text.accept(";")? || text.accept(CLOSING)? || text.sees("{")? || text.is_at_end()?;
    if stands_alone { Ok(call) } else { Err(Miss::Mismatch) }
}

/// Mistral's list, or its newer `NAME[CALL_ID]ID[ARGS]{…}`, in which either token may be missing.
fn bracketed(text: &mut Cursor) -> Parsed<Vec<ToolCall>> {
    text.expect(BRACKETS)?;
    if text.sees("[")? {
        return listed(text);
    }
    let name = text.name()?;
    if text.accept("[CALL_ID]")? {
        text.name()?;
    }
    text.accept("[ARGS]")?;
    Ok(vec![ToolCall::new(name, text.json()?)?])
}

fn listed(text: &mut Cursor) -> Parsed<Vec<ToolCall>> {
    let list = text.json()?;
    let calls = list.as_array().filter(|calls| !calls.is_empty()).ok_or(Miss::Mismatch)?;
    calls.iter().map(ToolCall::from_json).collect()
}

/// Kimi heads a call with `functions.NAME:NUMBER`, and DeepSeek-V3.1 with its name.
fn sectioned(text: &mut Cursor, tags: &[&str; 5]) -> Parsed<Vec<ToolCall>> {
    let [opening, call_opening, separator, call_closing, closing] = *tags;
    text.expect(opening)?;
    let mut calls = Vec::new();
    while text.accept(call_opening)? {
        let head = text.name()?;
        text.expect(separator)?;
        let mut name = head.strip_prefix("functions.").unwrap_or(head);
        if let Some((unnumbered, number)) = name.rsplit_once(':')
            && number.parse::<u32>().is_ok()
        {
            name = unnumbered;
        }
        // DeepSeek-V3 and R1 name the tool here, and fence its arguments.
        if !text.sees("{")? {
            name = text.name()?;
            text.expect("```json")?;
        }
        calls.push(ToolCall::new(name, text.json()?)?);
        text.accept("```")?;
        text.accept(call_closing)?;
    }
    text.accept(closing)?;
    if calls.is_empty() { Err(Miss::Mismatch) } else { Ok(calls) }
}
