//! Finds the files that go beside a model: its vision tower and its MTP head.

use std::cmp::Reverse;

use super::{config::Description, header::Header, model::header, tower};
use crate::{
    checkpoint::{config::Config, hub::Repository, tensor::Tensor},
    error::{Error, Result},
};

const PICTURE_TOKENS: [(&str, &str); 4] = [
    ("image_token_id", "<|image_pad|>"),
    ("video_token_id", "<|video_pad|>"),
    ("vision_start_token_id", "<|vision_start|>"),
    ("vision_end_token_id", "<|vision_end|>"),
];

/// By their names in the repository.
#[derive(Default)]
pub struct Companions {
    pub tower: Option<String>,
    pub mtp_head: Option<String>,
}

impl Companions {
    /// Reads only headers. A tower that is found joins the description's config.
    pub fn find(repository: &Repository, model: &mut Description, wants: [bool; 2]) -> Result<Self> {
        let [wants_tower, wants_head] = wants;
        let mut found = Self::default();
        let is_hybrid = model.config.require::<String>("model_type")?.starts_with("qwen3_5");
        let Some(files) = repository.gguf().filter(|_| is_hybrid) else { return Ok(found) };
        let width = model.config.size("hidden_size")?;
        let own_name = &files.parts[0];
        let title = |metadata: &Config| metadata.get::<String>("general.name").ok().flatten();
        let own_title = title(&model.vocabulary.metadata);
        let check_tower = |header: Header| {
            let config = tower::vision_config(&header, width)?;
            // A fine-tune may rightly use its base model's, so this is no refusal.
            if let Some((theirs, ours)) =
                title(header.metadata()).zip(own_title.as_ref()).filter(|(theirs, ours)| theirs != *ours)
            {
                tracing::info!(
                    "pictures for {ours} will go through {}, the tower of {theirs}",
                    header.metadata().path().display()
                );
            }
            Ok(config)
        };
        if wants_tower
            && let Some((file, config)) = best_of(repository, own_name, &files.towers, check_tower)?
        {
            let fields = &mut model.config.fields;
            fields.insert("vision_config".into(), config);
            fields.extend(
                PICTURE_TOKENS.map(|(field, token)| (field.into(), model.vocabulary.id_of(token).into())),
            );
            found.tower = Some(file);
        }
        let check_head = |header: Header| {
            let Description { config, .. } = Description::of(header)?;
            let mut fields = ["model_type", "hidden_size", "num_hidden_layers", "vocab_size"].into_iter();
            match fields.find(|&field| config.fields.get(field) != model.config.fields.get(field)) {
                Some(field) => {
                    Err(config.wrong(format!("this MTP head is for a model with another `{field}`")))
                }
                None => Ok(()),
            }
        };
        if wants_head && !model.has_mtp_head {
            found.mtp_head =
                best_of(repository, own_name, &files.mtp_heads, check_head)?.map(|(file, ())| file);
        }
        Ok(found)
    }

    pub fn files(&self) -> Vec<String> {
        self.tower.iter().chain(&self.mtp_head).cloned().collect()
    }

    /// Once it is downloaded.
    pub fn tower_tensors(&self, repository: &Repository) -> Result<Vec<Tensor>> {
        self.tower.as_ref().map_or(Ok(Vec::new()), |file| tower::tensors(&header(repository, file)?))
    }
}

/// Of the files that suit the model, the one whose name is most like the model's; 16 bits break a tie.
fn best_of<T>(
    repository: &Repository,
    model: &str,
    files: &[String],
    check: impl Fn(Header) -> Result<T>,
) -> Result<Option<(String, T)>> {
    let words = |name: &str| Vec::from_iter(name.split(['-', '.', '/']).map(str::to_lowercase));
    let own_words = words(model);
    let mut files = files.to_vec();
    files.sort_by_cached_key(|file| {
        let words = words(file);
        let shared = words.iter().filter(|word| own_words.contains(word)).count();
        Reverse((shared, words.iter().any(|word| word == "f16"), words.iter().any(|word| word == "bf16")))
    });
    let mut first_fault = None;
    for file in files {
        match header(repository, &file).and_then(&check) {
            Ok(found) => return Ok(Some((file, found))),
            Err(error @ (Error::Checkpoint { .. } | Error::Unsupported(_))) => {
                _ = first_fault.get_or_insert(error)
            }
            Err(error) => return Err(error),
        }
    }
    first_fault.inspect(|fault| tracing::warn!("leaving out {fault}"));
    Ok(None)
}
