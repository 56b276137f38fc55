//! Describes a derived tensor.

use std::sync::Arc;

use safetensors::Dtype;

use crate::{
    checkpoint::{
        reader::{Derivation, Derived, Source, Span},
        tensor::Tensor,
    },
    quant::BlockType,
};

/// What a derived tensor holds.
#[derive(Clone, Copy)]
pub enum Content {
    Plain(Dtype),
    Blocks(BlockType),
}

/// `from` is the chief of the tensors that `rule` reads.
pub fn derived_tensor(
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
