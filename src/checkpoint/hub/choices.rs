//! The GGUF models of a repository or a folder whose name chooses none of them.

use std::path::Path;

use super::{
    address::Address,
    cache::Cache,
    client::Client,
    files::{names_below, stays_inside, unusable},
    options::HubOptions,
    quantizations::{GgufFiles, models_among, tag_of},
    settings::Settings,
    short_names::full_name,
};
use crate::error::Result;

pub struct Quantization {
    pub tag: String,
    pub parts: Vec<String>,
}

pub struct Choices {
    /// An id or a folder.
    pub repository: String,
    pub revision: Option<String>,
    /// Two at least.
    pub all: Vec<Quantization>,
}

impl Choices {
    /// `None` for a name that means one model, or nothing: opening it then says what is wrong.
    pub fn of(name: &str, options: &HubOptions) -> Result<Option<Self>> {
        let settings = Settings::from_environment(options)?;
        let ids = Cache::ids(&settings.cache);
        let id = full_name(name, ids.iter().map(String::as_str)).ok().flatten();
        let is_short = id.is_some();
        let (repository, revision, names) = match Address::parse(id.unwrap_or(name), &settings.endpoint) {
            _ if Path::new(name).exists() => (name.to_owned(), None, names_below(Path::new(name)).ok()),
            Some(Address { id, revision, tag: None }) if id.contains('/') => {
                let revision = options.revision.clone().or(revision);
                // A short name stands for what is downloaded.
                let settings = Settings { offline: settings.offline || is_short, ..settings };
                let names = hub_names(&id, revision.as_deref().unwrap_or("main"), settings);
                (id, revision, names)
            }
            _ => return Ok(None),
        };
        let names = names.filter(|names| unusable(names).is_some()).unwrap_or_default();
        let all = Vec::from_iter(models_among(&names).into_iter().map(|file| Quantization {
            tag: tag_of(file, &names).into(),
            parts: GgufFiles::around(file, &names).parts,
        }));
        Ok((all.len() > 1).then_some(Self { repository, revision, all }))
    }
}

/// Without the hub, those that are cached.
fn hub_names(id: &str, revision: &str, settings: Settings) -> Option<Vec<String>> {
    stays_inside(revision).then_some(())?;
    let cache = Cache::new(&settings.cache, id);
    let listed = Client::new(id, settings).list(revision).ok().map(|listing| listing.file_names);
    listed.or_else(|| names_below(&cache.snapshot(&cache.commit(revision)?)).ok())
}
