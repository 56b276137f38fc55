//! Stacks of matrices that are stored transposed, or with their rows among those of others.

use std::ops::Range;

use half::f16;
use safetensors::Dtype;

use super::content::{Content, derived_tensor};
use crate::{
    checkpoint::{
        config::Config,
        matrix::{Encoding, Matrix},
        reader::{Caching, Derivation, FileReader},
        tensor::Tensor,
        tensors::Tensors,
    },
    error::Result,
};

/// Floats keep their type, and quantized weights become 16-bit floats.
#[derive(Debug)]
struct Rearranged {
    stack: Matrix,
    /// The rows of each stored matrix, and those of them that are wanted.
    rows_each: u32,
    taken: Range<u32>,
    is_transposed: bool,
}

impl Rearranged {
    fn value_bytes(&self) -> usize {
        if let Encoding::Float(float) = self.stack.encoding { float.bytes() as usize } else { 2 }
    }

    fn rectangle(&self, rows: Range<u32>, cols: Range<u32>, files: &mut FileReader) -> Result<Vec<u8>> {
        let width = self.stack.cols as usize;
        let own = cols.start as usize..cols.end as usize;
        let Encoding::Float(float) = self.stack.encoding else {
            let values = self.stack.decode(rows, files)?;
            let values = values.chunks(width).flat_map(|row| &row[own.clone()]);
            return Ok(values.flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect());
        };
        let place = |row: u32, col: u32| (u64::from(row) * width as u64 + u64::from(col)) * float.bytes();
        if own.len() == width {
            return files.read_all(&self.stack.data.slice(place(rows.start, 0)..place(rows.end, 0)));
        }
        let mut bytes = vec![0; rows.len() * own.len() * self.value_bytes()];
        for (row, target) in rows.zip(bytes.chunks_mut(own.len() * self.value_bytes())) {
            // These are too short to read past the system's cache.
            files.read(
                &self.stack.data.slice(place(row, cols.start)..place(row, cols.end)),
                target,
                Caching::Cached,
            )?;
        }
        Ok(bytes)
    }

    fn into_tensor(self, name: String, from: &Tensor) -> Tensor {
        let count = self.stack.rows / self.rows_each;
        let mut shape = [count, self.taken.len() as u32, self.stack.cols];
        if self.is_transposed {
            shape.swap(1, 2);
        }
        let dtype = if let Encoding::Float(_) = self.stack.encoding { from.dtype } else { Dtype::F16 };
        derived_tensor(name, shape.map(u64::from).into(), Content::Plain(dtype), from, self)
    }
}

fn emit_columns<const N: usize>(bytes: &[u8], cols: usize, emit: &mut dyn FnMut(&[u8])) {
    let values = bytes.as_chunks::<N>().0;
    let mut column = Vec::new();
    for col in 0..cols {
        column.clear();
        column.extend(values[col..].iter().step_by(cols).copied());
        emit(column.as_flattened());
    }
}

impl Derivation for Rearranged {
    fn rows(
        &self,
        rows: Range<u64>,
        files: &mut FileReader,
        _: Caching,
        emit: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        let each = if self.is_transposed { self.stack.cols.into() } else { self.taken.len() as u64 };
        for matrix in rows.start / each..rows.end.div_ceil(each) {
            let first = matrix * each;
            let own = (rows.start.max(first) - first) as u32..(rows.end.min(first + each) - first) as u32;
            let start = matrix as u32 * self.rows_each + self.taken.start;
            if !self.is_transposed {
                emit(&self.rectangle(start + own.start..start + own.end, 0..self.stack.cols, files)?);
                continue;
            }
            let bytes = self.rectangle(start..start + self.taken.len() as u32, own.clone(), files)?;
            (if self.value_bytes() == 2 { emit_columns::<2> } else { emit_columns::<4> })(
                &bytes,
                own.len(),
                emit,
            );
        }
        Ok(())
    }
}

/// gpt-oss stores 16-bit experts as `[expert, input, output]`.
pub fn transposed_experts(tensors: &mut Tensors, name: &str) -> Result<()> {
    let stored = tensors.get(name)?.clone();
    let sizes = Vec::from_iter(stored.shape.iter().map_while(|&size| u32::try_from(size).ok()));
    let (&[count @ (1..), rows_each @ (1..), (1..)], Ok(_)) = (&sizes[..], stored.float()) else {
        return Err(
            stored.fault("is neither MXFP4 nor a stack of float matrices; use gpt-oss as it is published")
        );
    };
    if count.checked_mul(rows_each).is_none() {
        return Err(stored.fault("has too many rows; use gpt-oss as it is published"));
    }
    let stack = tensors.matrix(name, &sizes, 2, &mut FileReader::default())?;
    tensors.remove(name);
    let rule = Rearranged { stack, rows_each, taken: 0..rows_each, is_transposed: true };
    tensors.add(vec![rule.into_tensor(format!("{name}.weight"), &stored)])
}

/// Of latent attention's `kv_b_proj`, which holds each head's key rows and then its value rows.
#[derive(Clone, Copy)]
pub struct LatentSizes {
    pub heads: u32,
    pub latent: u32,
    pub key: u32,
    pub value: u32,
}

impl LatentSizes {
    pub fn read(whole: &Config) -> Result<Self> {
        let config = whole.text()?;
        let is_glm = whole.require::<String>("model_type")? == "glm4_moe_lite";
        let [heads, key, value] = if is_glm { [20, 192, 256] } else { [128; 3] };
        let sizes = Self {
            heads: config.size_or("num_attention_heads", heads)?,
            latent: config.size_or("kv_lora_rank", 512)?,
            key: config.size_or("qk_nope_head_dim", key)?,
            value: config.size_or("v_head_dim", value)?,
        };
        match [sizes.heads, sizes.latent, sizes.key, sizes.value].into_iter().max() {
            Some(size @ 4097..) => {
                Err(config.wrong(format!("latent attention with a size of {size} is impossible")))
            }
            _ => Ok(sizes),
        }
    }
}

/// Attention stays in the latent space if the keys' part goes into the queries, which takes its transpose.
pub fn latent_projections(tensors: &mut Tensors, module: &str, config: &Config) -> Result<()> {
    let LatentSizes { heads, latent, key, value } = LatentSizes::read(config)?;
    let name = format!("{module}.kv_b_proj.weight");
    let rows_each = key + value;
    let stack = tensors.matrix(&name, &[heads * rows_each, latent], 1, &mut FileReader::default())?;
    let stored = tensors.take(&name)?;
    let part = |part: &str, taken, is_transposed| {
        Rearranged { stack: stack.clone(), rows_each, taken, is_transposed }
            .into_tensor(format!("{module}.{part}_b_proj.weight"), &stored)
    };
    tensors.add(vec![part("k", 0..key, true), part("v", key..rows_each, false)])
}
