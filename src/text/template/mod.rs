//! Chat templates, rendered as transformers' Jinja environment renders them.

mod json;
mod printing;
mod python;
mod queue;
mod sources;

use std::collections::HashSet;

use minijinja::{Environment, ErrorKind, State, syntax::SyntaxConfig, value::Serde};
use serde_json::{Value, json};

pub use python::is_blank;
pub use sources::{configured_sources, default_source, tool_use_source};

use self::printing::{check_printable, invalid, printed};
use super::message::{Message, Variables};
use crate::error::{Error, Result};

const NAME: &str = "template";

/// Fuel bounds a hostile template's time and memory: a unit is one instruction, or 64 bytes made.
/// A template gets the least, and more for what it is given.
const LEAST_FUEL: u64 = 1_000_000;
const FUEL_FOR_A_VALUE: u64 = 4000;
const MOST_FUEL: u64 = 10_000_000;

/// Renders a template that belongs to no model, so `variables` must hold any `bos_token` it reads.
pub fn render_template(source: &str, messages: &[Message], variables: &Variables) -> Result<String> {
    let mut all = variables.clone();
    all.insert("messages".into(), messages.iter().map(|message| message.for_template(true)).collect());
    Template::new(source)?.render(all)
}

/// As a template's `tojson` writes it.
pub fn to_json(value: &Value) -> Result<String> {
    Template::new("{{ value | tojson }}")?.render(Variables::from_iter([("value".into(), value.clone())]))
}

fn fuel_for(value: &Value) -> u64 {
    FUEL_FOR_A_VALUE
        + match value {
            Value::String(text) => text.len() as u64 / 4,
            Value::Array(items) => items.iter().map(fuel_for).sum(),
            Value::Object(fields) => fields.values().map(fuel_for).sum(),
            _ => 0,
        }
}

/// A compiled chat template.
pub struct Template {
    environment: Environment<'static>,
    variables: HashSet<String>,
}

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(explain)?);
        environment.set_formatter(|output, state, value| {
            check_printable(state, value, 0)?;
            minijinja::escape_formatter(output, state, value)
        });
        environment.add_filter("string", printed);
        environment.add_filter("tojson", json::tojson);
        environment.add_function("raise_exception", raise_exception);
        python::install(&mut environment);

        // Jinja reads every kind of line end as a line feed.
        let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source)).map_err(explain)?;
        let variables = environment.get_template(NAME).map_err(explain)?.undeclared_variables(false);
        Ok(Self { environment, variables })
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    /// False only for a variable that it cannot possibly read.
    pub fn mentions(&self, variable: &str) -> bool {
        self.environment.get_template(NAME).is_ok_and(|template| template.source().contains(variable))
    }

    pub fn render(&self, variables: Variables) -> Result<String> {
        let defaults =
            [("tools", Value::Null), ("documents", Value::Null), ("add_generation_prompt", json!(true))];
        let mut context: Variables = defaults.into_iter().map(|(name, value)| (name.into(), value)).collect();
        context.extend(variables);
        let mut environment = self.environment.clone();
        environment.set_fuel(Some((LEAST_FUEL + context.values().map(fuel_for).sum::<u64>()).min(MOST_FUEL)));
        environment.get_template(NAME).and_then(|template| template.render(Serde(&context))).map_err(explain)
    }
}

/// `{% generation %}` marks answers for training. For rendering it is only a scope, as `with` is.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, rest)| {
        let tag = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") if index > 0 => rest.replacen("generation", "with", 1),
            _ => rest.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

/// A template's own exception, whose words are meant for the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

fn raise_exception(state: &State, message: &minijinja::Value) -> Result<String, minijinja::Error> {
    Err(invalid("exception").with_source(Raised(printed(state, message)?)))
}

fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    Error::Template(match causes.find_map(|cause| cause.downcast_ref::<Raised>()) {
        Some(raised) => raised.to_string(),
        None if error.kind() == ErrorKind::OutOfFuel => "it takes too long or writes too much".into(),
        None => error.to_string(),
    })
}
