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

/// Its rows are as far from zero as the format can go, some above and some below.
pub fn extreme_matrix(format: Format, cols: u32) -> Matrix {
    const FILLS: [u8; 6] = [0x00, 0x7f, 0x80, 0xff, 0x77, 0x0f];
    let rows: Vec<Vec<u8>> = match format {
        Format::Block(kind) => {
            let repeated = |block: &Vec<u8>| block.repeat(cols as usize / kind.weights());
            extreme_blocks(kind, &FILLS).iter().map(repeated).collect()
        }
        _ => FILLS.map(|fill| vec![fill; format.row_bytes(cols) as usize]).into(),
    };
    let mut matrix = random_matrix(format, rows.len() as u32, cols, 64);
    if let Encoding::FourBit { blocks, .. } = &mut matrix.encoding {
        blocks.table = Span::in_memory(bytemuck::pod_collect_to_vec(&[[1.0f32, -1.0]; 8]));
    }
    // Such bytes are no sound floats.
    if format.bits() >= 16 { matrix } else { Matrix { data: Span::in_memory(rows.concat()), ..matrix } }
}

/// Of the blocks made of two runs of these bytes and a scale of 1, those whose weights sum to the least and the most.
fn extreme_blocks(kind: BlockType, fills: &[u8]) -> Vec<Vec<u8>> {
    let size = kind.bytes();
    let mut weights = vec![0.0f32; kind.weights()];
    let mut blocks = Vec::new();
    for (&first, &second) in fills.iter().flat_map(|first| fills.iter().map(move |second| (first, second))) {
        for (cut, scale_at) in [8, size.saturating_sub(18)]
            .into_iter()
            .flat_map(|cut| [0, size - 4, size - 2].map(|at| (cut, at)))
        {
            let mut block = vec![first; size];
            block[cut..].fill(second);
            block[scale_at..][..2].copy_from_slice(&f16::ONE.to_le_bytes());
            kind.decode(&block, &mut weights);
            if weights.iter().all(|weight| weight.abs() <= 4096.0) {
                blocks.push((weights.iter().sum::<f32>(), block));
            }
        }
    }
    blocks.sort_by(|a, b| a.0.total_cmp(&b.0));
    blocks.drain(4..blocks.len() - 4);
    blocks.into_iter().map(|(_, block)| block).collect()
}
