//! Tensors that are made from others as they are read, where the stored layout suits no kernel.

mod joined;
mod nibbles;
mod rearranged;

use std::sync::Arc;

use safetensors::Dtype;

pub use rearranged::LatentSizes;

use super::{
    config::Config,
    reader::{Derivation, Derived, Source, Span},
    tensor::Tensor,
    tensors::Tensors,
};
use crate::{error::Result, quant::BlockType};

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

/// What a derived tensor holds.
#[derive(Clone, Copy)]
enum Content {
    Plain(Dtype),
    Blocks(BlockType),
}

/// `from` is the chief of the tensors that `rule` reads.
fn tensor(
    name: String,
    shape: Vec<u64>,
    content: Content,
    from: &Tensor,
    rule: impl Derivation + 'static,
) -> Tensor {
    let (&cols, outer) = shape.split_last().expect("a derived tensor has rows");
    let (dtype, block, row_bytes) = match content {
        Content::Plain(dtype) => (dtype, None, cols * dtype.bitsize() as u64 / 8),
        Content::Blocks(kind) => (Dtype::U8, Some(kind), cols / kind.weights() as u64 * kind.bytes() as u64),
    };
    let bytes = outer.iter().product::<u64>() * row_bytes;
    let derived =
        Derived { stored: from.span.source.stored().clone(), bytes, row_bytes, rule: Box::new(rule) };
    let span = Span { source: Arc::new(Source::Derived(derived)), offset: 0, bytes };
    Tensor { name, dtype, block, shape, span }
}
