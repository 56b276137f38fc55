//! Reads a GGUF model from its one file or its split parts, downloaded or not.

use super::{
    config::{Description, transformers_config},
    header::{Header, Vocabulary},
    names,
};
use crate::{
    checkpoint::{config::Config, hub::Repository, tensor::Tensor},
    error::{Error, Result},
};

pub(super) fn header(repository: &Repository, file: &str) -> Result<Header> {
    let (input, source) = repository.open(file)?;
    Header::read(input, source)
}

/// The first part's header, with every part's tensors.
fn joined(repository: &Repository, parts: &[String]) -> Result<Header> {
    let mut whole = header(repository, &parts[0])?;
    let check = |number: usize, part: &Header| {
        let metadata = part.metadata();
        let count = metadata.get::<usize>("split.count")?.unwrap_or(1).max(1);
        let own = metadata.get::<usize>("split.no")?.unwrap_or(0);
        if (own, count) == (number, parts.len()) {
            return Ok(());
        }
        Err(Error::checkpoint(
            metadata.path(),
            format!(
                "this is part {} of {count} of a split model; all its parts must keep their names, which end like \
                 -00001-of-{count:05}.gguf",
                own.saturating_add(1)
            ),
        ))
    };
    check(0, &whole)?;
    for (number, file) in parts.iter().enumerate().skip(1) {
        let part = header(repository, file)?;
        check(number, &part)?;
        whole.tensors.extend(part.tensors);
    }
    let found = whole.tensors.len();
    match whole.metadata().get::<usize>("split.tensors.count")? {
        Some(listed) if listed != found => Err(whole.metadata().wrong(format!(
            "its parts have {found} tensors where it lists {listed}, so they are not of one model"
        ))),
        _ => Ok(whole),
    }
}

/// The file may hold nothing else.
pub fn vocabulary(repository: &Repository, parts: &[String]) -> Result<Vocabulary> {
    Ok(header(repository, &parts[0])?.vocabulary)
}

pub fn describe(repository: &Repository, parts: &[String]) -> Result<Description> {
    let description = Description::of(joined(repository, parts)?)?;
    if description.has_mtp_head && !description.has_layers {
        return Err(Error::checkpoint(
            description.config.path(),
            "this is only an MTP head; name the model that it goes beside",
        ));
    }
    Ok(description)
}

/// Under the names that transformers gives them, with their config.
pub fn tensors(repository: &Repository, parts: &[String]) -> Result<(Config, Vec<Tensor>)> {
    let header = joined(repository, parts)?;
    let config = transformers_config(&header)?;
    let tensors = names::translate(&config, &header.tensors)?;
    Ok((config, tensors))
}
