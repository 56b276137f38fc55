//! PEFT's LoRA adapters, which run beside a base model's untouched weights.

mod experts;
mod factors;
mod layouts;
mod options;
mod rewrite;
mod stored;

use std::path::Path;

use self::{options::Options, stored::Stored};
use crate::{
    checkpoint::{
        Config, Tensor, Tensors,
        hub::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Repository},
    },
    error::Result,
    model::{families::program_for, leftovers::warn_of_unread},
    program::Program,
};

pub struct Adapter {
    pub repository: Repository,
    options: Options,
    tensors: Vec<Tensor>,
}

impl Adapter {
    /// Downloads it, unless its options are refused.
    pub fn open(repository: Repository) -> Result<Self> {
        let options = Options::read(Config::read(&repository.folder().join(ADAPTER_CONFIG))?)?;
        repository.download_files(&[ADAPTER_WEIGHTS.into()])?;
        let tensors = Tensors::in_file(&repository.folder().join(ADAPTER_WEIGHTS))?;
        Ok(Self { repository, options, tensors })
    }

    /// The model that it was trained on, and its revision.
    pub fn base(&self) -> Result<(Option<String>, Option<String>)> {
        let config = &self.options.config;
        Ok((
            // PEFT writes Python's word where the base was never saved.
            config.get("base_model_name_or_path")?.filter(|name: &String| !name.is_empty() && name != "None"),
            config.get("revision")?,
        ))
    }

    /// Its folder, if it brings a tokenizer.
    pub fn tokenizer_folder(&self) -> Option<&Path> {
        Some(self.repository.folder()).filter(|folder| folder.join("tokenizer.json").is_file())
    }

    pub fn settings(&self) -> &serde_json::Map<String, serde_json::Value> {
        &self.options.config.fields
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The program of the base model with the adapter, whose tensors join the base's. With `sees`, pictures
    /// would go through the base's vision tower.
    pub fn apply(&self, base: &Config, tensors: &mut Tensors, sees: bool) -> Result<Program> {
        let Stored { mut factors, replacements } = Stored::sort(&self.tensors, &self.options, sees)?;
        let config = stored::replace(replacements, base, tensors)?;
        let mut program = program_for(&config, tensors)?;
        warn_of_unread(&program, tensors);
        layouts::follow_base(&mut factors, &config)?;
        rewrite::adapt(&mut program, factors, tensors)?;
        Ok(program)
    }
}
