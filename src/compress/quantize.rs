//! bitsandbytes' quantizers. Each step rounds as its CPU code does, so that the bytes are the same.

use std::sync::LazyLock;

use half::f16;

/// Weights that share a scale.
pub const BLOCK: usize = 64;
/// Scales that share a scale of their own.
pub const NESTED_BLOCK: usize = 256;

pub const NF4_TABLE: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
const LEAST_SCALE: f32 = 1e-38;

/// The "dynamic map": seven decades of each sign, each with twice the steps of the one below.
pub static NESTED_TABLE: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut table = vec![0.0, 1.0];
    for (index, decade) in [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0].into_iter().enumerate() {
        let steps = 1u8 << index;
        let step = f64::from((1.0 - 0.1) / f32::from(steps));
        // torch.linspace counts from the nearer end and rounds once. MinGW's `mul_add` rounds twice.
        let edge = |at: u8| match at < steps.div_ceil(2) {
            true => (f64::from(0.1f32) + step * f64::from(at)) as f32,
            false => (1.0 - step * f64::from(steps - at)) as f32,
        };
        let edges: Vec<f32> = (0..=steps).map(edge).collect();
        table.extend(midpoints(&edges).flat_map(|middle| [middle * decade, -middle * decade]));
    }
    table.sort_by(f32::total_cmp);
    table
});

fn midpoints(table: &[f32]) -> impl Iterator<Item = f32> {
    table.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0)
}

/// A block's scale is `NESTED_TABLE[code] * scale + offset`.
pub struct NestedScales {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub offset: f32,
}

/// NaN if any value is.
pub fn largest_magnitude(values: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and integers vectorize where `f32::max` does not.
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

/// Gives two codes a byte, and fills `scales` with one for each block.
pub fn nf4(values: &[f32], scales: &mut [f32]) -> Vec<u8> {
    let bounds: Vec<f32> = midpoints(&NF4_TABLE).collect();
    let mut packed = Vec::with_capacity(values.len().div_ceil(2));
    for (block, scale) in values.chunks(BLOCK).zip(scales) {
        *scale = largest_magnitude(block);
        let divisor = scale.max(LEAST_SCALE);
        let mut scaled = [0.0; BLOCK];
        if block.len() == BLOCK {
            let factor = 1.0 / divisor;
            scaled.iter_mut().zip(block).for_each(|(scaled, value)| *scaled = value * factor);
        } else {
            *scale = divisor;
            scaled.iter_mut().zip(block).for_each(|(scaled, value)| *scaled = value / divisor);
        }
        let mut codes = [0u32; BLOCK];
        for &bound in &bounds {
            codes.iter_mut().zip(&scaled).for_each(|(code, &value)| *code += u32::from(bound < value));
        }
        // An odd length is padded with the code of zero.
        let pairs = &codes.as_chunks().0[..block.len().div_ceil(2)];
        packed.extend(pairs.iter().map(|[high, low]| (high << 4 | low) as u8));
    }
    packed
}

/// Double quantization: a byte for each of a matrix's scales.
pub fn nest(scales: &[f32]) -> NestedScales {
    let offset = (scales.iter().map(|&scale| f64::from(scale)).sum::<f64>() / scales.len() as f64) as f32;
    let bounds: Vec<f32> = midpoints(&NESTED_TABLE).collect();
    let mut nested = NestedScales { codes: Vec::with_capacity(scales.len()), scales: Vec::new(), offset };
    for block in scales.chunks(NESTED_BLOCK) {
        let centred: Vec<f32> = block.iter().map(|scale| scale - offset).collect();
        let largest = largest_magnitude(&centred);
        let code = |value: &f32| {
            // bitsandbytes looks the code up in a table of 65,536 steps.
            let step = ((value * (1.0 / largest) + 1.0) * 0.5 * 65535.0 + 0.5) as u16;
            let snapped = -1.0 + 2.0 * f32::from(step) / 65535.0;
            bounds.partition_point(|&bound| bound < snapped) as u8
        };
        nested.codes.extend(centred.iter().map(|value| if largest == 0.0 { 0 } else { code(value) }));
        nested.scales.push(largest);
    }
    nested
}

/// LLM.int8: gives a code for each value, and fills `scales` with one for each row. A scale is
/// infinite where its row is beyond float16, through which the values pass.
pub fn int8(values: &mut [f32], cols: usize, scales: &mut [f32]) -> Vec<u8> {
    values.iter_mut().for_each(|value| *value = f16::from_f32(*value).to_f32());
    let mut codes = Vec::with_capacity(values.len());
    for (row, scale) in values.chunks(cols).zip(scales) {
        *scale = largest_magnitude(row);
        let factor = 1.0 / *scale * 127.0;
        // A row of zeros gives NaN, which casts to 0.
        codes.extend(row.iter().map(|value| ((value * factor).round_ties_even() as i8).cast_unsigned()));
    }
    codes
}
