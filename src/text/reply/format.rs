//! Each family's reply format, as data. A new family is one more constant, and a line in `of`.

use super::{braced, harmony};

/// How calls are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syntax {
    /// `<tool_call>` around a JSON object, `<function=NAME>…`, or a name and `<arg_key>`s.
    Tagged,
    /// `<function=NAME>…</function>` with its opening tag forgotten.
    Function,
    /// `{"name": …, "parameters": …}` as the whole answer, or after `<|python_tag|>`.
    Bare,
    /// `[TOOL_CALLS]`, then a JSON list, or `NAME[ARGS]{…}`.
    Bracketed,
    /// A line that is the tool's name, then a JSON object.
    NamedLine,
    /// `<|tool_call>call:NAME{key:<|"|>text<|"|>}<tool_call|>`.
    Braced,
    /// A JSON list between these two.
    Listed([&'static str; 2]),
    /// What opens the calls, opens a call, parts its name from its JSON, closes it, and closes them.
    Sectioned(&'static [&'static str; 5]),
}

/// The one form that a family's template writes, to which a grammar holds its calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notation {
    JsonInTags,
    Parameters,
    KeysAndValues,
    Bare,
    /// With what opens and closes the list.
    Listed([&'static str; 2]),
    BracketedNames,
    NamedLine,
    Harmony,
    Braced,
    Sectioned {
        tags: &'static [&'static str; 5],
        is_numbered: bool,
    },
}

/// How earlier calls and their results go back in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum History {
    /// As `tool_calls`, and messages in the role `tool`.
    Standard,
    /// Likewise, but each call's id must be nine letters and digits.
    ShortIds,
    /// Each call as a turn with the tool's name as its `metadata`, and results in the role `observation`.
    Metadata,
    /// Each call's id is `functions.NAME:NUMBER`, and nothing else names the tool.
    NamedIds,
    /// A turn with a call has thinking or content, but not both.
    OneText,
}

#[derive(Clone, Copy, Debug)]
pub struct ReplyFormat {
    /// The tags that open and close it.
    pub thinking: [&'static str; 2],
    /// Other tokens that part an answer, which a tokenizer may mark as special.
    pub layout_tokens: &'static [&'static str],
    /// Harmony's say what each part is, in place of `thinking` and `calls`.
    pub has_headers: bool,
    /// The first is the family's own.
    pub calls: &'static [Syntax],
    pub notation: Notation,
    /// The parts of calls that a tokenizer may mark as special.
    pub call_tokens: &'static [&'static str],
    /// Tokens with which the model hands over to a tool.
    pub end_tokens: &'static [&'static str],
    pub history: History,
}

/// Qwen, Llama 3, GLM-4.5, and most fine-tunes.
const COMMON: ReplyFormat = ReplyFormat {
    thinking: ["<think>", "</think>"],
    layout_tokens: &[],
    has_headers: false,
    calls: &[Syntax::Tagged, Syntax::Function, Syntax::Bare],
    notation: Notation::JsonInTags,
    call_tokens: &[
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
        "<|python_tag|>",
    ],
    end_tokens: &["<|eom_id|>", "<|observation|>"],
    history: History::Standard,
};

const MISTRAL: ReplyFormat = ReplyFormat {
    calls: &[Syntax::Bracketed, Syntax::Bare],
    notation: Notation::Listed(["[TOOL_CALLS][", "]"]),
    call_tokens: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    end_tokens: &[],
    history: History::ShortIds,
    ..COMMON
};

const MAGISTRAL: ReplyFormat = ReplyFormat { thinking: ["[THINK]", "[/THINK]"], ..MISTRAL };

/// ChatGLM3 to GLM-4-0414.
const GLM: ReplyFormat = ReplyFormat {
    calls: &[Syntax::NamedLine, Syntax::Bare],
    notation: Notation::NamedLine,
    call_tokens: &["<|assistant|>"],
    history: History::Metadata,
    ..COMMON
};

const HARMONY: ReplyFormat = ReplyFormat {
    thinking: ["<|channel|>analysis<|message|>", harmony::END],
    layout_tokens: harmony::TOKENS,
    has_headers: true,
    calls: &[],
    notation: Notation::Harmony,
    call_tokens: &[],
    end_tokens: &["<|return|>", "<|call|>"],
    history: History::OneText,
};

const GEMMA: ReplyFormat = ReplyFormat {
    thinking: ["<|channel>thought", "<channel|>"],
    layout_tokens: &["<|channel>"],
    calls: &[Syntax::Braced],
    notation: Notation::Braced,
    call_tokens: &["<|tool_call>", "<tool_call|>", braced::QUOTE],
    end_tokens: &["<|tool_response>"],
    ..COMMON
};

const KIMI_TAGS: &[&str; 5] = &[
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
];
const KIMI: ReplyFormat = ReplyFormat {
    calls: &[Syntax::Sectioned(KIMI_TAGS)],
    notation: Notation::Sectioned { tags: KIMI_TAGS, is_numbered: true },
    call_tokens: KIMI_TAGS,
    history: History::NamedIds,
    ..COMMON
};

const DEEPSEEK_TAGS: &[&str; 5] = &[
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
];
const DEEPSEEK: ReplyFormat = ReplyFormat {
    calls: &[Syntax::Sectioned(DEEPSEEK_TAGS), Syntax::Tagged, Syntax::Bare],
    notation: Notation::Sectioned { tags: DEEPSEEK_TAGS, is_numbered: false },
    call_tokens: DEEPSEEK_TAGS,
    ..COMMON
};

const PHI_TAGS: [&str; 2] = ["<|tool_call|>", "<|/tool_call|>"];
/// Phi-4-mini. Its template cannot write calls, so it may copy the tagged form that earlier ones get.
const PHI: ReplyFormat = ReplyFormat {
    calls: &[Syntax::Listed(PHI_TAGS), Syntax::Tagged, Syntax::Bare],
    notation: Notation::Listed(["<|tool_call|>[", "]<|/tool_call|>"]),
    call_tokens: &PHI_TAGS,
    ..COMMON
};

impl ReplyFormat {
    pub fn of(template_source: &str) -> Self {
        let has = |text| template_source.contains(text);
        let format = match () {
            () if has("<tool_call>") => COMMON,
            () if has("<|channel|>") && has("<|return|>") => HARMONY,
            () if has("<|tool_call>") => GEMMA,
            () if has(KIMI_TAGS[0]) => KIMI,
            () if has(DEEPSEEK_TAGS[0]) => DEEPSEEK,
            () if has("<|/tool|>") => PHI,
            () if has("[THINK]") => MAGISTRAL,
            () if has("[TOOL_CALLS]") || has("[AVAILABLE_TOOLS]") => MISTRAL,
            () if has("[gMASK]") || has("<|observation|>") => GLM,
            () => COMMON,
        };
        let notation = match format.notation {
            Notation::JsonInTags if has("<tool_call>") && has("<function=") => Notation::Parameters,
            Notation::JsonInTags if has("<arg_key>") => Notation::KeysAndValues,
            Notation::JsonInTags if has("ipython") && !has("<tool_call>") => Notation::Bare,
            Notation::Listed(_) if has("[ARGS]") => Notation::BracketedNames,
            usual => usual,
        };
        Self { notation, ..format }
    }

    /// Reads no call in a form that a grammar has not held to its schema.
    pub fn only_as_written(self) -> Self {
        let calls = if self.notation == Notation::Bare {
            &[Syntax::Bare]
        } else {
            &self.calls[..self.calls.len().min(1)]
        };
        Self { calls, ..self }
    }

    /// The special tokens that an answer shows.
    pub fn tags(&self, with_calls: bool) -> Vec<&'static str> {
        [&self.thinking[..], self.layout_tokens, if with_calls { self.call_tokens } else { &[] }].concat()
    }
}
