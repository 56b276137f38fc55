//! Finds weights that a config leaves out, without which a model would run and answer wrongly.

use std::collections::BTreeSet;

use super::tower::{TOWER_PREFIX, tower_config};
use crate::{
    checkpoint::{Config, Tensors},
    error::Result,
    program::Program,
};

/// Refuses a config with fewer layers than the weights, in the text model or its tower.
pub fn check_depth(config: &Config, program: &Program, tensors: &Tensors) -> Result<()> {
    let check = |stack: &str, layers: usize| {
        // DeepSeek's and GLM's MTP heads are stored as further layers.
        let is_mtp_head = |index| tensors.find(&format!("{stack}.{index}.eh_proj.weight")).is_some();
        let is_beyond = |name: &&str| {
            layer_of(name).is_some_and(|(own, index)| own == stack && index >= layers && !is_mtp_head(index))
        };
        match tensors.iter().map(|tensor| tensor.name.as_str()).find(is_beyond) {
            Some(name) => {
                Err(config.wrong(format!("it describes too few layers ({layers}): the weights have {name}")))
            }
            None => Ok(()),
        }
    };
    if let Some(stack) = stack_of(program) {
        check(stack, program.layers())?;
    }
    if let Some(tower) = tower_config(config)?
        && let Some(depth) = tower.get("depth")?
    {
        check(&format!("{TOWER_PREFIX}blocks"), depth)?;
    }
    Ok(())
}

/// Only a warning, since some converters write biases of zeros.
pub fn warn_of_unread(program: &Program, tensors: &Tensors) {
    let vectors = program.vectors.iter().map(|(vector, _)| vector);
    let weights = program
        .matrices
        .iter()
        .chain(&program.experts)
        .chain(vectors)
        .chain(program.lookups.iter().map(|lookup| &lookup.table));
    let read: BTreeSet<_> = weights.map(|weight| weight.name.as_str()).collect();
    let stack = stack_of(program);
    let unread = tensors.iter().map(|tensor| tensor.name.as_str()).find(|name| {
        let is_parameter = name.ends_with(".weight") || name.ends_with(".bias");
        let is_in_a_layer =
            layer_of(name).is_some_and(|(own, index)| Some(own) == stack && index < program.layers());
        is_parameter
            && is_in_a_layer
            && !read.contains(name)
            && !program.idle_modules.iter().any(|module| name.starts_with(module))
    });
    if let Some(name) = unread {
        tracing::warn!(
            "the model's config has no use for the tensor {name}, so answers may be wrong; {}",
            if tensors.is_gguf() {
                "use another conversion"
            } else {
                "use the config that came with these weights"
            }
        );
    }
}

/// The module that holds a program's layers.
fn stack_of(program: &Program) -> Option<&str> {
    program.matrices.iter().find_map(|matrix| Some(layer_of(&matrix.name)?.0))
}

/// `model.layers` and 3, for `model.layers.3.mlp.up_proj.weight`.
fn layer_of(name: &str) -> Option<(&str, usize)> {
    name.match_indices('.').find_map(|(dot, _)| {
        let (index, _) = name[dot + 1..].split_once('.')?;
        Some((&name[..dot], index.parse().ok()?))
    })
}
