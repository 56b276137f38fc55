//! Random matrices in each stored format, and their plain decoding.

use half::{bf16, f16};

use crate::{
    checkpoint::{Blocks, Encoding, Float, Format, Fp8Scales, Matrix, Source, Span},
    random::Random,
};

pub struct RandomMatrix(pub Matrix);

fn bytes_of(span: &Span) -> &[u8] {
    match &*span.source {
        Source::Memory(bytes) => bytes,
        Source::File { .. } => unreachable!("random matrices are in memory"),
    }
}

fn float_at(span: &Span, index: usize) -> f64 {
    f32::from_le_bytes(bytes_of(span).as_chunks().0[index]).into()
}

impl RandomMatrix {
    pub fn new(format: Format, rows: u32, cols: u32, block_size: u32) -> Self {
        let random = &mut Random::new(format as u64);
        let count = rows * cols;
        let floats =
            |random: &mut Random, count| Span::in_memory(bytemuck::pod_collect_to_vec(&random.values(count)));
        let halves = |random: &mut Random, encode: fn(f32) -> [u8; 2]| {
            Span::in_memory((0..count).flat_map(|_| encode(random.signed())).collect())
        };
        let codes = |random: &mut Random, count: u32| {
            let mut bytes = vec![0; count as usize];
            random.fill(&mut bytes);
            Span::in_memory(bytes)
        };
        let (data, encoding) = match format {
            Format::F32 => (floats(random, count), Encoding::Float(Float::F32)),
            Format::F16 => {
                (halves(random, |value| f16::from_f32(value).to_le_bytes()), Encoding::Float(Float::F16))
            }
            Format::Bf16 => {
                (halves(random, |value| bf16::from_f32(value).to_le_bytes()), Encoding::Float(Float::Bf16))
            }
            Format::Int8 => (codes(random, count), Encoding::Int8 { row_scales: floats(random, rows) }),
            Format::Fp8 => {
                let block = [block_size / 4, block_size];
                let values = random.values(rows.div_ceil(block[0]) * cols.div_ceil(block[1]));
                let span =
                    Span::in_memory(values.iter().flat_map(|value| (value / 448.0).to_le_bytes()).collect());
                let scales = Fp8Scales { span, float: Some(Float::F32), block, matrix_rows: rows };
                (codes(random, count), Encoding::Fp8(scales))
            }
            Format::Nf4 | Format::Nf4Nested => {
                let block_count = count.div_ceil(block_size);
                let nested = (format == Format::Nf4Nested).then(|| {
                    let table = floats(random, 256);
                    let scales = floats(random, block_count.div_ceil(256));
                    (Blocks { table, scales, block_size: 256 }, 0.25)
                });
                let scales =
                    if nested.is_some() { codes(random, block_count) } else { floats(random, block_count) };
                let blocks = Blocks { table: floats(random, 16), scales, block_size };
                (codes(random, count.div_ceil(2)), Encoding::FourBit { blocks, nested })
            }
        };
        Self(Matrix { rows, cols, first_row: 0, data, encoding })
    }

    /// Works on the whole stored matrix, so it shares no arithmetic with tiles.
    pub fn weight(&self, row: usize, col: usize) -> f64 {
        let data = bytes_of(&self.0.data);
        let index = row * self.0.cols as usize + col;
        match &self.0.encoding {
            Encoding::Float(Float::F32) => float_at(&self.0.data, index),
            Encoding::Float(Float::F16) => f16::from_le_bytes(data.as_chunks().0[index]).into(),
            Encoding::Float(Float::Bf16) => bf16::from_le_bytes(data.as_chunks().0[index]).into(),
            Encoding::Int8 { row_scales } => f64::from(data[index] as i8) * float_at(row_scales, row) / 127.0,
            Encoding::Fp8(Fp8Scales { span, block: [high, wide], .. }) => {
                let exponent = data[index] >> 3 & 15;
                let eighths = f64::from(data[index] & 7) / 8.0;
                let magnitude =
                    (f64::from(exponent > 0) + eighths) * 2f64.powi(i32::from(exponent.max(1)) - 7);
                let block =
                    row / *high as usize * self.0.cols.div_ceil(*wide) as usize + col / *wide as usize;
                magnitude.copysign(f64::from(data[index] as i8)) * float_at(span, block)
            }
            Encoding::FourBit { blocks, nested } => {
                let code = if index % 2 == 0 { data[index / 2] >> 4 } else { data[index / 2] & 15 };
                let block = index / blocks.block_size as usize;
                let scale = match nested {
                    None => float_at(&blocks.scales, block),
                    Some((outer, offset)) => {
                        let value = float_at(&outer.table, bytes_of(&blocks.scales)[block].into());
                        value * float_at(&outer.scales, block / outer.block_size as usize)
                            + f64::from(*offset)
                    }
                };
                float_at(&blocks.table, code.into()) * scale
            }
        }
    }
}
