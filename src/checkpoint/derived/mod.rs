//! Tensors that are made from others as they are read, where the stored layout suits no kernel.

mod content;
mod joined;
mod nibbles;
mod rearranged;

pub use rearranged::LatentSizes;

use super::{config::Config, tensors::Tensors};
use crate::error::Result;

/// Puts each in the place of those that it is made from.
pub(super) fn derive(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let names_ending = |tensors: &Tensors, ending: &str| {
        Vec::from_iter(tensors.iter().filter_map(|tensor| Some(tensor.name.strip_suffix(ending)?.to_owned())))
    };
    for module in names_ending(tensors, "_proj_blocks") {
        nibbles::mxfp4(tensors, &format!("{module}_proj"))?;
    }
    for module in names_ending(tensors, ".weight_packed") {
        nibbles::int4(tensors, &module)?;
    }
    for module in names_ending(tensors, ".shard_0.weight") {
        joined::shards(tensors, &module)?;
    }
    for module in names_ending(tensors, ".kv_b_proj.weight") {
        rearranged::latent_projections(tensors, &module, config)?;
    }
    if config.get::<String>("model_type")?.is_some_and(|family| family == "gpt_oss") {
        for module in names_ending(tensors, "_proj") {
            rearranged::transposed_experts(tensors, &format!("{module}_proj"))?;
        }
    }
    Ok(())
}
