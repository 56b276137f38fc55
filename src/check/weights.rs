//! Random matrices in each stored format.

use half::{bf16, f16};

use crate::{
    checkpoint::{Blocks, Encoding, Fp8Scales, Matrix, Span},
    quant::{BlockType, Float, Format},
    random::Random,
};

pub fn random_matrix(format: Format, rows: u32, cols: u32, block_size: u32) -> Matrix {
    let random = &mut Random::new(format.index() as u64);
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
        Format::Block(kind) => (random_blocks(random, kind, count as usize), Encoding::Block(kind)),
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
    Matrix { rows, cols, first_row: 0, data, encoding }
}

/// Random bytes would have scales of any size, so blocks are drawn until their largest weight is near 1.
fn random_blocks(random: &mut Random, kind: BlockType, count: usize) -> Span {
    const DISTINCT_BLOCKS: u32 = 61;
    let mut block = vec![0; kind.bytes()];
    let mut weights = vec![0.0f32; kind.weights()];
    let mut distinct = Vec::new();
    while distinct.len() < DISTINCT_BLOCKS as usize {
        random.fill(&mut block);
        kind.decode(&block, &mut weights);
        if weights.iter().all(|weight| weight.abs() < 2.0) && weights.iter().any(|weight| weight.abs() > 0.25)
        {
            distinct.push(block.clone());
        }
    }
    let blocks = (0..count / kind.weights()).map(|_| &distinct[random.below(DISTINCT_BLOCKS) as usize][..]);
    Span::in_memory(Vec::from_iter(blocks).concat())
}
