//! Writes what an answer is held to as a grammar, in llguidance's dialect of Lark.

use serde_json::{Value, json};

use super::{
    closing::closed,
    rules::{MAX_SCHEMA_BYTES, Rules, json_rule, literal},
    unquoted::{self, Tags},
};
use crate::{
    error::{Error, Result},
    text::reply::{Notation, ReplyFormat, ReplyStart},
};

const ANY_TEXT: &str = "/(?s:.*)/";

/// Which calls an answer may make.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Calls {
    #[default]
    Optional,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default)]
pub struct Constraint {
    /// For the content.
    pub schema: Option<Value>,
    pub calls: Calls,
    pub allows_one_call_only: bool,
}

/// A call, in the grammar's terms.
struct Call {
    /// The text by which one is known in free text.
    opening: String,
    rest: String,
}

impl Constraint {
    pub fn binds(&self, tools: &[Value]) -> bool {
        self.schema.is_some()
            || self.calls != Calls::Optional
            || tools.iter().any(|tool| function(tool)["strict"] == true)
    }

    /// With `may_think`, the model may open its thinking itself.
    pub fn lark(
        &self,
        format: &ReplyFormat,
        start: ReplyStart,
        may_think: bool,
        tools: &[Value],
    ) -> Result<String> {
        if start.is_continued {
            return Err(Error::InvalidInput("a message that is continued cannot be held to a schema".into()));
        }
        let mut rules = Rules::default();
        let is_offered =
            |tool: &&Value| !matches!(&self.calls, Calls::Named(name) if function(tool)["name"] != **name);
        let calls = tools.iter().filter(is_offered).map(|tool| rules.call(format.notation, function(tool)));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let mut answers = Vec::new();
        if let Some(schema) = self.schema.as_ref().filter(|_| self.calls == Calls::Optional) {
            let header = if format.has_headers {
                r#""<|channel|>final" " <|constrain|>json"? "<|message|>" "#
            } else {
                ""
            };
            answers.push(format!("{header}{}", rules.add(&json_rule(&closed(schema), true))));
        }
        let start = match answers.is_empty() && self.calls == Calls::Optional {
            true => rules.free_text_with(format.notation, &calls),
            false => {
                answers.extend(
                    (!calls.is_empty()).then(|| self.calls_alone(format.notation, &calls, &mut rules)),
                );
                format!("{} ({})", rules.thinking(format, start.is_thinking, may_think), answers.join(" | "))
            }
        };
        if rules.text.len() > MAX_SCHEMA_BYTES {
            return Err(Error::InvalidInput(format!(
                "the schemas are too costly: they take more than {MAX_SCHEMA_BYTES} bytes"
            )));
        }
        Ok(format!("start: {start}\n{}", rules.text))
    }

    fn calls_alone(&self, notation: Notation, calls: &[Call], rules: &mut Rules) -> String {
        let each = calls.iter().map(|call| format!("{} {}", literal(&call.opening), call.rest));
        let call = rules.add(&Vec::from_iter(each).join(" | "));
        let is_one =
            self.allows_one_call_only || self.calls != Calls::Optional && self.calls != Calls::Required;
        let (before, between, after) = notation.around_calls();
        let more = between.filter(|_| !is_one).map(|between| format!("({} {call})*", literal(between)));
        format!("{} {call} {} {}", literal(before), more.unwrap_or_default(), literal(after))
    }
}

fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

impl Notation {
    /// What comes before the calls, between two if there may be several, and after them.
    fn around_calls(self) -> (&'static str, Option<&'static str>, &'static str) {
        match self {
            Self::JsonInTags | Self::Parameters | Self::KeysAndValues => ("", Some("\n"), ""),
            Self::BracketedNames | Self::Braced => ("", Some(""), ""),
            Self::Bare | Self::NamedLine => ("", None, ""),
            Self::Harmony => ("<|channel|>commentary ", None, ""),
            Self::Listed([opening, closing]) => (opening, Some(", "), closing),
            Self::Sectioned { tags, .. } => (tags[0], Some(""), tags[4]),
        }
    }
}

impl Rules {
    fn thinking(&mut self, format: &ReplyFormat, is_thinking: bool, may_think: bool) -> String {
        let [opening, closing] = format.thinking;
        let gap = if format.has_headers { r#""<|start|>assistant""# } else { r"/\n{1,2}/?" };
        match (is_thinking, may_think) {
            (true, _) => format!("{} {gap}", self.until(ANY_TEXT, closing)),
            (false, true) => {
                format!(r#"("\n"? {} {} {gap})?"#, literal(opening), self.until(ANY_TEXT, closing))
            }
            (false, false) => r#""\n"?"#.into(),
        }
    }

    /// Anything, thinking included, but what opens a call must go on as one.
    fn free_text_with(&mut self, notation: Notation, calls: &[Call]) -> String {
        let (before, between, after) = notation.around_calls();
        let whole = |call: &Call| format!("{} {}", literal(&call.opening), call.rest);
        let any = self.add(&Vec::from_iter(calls.iter().map(whole)).join(" | "));
        let call = match notation {
            Notation::Bare => return format!(r"{any} | /[^{{\s](?s:.*)/"),
            Notation::Listed(_) | Notation::Sectioned { .. } => {
                let between = literal(between.unwrap_or_default());
                format!("{} {any} ({between} {any})* {}", self.until(ANY_TEXT, before), literal(after))
            }
            _ => {
                let each = calls.chunk_by(|a, b| a.opening == b.opening).map(|alike| {
                    let rests = Vec::from_iter(alike.iter().map(|call| call.rest.as_str())).join(" | ");
                    format!("{} ({rests})", self.until(ANY_TEXT, &alike[0].opening))
                });
                Vec::from_iter(each).join(" | ")
            }
        };
        format!("({call})* {ANY_TEXT}")
    }

    fn call(&mut self, notation: Notation, function: &Value) -> Result<Call> {
        let name = function["name"].as_str().unwrap_or_default();
        let is_strict = function["strict"] == true;
        let mut schema = match &function["parameters"] {
            Value::Object(fields) => Value::Object(fields.clone()),
            _ => json!({"additionalProperties": false}),
        };
        schema["type"] = "object".into();
        let mut schema = closed(&schema);
        if schema["properties"] == json!({})
            && schema.get("additionalProperties").is_none()
            && schema.get("required").is_none()
        {
            schema["additionalProperties"] = false.into();
        }
        let refused = |why| {
            Error::InvalidInput(format!(
                "the tool `{name}` cannot be held to its schema in this model's form of call: {why}"
            ))
        };
        let mut unquoted = |tags| unquoted::arguments(self, &schema, tags, is_strict).map_err(refused);
        let arguments = match notation {
            Notation::Parameters => unquoted(Tags::Parameters)?,
            Notation::KeysAndValues => unquoted(Tags::KeysAndValues)?,
            Notation::Braced => unquoted(Tags::Braced)?,
            _ => self.add(&json_rule(&schema, is_strict)),
        };
        let object = |key| format!(r#""name": {}, "{key}": "#, literal(name));
        let (opening, head, tail): (&str, _, &str) = match notation {
            Notation::JsonInTags => {
                ("<tool_call>", format!("\n{{{}", object("arguments")), "}\n</tool_call>")
            }
            Notation::Parameters => {
                ("<tool_call>", format!("\n<function={name}>\n"), "</function>\n</tool_call>")
            }
            Notation::KeysAndValues => ("<tool_call>", name.into(), r"</tool_call>"),
            Notation::Bare => ("{", object("parameters"), "}"),
            Notation::Listed(_) => ("{", object("arguments"), "}"),
            Notation::BracketedNames => ("[TOOL_CALLS]", format!("{name}[ARGS]"), ""),
            Notation::NamedLine => (&format!("{name}\n"), String::new(), ""),
            Notation::Braced => ("<|tool_call>", format!("call:{name}"), "<tool_call|>"),
            Notation::Harmony => {
                let header = r#"(" "? "<|channel|>" ("commentary" | "analysis"))? (" json" | " "? "<|constrain|>json")? "<|message|>""#;
                let rest = self.add(&format!("{} {header} {arguments}", literal(name)));
                return Ok(Call { opening: "to=functions.".into(), rest });
            }
            Notation::Sectioned { tags, is_numbered: true } => {
                let [head, separator, closing] =
                    [&format!("functions.{name}:"), tags[2], tags[3]].map(literal);
                let rest = self.add(&format!("{head} /[0-9]{{1,4}}/ {separator} {arguments} {closing}"));
                return Ok(Call { opening: tags[1].into(), rest });
            }
            Notation::Sectioned { tags, .. } => (tags[1], format!("{name}{}", tags[2]), tags[3]),
        };
        let rest = self.add(&format!("{} {arguments} {}", literal(&head), literal(tail)));
        Ok(Call { opening: opening.into(), rest })
    }
}
