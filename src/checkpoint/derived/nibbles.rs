//! gpt-oss's MXFP4 and compressed-tensors' int4, as the GGUF blocks that hold the same weights. Both store
//! their codes in order, the first in a byte's low half, and their scales apart.

use std::ops::Range;

use half::f16;
use safetensors::Dtype;

use super::content::{Content, derived_tensor};
use crate::{
    checkpoint::{
        reader::{Caching, Derivation, FileReader, Span},
        tensor::Tensor,
        tensors::Tensors,
    },
    error::{Error, Result},
    quant::{BlockType, Float},
    small_file::REMEDY,
};

const BLOCK_WEIGHTS: u64 = 32;
const CODE_BYTES: usize = 16;
/// The zero points of so many rows share a word.
const ROWS_A_WORD: u64 = 8;

#[derive(Debug)]
struct Repacked {
    kind: BlockType,
    codes: Span,
    scales: Span,
    /// `None` for a byte that holds a float's exponent.
    scale_float: Option<Float>,
    zero_points: Option<Span>,
    /// In a row.
    blocks: u64,
    groups: u64,
}

/// A block's byte holds weight `i` in its low half and weight `i + 16` in its high half.
#[inline]
fn reorder(codes: &[u8; CODE_BYTES]) -> [u8; CODE_BYTES] {
    // Gives each of four bytes' codes a byte of its own.
    let spread = |bytes: [u8; 4]| {
        let codes = u64::from(u32::from_le_bytes(bytes));
        let codes = (codes | codes << 16) & 0x0000_ffff_0000_ffff;
        let codes = (codes | codes << 8) & 0x00ff_00ff_00ff_00ff;
        (codes | codes << 4) & 0x0f0f_0f0f_0f0f_0f0f
    };
    let [a, b, c, d] = bytemuck::cast::<_, [[u8; 4]; 4]>(*codes).map(spread);
    bytemuck::cast([a | c << 4, b | d << 4].map(u64::to_le_bytes))
}

impl Derivation for Repacked {
    fn rows(
        &self,
        rows: Range<u64>,
        files: &mut FileReader,
        caching: Caching,
        emit: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        let of_rows =
            |span: &Span, rows: &Range<u64>, bytes: u64| span.slice(rows.start * bytes..rows.end * bytes);
        let scale_bytes = self.groups * self.scale_float.map_or(1, Float::bytes);
        let code_bytes = self.blocks * CODE_BYTES as u64;
        let word_rows = rows.start / ROWS_A_WORD..rows.end.div_ceil(ROWS_A_WORD);
        let zero_points = self.zero_points.as_ref().map(|span| of_rows(span, &word_rows, 4 * self.groups));
        let zero_points = zero_points.map(|span| files.read_all(&span)).transpose()?;
        let spans = [of_rows(&self.codes, &rows, code_bytes), of_rows(&self.scales, &rows, scale_bytes)];
        files.with_contents(&spans, caching, |[codes, scales]| {
            let mut blocks = vec![0; self.blocks as usize * self.kind.bytes()];
            let stored = codes.chunks(code_bytes as usize).zip(scales.chunks(scale_bytes as usize));
            for (row, (codes, scales)) in rows.zip(stored) {
                let zero_point = |group: usize| {
                    let word = (row / ROWS_A_WORD - word_rows.start) * self.groups + group as u64;
                    let place = word * ROWS_A_WORD + row % ROWS_A_WORD;
                    zero_points.as_ref().map_or(0, |codes| codes[place as usize / 2] >> (place % 2 * 4) & 15)
                };
                self.fill_row(codes.as_chunks().0, scales, zero_point, &mut blocks);
                emit(&blocks);
            }
        })
    }
}

impl Repacked {
    fn fill_row(
        &self,
        codes: &[[u8; CODE_BYTES]],
        scales: &[u8],
        zero_point: impl Fn(usize) -> u8,
        blocks: &mut [u8],
    ) {
        let Some(float) = self.scale_float else {
            for ((block, codes), &scale) in blocks.as_chunks_mut::<17>().0.iter_mut().zip(codes).zip(scales) {
                block[0] = scale;
                block[1..].copy_from_slice(&reorder(codes));
            }
            return;
        };
        let each = (self.blocks / self.groups) as usize;
        let bytes = self.kind.bytes();
        for (group, (blocks, codes)) in blocks.chunks_mut(each * bytes).zip(codes.chunks(each)).enumerate() {
            let scale = float.at(scales, group);
            let halves = [scale, -scale * f32::from(zero_point(group))]
                .map(|value| f16::from_f32(value).to_le_bytes());
            for (block, codes) in blocks.chunks_mut(bytes).zip(codes) {
                // Without a zero point, the codes take the place of the second.
                block[..4].copy_from_slice(halves.as_flattened());
                block[bytes - CODE_BYTES..].copy_from_slice(&reorder(codes));
            }
        }
    }
}

fn misfit(tensor: &Tensor) -> Error {
    tensor.fault(format_args!(
        "is {} {:?}, which does not go with its other parts; {REMEDY}",
        tensor.dtype, tensor.shape
    ))
}

/// `[expert, row, block, 16]` codes, and `[expert, row, block]` exponents.
pub fn mxfp4(tensors: &mut Tensors, module: &str) -> Result<()> {
    let [codes, scales] = ["blocks", "scales"].map(|part| tensors.take(&format!("{module}_{part}")));
    let (codes, scales) = (codes?, scales?);
    let (Dtype::U8, &[experts, rows, blocks @ (1..), 16]) = (codes.dtype, &codes.shape[..]) else {
        return Err(misfit(&codes));
    };
    if scales.shape != codes.shape[..3] || !matches!(scales.dtype, Dtype::U8 | Dtype::F8_E8M0) {
        return Err(misfit(&scales));
    }
    let kind = BlockType::MXFP4;
    let rule = Repacked {
        kind,
        codes: codes.span.clone(),
        scales: scales.span,
        scale_float: None,
        zero_points: None,
        blocks,
        groups: blocks,
    };
    let shape = vec![experts, rows, blocks * BLOCK_WEIGHTS];
    tensors.add(vec![derived_tensor(format!("{module}.weight"), shape, Content::Blocks(kind), &codes, rule)])
}

/// `[row, word]` codes, `[row, group]` scales and maybe `[eight rows, group]` zero points.
pub fn int4(tensors: &mut Tensors, module: &str) -> Result<()> {
    let name = |part: &str| format!("{module}.weight_{part}");
    let codes = tensors.take(&name("packed"))?;
    let scales = tensors.take(&name("scale"))?;
    let zero_points = tensors.remove(&name("zero_point"));
    if let Some(order) = tensors.find(&name("g_idx")) {
        return Err(order
            .fault("reorders the groups (`actorder`), which is not implemented; use another quantization"));
    }
    let (Dtype::I32, &[rows, words @ (1..)]) = (codes.dtype, &codes.shape[..]) else {
        return Err(misfit(&codes));
    };
    let cols = 8 * words;
    let groups = match scales.shape[..] {
        [own_rows, groups @ (1..)] if own_rows == rows && groups <= words => groups,
        _ => return Err(misfit(&scales)),
    };
    if !cols.is_multiple_of(groups * BLOCK_WEIGHTS) {
        return Err(scales.fault(format_args!(
            "cuts {cols} weights into {groups} groups, but Sluice implements groups that are multiples of \
             {BLOCK_WEIGHTS}; use another quantization"
        )));
    }
    let fits =
        |points: &&Tensor| points.dtype == Dtype::I32 && points.shape == [rows.div_ceil(ROWS_A_WORD), groups];
    if let Some(points) = zero_points.as_ref().filter(|points| !fits(points)) {
        return Err(misfit(points));
    }
    let kind = if zero_points.is_some() { BlockType::Q4_1 } else { BlockType::Q4_0 };
    let rule = Repacked {
        kind,
        codes: codes.span.clone(),
        scale_float: Some(scales.float()?),
        scales: scales.span,
        zero_points: zero_points.map(|points| points.span),
        blocks: cols / BLOCK_WEIGHTS,
        groups,
    };
    tensors.add(vec![derived_tensor(
        format!("{module}.weight"),
        vec![rows, cols],
        Content::Blocks(kind),
        &codes,
        rule,
    )])
}
