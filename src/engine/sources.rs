//! What a model says about itself, in either container.

use std::path::Path;

use super::options::{Draft, Options};
use crate::{
    checkpoint::{
        Config,
        gguf::{self, Companions},
        hub::{ADAPTER_CONFIG, HubOptions, Repository},
    },
    error::{Error, Result},
    model::Adapter,
    text::Tokenizer,
};

/// A model's files and its adapter. An adapter that is named as the model names its base.
pub fn locate(name: &str, options: &Options) -> Result<(Repository, Option<Adapter>)> {
    let named = Repository::locate(name, &options.hub())?;
    let hub = |revision| HubOptions { revision, ..options.hub() };
    if named.holds()?.model {
        let Some(lora) = &options.lora else { return Ok((named, None)) };
        let repository = Repository::locate(lora, &hub(None))?;
        if !repository.holds()?.adapter {
            return Err(Error::InvalidInput(format!(
                "--lora takes a PEFT adapter, but {lora} has no {ADAPTER_CONFIG}"
            )));
        }
        return Ok((named, Some(Adapter::open(repository)?)));
    }
    let lacks_base = |problem: String| {
        Error::InvalidInput(format!(
            "{name} is a LoRA adapter, and {problem}; give its base as the model, and the adapter with --lora"
        ))
    };
    if options.lora.is_some() {
        return Err(lacks_base("cannot take another".into()));
    }
    let adapter = Adapter::open(named)?;
    let (Some(base), revision) = adapter.base()? else {
        return Err(lacks_base("does not name its base".into()));
    };
    match Repository::locate(&base, &hub(revision)) {
        Ok(repository) if repository.holds()?.model => Ok((repository, Some(adapter))),
        Ok(_) => Err(lacks_base(format!("so is its base, {base}"))),
        Err(Error::Interrupted) => Err(Error::Interrupted),
        Err(error) => Err(lacks_base(format!("its base cannot be opened ({error})"))),
    }
}

pub struct Sources {
    pub config: Config,
    pub generation: Config,
    pub companions: Companions,
    /// Of a GGUF file, until it is made a tokenizer.
    vocabulary: Option<gguf::Vocabulary>,
}

impl Sources {
    pub fn read(repository: &Repository, options: &Options) -> Result<Self> {
        let Some(files) = repository.gguf() else {
            let read = |name| Config::read(&repository.folder().join(name));
            return Ok(Self {
                config: read("config.json")?,
                generation: read("generation_config.json")?,
                companions: Companions::default(),
                vocabulary: None,
            });
        };
        let mut description = gguf::describe(repository, &files.parts)?;
        let wants_head = matches!(options.draft, Draft::Auto | Draft::Mtp) && options.mtp_from.is_none();
        let companions = Companions::find(repository, &mut description, [!options.text_only, wants_head])?;
        let gguf::Description { config, generation, vocabulary, .. } = description;
        Ok(Self { config, generation, companions, vocabulary: Some(vocabulary) })
    }

    pub fn take_tokenizer(&mut self, repository: &Repository) -> Result<Tokenizer> {
        self.vocabulary.take().map_or_else(|| Tokenizer::open(repository.folder()), Tokenizer::from_gguf)
    }
}

/// The model need have no weights, nor be of a family that runs.
pub fn open_tokenizer(name: &str, options: &Options) -> Result<Tokenizer> {
    let folder = Path::new(name);
    if ["tokenizer.json", "tokenizer_config.json"].iter().any(|file| folder.join(file).exists()) {
        return Tokenizer::open(folder);
    }
    let (repository, adapter) = locate(name, options)?;
    if let Some(folder) = adapter.as_ref().and_then(Adapter::tokenizer_folder) {
        return Tokenizer::open_for(folder, repository.folder());
    }
    match repository.gguf() {
        Some(files) => Tokenizer::from_gguf(gguf::vocabulary(&repository, &files.parts)?),
        None => Tokenizer::open(repository.folder()),
    }
}
