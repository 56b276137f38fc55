//! What a model says about itself, in either container.

use std::path::Path;

use super::options::{Draft, Options};
use crate::{
    checkpoint::{
        Config,
        gguf::{self, Companions},
        hub::Repository,
    },
    error::Result,
    text::Tokenizer,
};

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
    let repository = Repository::locate(name, &options.hub())?;
    match repository.gguf() {
        Some(files) => Tokenizer::from_gguf(gguf::vocabulary(&repository, &files.parts)?),
        None => Tokenizer::open(repository.folder()),
    }
}
