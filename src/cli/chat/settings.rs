//! What `/set` and `/think` change.

use std::str::FromStr;

use crate::{
    engine::{Model, Request},
    error::{Error, Result},
    question::set_effort,
};

pub fn list(usual: &Request, model: &Model) -> String {
    let sampling = usual.sampling.named().into_iter().zip(model.sampling.named());
    let sampling =
        sampling.map(|((name, set), (_, own))| (name, set.or(own.map(|own| own + " (the model's own)"))));
    let all = sampling.chain([("max-tokens", usual.max_tokens.map(|count| count.to_string()))]);
    let lines = all.map(|(name, value)| format!("{name:18} {}\n", value.as_deref().unwrap_or("not set")));
    String::from_iter(lines) + "/set NAME default undoes a change"
}

fn parse<T: FromStr>(name: &str, value: &str, at_start: Option<T>) -> Result<Option<T>> {
    let wrong =
        |_| Error::InvalidInput(format!("{name} cannot be {value}; give a number that suits it, or default"));
    if value == "default" { Ok(at_start) } else { value.parse().map(Some).map_err(wrong) }
}

pub fn set(usual: &mut Request, at_start: &Request, typed: &str) -> Result<String> {
    let words = Vec::from_iter(typed.split([' ', '\t', '=']).filter(|word| !word.is_empty()));
    // The longer form is ollama's.
    let ([name, value] | ["parameter", name, value]) = words[..] else {
        return Err(Error::InvalidInput(
            "write it like /set temperature 0.7; /set alone lists the names".into(),
        ));
    };
    let name = name.trim_start_matches('-').replace('_', "-");
    let mut sampling = usual.sampling;
    match name.as_str() {
        "temperature" | "temp" => sampling.temperature = parse(&name, value, at_start.sampling.temperature)?,
        "top-k" => sampling.top_k = parse(&name, value, at_start.sampling.top_k)?,
        "top-p" => sampling.top_p = parse(&name, value, at_start.sampling.top_p)?,
        "min-p" => sampling.min_p = parse(&name, value, at_start.sampling.min_p)?,
        "repeat-penalty" => sampling.repeat_penalty = parse(&name, value, at_start.sampling.repeat_penalty)?,
        "presence-penalty" => {
            sampling.presence_penalty = parse(&name, value, at_start.sampling.presence_penalty)?
        }
        "frequency-penalty" => {
            sampling.frequency_penalty = parse(&name, value, at_start.sampling.frequency_penalty)?
        }
        "repeat-last-n" => sampling.repeat_last_n = parse(&name, value, at_start.sampling.repeat_last_n)?,
        "seed" => sampling.seed = parse(&name, value, at_start.sampling.seed)?,
        "max-tokens" => usual.max_tokens = parse(&name, value, at_start.max_tokens)?,
        _ => {
            return Err(Error::InvalidInput(format!(
                "there is no setting {name}; /set alone lists the names"
            )));
        }
    }
    sampling.check()?;
    usual.sampling = sampling;
    Ok(format!("{name} is now {value}"))
}

pub fn think(usual: &mut Request, model: &Model, word: &str) -> Result<String> {
    const SWITCH: &str = "enable_thinking";
    const LEVEL: &str = "reasoning_effort";
    let tokenizer = &model.tokenizer;
    if !tokenizer.template_reads(SWITCH) && !tokenizer.template_reads(LEVEL) {
        return Err(Error::InvalidInput("this model's chat template has no switch for thinking".into()));
    }
    let mut variables = usual.template_variables.clone();
    variables.shift_remove(LEVEL);
    variables.insert(SWITCH.into(), true.into());
    let refusal = || Error::InvalidInput("after /think, say on, off, low, medium, high, hide or show".into());
    match word {
        "" | "on" => {}
        "off" | "minimal" | "low" | "medium" | "high" | "xhigh" | "max" => {
            let effort = if word == "off" { "none" } else { word };
            set_effort(effort, tokenizer, &mut variables).map_err(|_| refusal())?;
        }
        _ => return Err(refusal()),
    }
    let state = match variables.get(LEVEL).and_then(|level| level.as_str()) {
        Some(level) => format!("at the level {level}"),
        None => if variables[SWITCH] == true { "on" } else { "off" }.into(),
    };
    usual.template_variables = variables;
    Ok(format!("thinking is {state}"))
}
