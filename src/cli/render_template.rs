//! `sluice render-template`: renders a chat template, for scripts/check_templates.py.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    input,
    outcome::{Failure, Outcome},
    output,
};
use crate::text::{Message, render_template};

#[derive(clap::Args)]
pub struct Args {
    template: PathBuf,
}

/// What comes on standard input.
#[derive(Deserialize)]
struct Conversation {
    messages: Vec<Message>,
    variables: Map<String, Value>,
}

pub fn run(args: &Args) -> Outcome {
    let source = input::read_text(Some(&args.template), usize::MAX)?;
    let Conversation { messages, variables } = serde_json::from_str(&input::read_text(None, usize::MAX)?)
        .map_err(|cause| Failure::Usage(cause.to_string()))?;
    Ok(output::print(render_template(&source, &messages, &variables)?)?)
}
