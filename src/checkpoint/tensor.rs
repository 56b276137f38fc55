//! One stored tensor.

use safetensors::Dtype;

use super::{hub::is_gguf, reader::Span};
use crate::{
    error::{Error, Result},
    quant::{BlockType, Float},
    small_file::REMEDY,
};

#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    /// With this the bytes are whole blocks, and the shape counts their weights.
    pub block: Option<BlockType>,
    pub shape: Vec<u64>,
    pub span: Span,
}

impl Tensor {
    pub fn float(&self) -> Result<Float> {
        if let Some(kind) = self.block {
            return Err(self.fault(format_args!("has type {}, but must not be quantized", kind.name())));
        }
        match self.dtype {
            Dtype::F32 => Ok(Float::F32),
            Dtype::F16 => Ok(Float::F16),
            Dtype::BF16 => Ok(Float::Bf16),
            other => Err(self.fault(format_args!(
                "has type {other}, which Sluice cannot read here; use an F32, F16, BF16, FP8 (e4m3) or bitsandbytes copy of the model"
            ))),
        }
    }

    pub fn fault(&self, problem: impl std::fmt::Display) -> Error {
        Error::checkpoint(self.span.source.path(), format!("{} {problem}", self.name))
    }
}

pub fn expect_shape(tensor: &Tensor, found: &[u64], expected: &[u32]) -> Result<()> {
    if found.iter().copied().eq(expected.iter().map(|&size| u64::from(size))) {
        return Ok(());
    }
    if is_gguf(&tensor.span.source.path().to_string_lossy()) {
        return Err(tensor
            .fault(format_args!("has shape {found:?} but the file's keys imply {expected:?}; {REMEDY}")));
    }
    Err(tensor.fault(format_args!(
        "has shape {found:?} but config.json implies {expected:?}; use the config that came with these weights"
    )))
}
