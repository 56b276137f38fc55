//! Each family's reply format, as data. A new family is one more constant, and a line in `of`.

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
}

#[derive(Clone, Copy, Debug)]
pub struct ReplyFormat {
    /// The tags that open and close it.
    pub thinking: [&'static str; 2],
    pub calls: &'static [Syntax],
    /// The parts of calls that a tokenizer may mark as special.
    pub call_tokens: &'static [&'static str],
    /// Tokens with which the model hands over to a tool.
    pub end_tokens: &'static [&'static str],
    pub history: History,
}

/// Qwen, Llama 3, GLM-4.5, and most fine-tunes.
const COMMON: ReplyFormat = ReplyFormat {
    thinking: ["<think>", "</think>"],
    calls: &[Syntax::Tagged, Syntax::Function, Syntax::Bare],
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
    call_tokens: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    end_tokens: &[],
    history: History::ShortIds,
    ..COMMON
};

const MAGISTRAL: ReplyFormat = ReplyFormat { thinking: ["[THINK]", "[/THINK]"], ..MISTRAL };

/// ChatGLM3 to GLM-4-0414.
const GLM: ReplyFormat = ReplyFormat {
    calls: &[Syntax::NamedLine, Syntax::Bare],
    call_tokens: &["<|assistant|>"],
    history: History::Metadata,
    ..COMMON
};

impl ReplyFormat {
    pub fn of(template_source: &str) -> Self {
        let has = |text| template_source.contains(text);
        match () {
            () if has("<tool_call>") => COMMON,
            () if has("[THINK]") => MAGISTRAL,
            () if has("[TOOL_CALLS]") || has("[AVAILABLE_TOOLS]") => MISTRAL,
            () if has("[gMASK]") || has("<|observation|>") => GLM,
            () => COMMON,
        }
    }
}
