//! The method in use for each format and row count, and those that tuning found best on an adapter.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    choices::{TOKEN_CLASSES, candidates, token_class},
    method::Method,
};
use crate::{
    backend::{
        gpu::{capabilities::Capabilities, device::Gpu},
        remembered::Remembered,
    },
    quant::Format,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub format: Format,
    pub tokens: u32,
    pub method: Method,
}

/// How far the tuning of a format has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// From the largest row count down.
    pub classes_done: usize,
    /// The tries at the next class that never came to an end.
    pub broken_tries: u32,
}

impl Progress {
    pub const DONE: Self = Self { classes_done: TOKEN_CLASSES.len(), broken_tries: 0 };
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub progress: BTreeMap<Format, Progress>,
    /// One for each format and class of row counts.
    choices: Vec<Choice>,
}

impl Tuning {
    pub fn defaults(gpu: &Gpu) -> Self {
        let choice = |format, tokens| Choice {
            format,
            tokens,
            method: candidates(&gpu.capabilities, format, tokens)[0],
        };
        let choices = Format::all().flat_map(|format| TOKEN_CLASSES.map(|tokens| choice(format, tokens)));
        Self { progress: BTreeMap::new(), choices: choices.collect() }
    }

    /// Where this adapter's tuning is kept, unless `SLUICE_TUNING` takes its place.
    pub fn file(gpu: &Gpu) -> Option<Remembered> {
        gpu.remembered("tuning").filter(|_| !is_asked_for("off") && !is_asked_for("matrix-units"))
    }

    pub fn for_adapter(gpu: &Gpu) -> Self {
        if is_asked_for("matrix-units") {
            let mut tuning = Self::defaults(gpu);
            for choice in &mut tuning.choices {
                let mut methods = candidates(&gpu.capabilities, choice.format, choice.tokens).into_iter();
                choice.method = methods
                    .find(|method| matches!(method, Method::Cooperative { .. }))
                    .unwrap_or(choice.method);
            }
            return tuning;
        }
        let saved = Self::file(gpu).and_then(|file| file.read::<Self>());
        saved.and_then(|saved| saved.checked(gpu)).unwrap_or_else(|| Self::defaults(gpu))
    }

    /// Gives nothing if it names a method that this device cannot run.
    pub fn checked(self, gpu: &Gpu) -> Option<Self> {
        let mut tuning = Self { progress: self.progress, ..Self::defaults(gpu) };
        let is_sound = self.choices.into_iter().all(|choice| tuning.choose(&gpu.capabilities, choice));
        is_sound.then_some(tuning)
    }

    /// Refuses a method that is no candidate, since nothing has proved it right.
    pub fn choose(&mut self, capabilities: &Capabilities, choice: Choice) -> bool {
        let place = self
            .choices
            .iter_mut()
            .find(|known| (known.format, known.tokens) == (choice.format, choice.tokens));
        let place =
            place.filter(|_| candidates(capabilities, choice.format, choice.tokens).contains(&choice.method));
        place.map(|place| *place = choice).is_some()
    }

    pub fn method(&self, format: Format, tokens: u32) -> Method {
        self.choices[format.index() * TOKEN_CLASSES.len() + token_class(tokens).ilog2() as usize].method
    }

    /// Each method that is in use for a format, once.
    pub fn methods(&self, format: Format) -> Vec<Method> {
        let mut methods = TOKEN_CLASSES.map(|tokens| self.method(format, tokens)).to_vec();
        methods.dedup();
        methods
    }
}

fn is_asked_for(setting: &str) -> bool {
    std::env::var_os("SLUICE_TUNING").is_some_and(|value| value == setting)
}
