//! The plain decoder of each block type.

use std::array::from_fn;

use half::f16;

use super::types::BlockType::{self, *};

/// Every type's block is a whole number of groups.
pub const GROUP: usize = 32;
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// E2M1, doubled.
pub const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Consecutive weights, each `code * scale - minimum` with the scale and minimum of its half.
pub struct Group {
    pub codes: [i8; GROUP],
    pub scales: [f32; 2],
    pub minimums: [f32; 2],
}

impl Group {
    fn new(scales: [f32; 2], code: impl Fn(usize) -> i8) -> Self {
        Self { codes: from_fn(code), scales, minimums: [0.0; 2] }
    }

    fn less(self, minimums: [f32; 2]) -> Self {
        Self { minimums, ..self }
    }

    pub fn weights(&self) -> [f32; GROUP] {
        from_fn(|i| f32::from(self.codes[i]) * self.scales[i / 16] - self.minimums[i / 16])
    }
}

/// One of the eight 6-bit scales of Q4_K and Q5_K, and its minimum.
fn k_scales(packed: &[u8], index: usize) -> [u8; 2] {
    match index {
        0..4 => [packed[index] & 63, packed[index + 4] & 63],
        _ => [
            packed[index + 4] & 15 | packed[index - 4] >> 6 << 4,
            packed[index + 4] >> 4 | packed[index] >> 6 << 4,
        ],
    }
}

/// One of sixteen.
fn q3_k_scale(packed: &[u8], index: usize) -> i8 {
    let low = packed[index % 8] >> (index / 8 * 4) & 15;
    let high = packed[8 + index % 4] >> (index / 4 * 2) & 3;
    (low | high << 4) as i8 - 32
}

/// Half of the scale, since [`FP4_VALUES`] are doubled: a power of two for MXFP4, and E4M3 for NVFP4.
#[inline(always)]
pub fn fp4_block_scale(kind: BlockType, byte: u8) -> f32 {
    match (kind, byte) {
        (MXFP4, 0..2) => f32::from_bits(0x0020_0000 << byte),
        (MXFP4, _) => f32::from_bits(u32::from(byte - 1) << 23),
        (_, 0x7f) => 0.0,
        _ => f16::from_bits(u16::from(byte & 0x7f) << 7).to_f32_const() * 128.0,
    }
}

/// Seven signs, and an eighth that makes the number of minuses even.
fn with_parity(signs: u32) -> u8 {
    let seven = signs as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

impl BlockType {
    /// The `group`th of a block.
    pub fn unpack(self, block: &[u8], group: usize) -> Group {
        let short = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        let word = |at: usize| u32::from(short(at)) | u32::from(short(at + 2)) << 16;
        let half = |at: usize| f16::from_bits(short(at)).to_f32();
        let bits = |at: usize, shift: usize, count: usize| (block[at] >> shift & ((1 << count) - 1)) as i8;
        // Sixteen bytes hold the first half in their low nibbles.
        let nibble = |at: usize, i: usize| bits(at + i % 16, i / 16 * 4, 4);
        let fifth_bit = |at: usize, i: usize| bits(at + i / 8, i % 8, 1) << 4;
        let two_bits = |at: usize, i: usize| bits(at + group / 4 * 32 + i, group % 4 * 2, 2);
        let halves = |scale: &dyn Fn(usize) -> f32| [scale(2 * group), scale(2 * group + 1)];
        let grid =
            |entry: usize, place: usize| self.grid().map_or(0, |grid| grid.entries[entry][place] as i8);
        let signed = |value: i8, signs: u8, i: usize| if signs >> (i % 8) & 1 == 1 { -value } else { value };
        let odd = |bits: i8| f32::from(2 * bits + 1);
        let odd_halves = |at: usize| halves(&|j| half(0) * odd(bits(at + j / 2, j % 2 * 4, 4)) / 8.0);
        match self {
            Q4_0 => Group::new([half(0); 2], |i| nibble(2, i) - 8),
            Q4_1 => Group::new([half(0); 2], |i| nibble(4, i)).less([-half(2); 2]),
            Q5_0 => Group::new([half(0); 2], |i| nibble(6, i) + fifth_bit(2, i) - 16),
            Q5_1 => Group::new([half(0); 2], |i| nibble(8, i) + fifth_bit(4, i)).less([-half(2); 2]),
            Q8_0 => Group::new([half(0); 2], |i| block[2 + i] as i8),
            Q2_0 => Group::new([half(0); 2], |i| bits(2 + 8 * group + i / 4, i % 4 * 2, 2) - 1),
            Q2_K => Group::new(halves(&|j| half(80) * f32::from(bits(j, 0, 4))), |i| two_bits(16, i))
                .less(halves(&|j| half(82) * f32::from(bits(j, 4, 4)))),
            Q3_K => {
                let scales = halves(&|j| half(108) * f32::from(q3_k_scale(&block[96..], j)));
                Group::new(scales, |i| two_bits(32, i) + 4 * bits(i, group, 1) - 4)
            }
            Q4_K | Q5_K => {
                let [scale, minimum] = k_scales(&block[4..], group).map(f32::from);
                let low = |i: usize| bits(self.bytes() - 128 + group / 2 * 32 + i, group % 2 * 4, 4);
                let high = |i: usize| if self == Q5_K { bits(16 + i, group, 1) << 4 } else { 0 };
                Group::new([half(0) * scale; 2], |i| low(i) + high(i)).less([half(2) * minimum; 2])
            }
            Q6_K => {
                let low = |i: usize| bits(group / 4 * 64 + group % 2 * 32 + i, group % 4 / 2 * 4, 4);
                let scales = halves(&|j| half(208) * f32::from(block[192 + j] as i8));
                Group::new(scales, |i| low(i) + 16 * two_bits(128, i) - 32)
            }
            IQ4_NL => Group::new([half(0); 2], |i| IQ4_VALUES[nibble(2, i) as usize]),
            IQ4_XS => {
                let scale =
                    bits(4 + group / 2, group % 2 * 4, 4) + 16 * bits(2 + group / 4, group % 4 * 2, 2);
                Group::new([half(0) * f32::from(scale - 32); 2], |i| {
                    IQ4_VALUES[nibble(8 + 16 * group, i) as usize]
                })
            }
            MXFP4 => Group::new([fp4_block_scale(self, block[0]); 2], |i| FP4_VALUES[nibble(1, i) as usize]),
            NVFP4 => Group::new(halves(&|j| fp4_block_scale(self, block[j])), |i| {
                FP4_VALUES[bits(4 + 16 * group + i / 16 * 8 + i % 8, i % 16 / 8 * 4, 4) as usize]
            }),
            IQ2_XXS => {
                let at = 2 + 8 * group;
                Group::new([half(0) * odd(bits(at + 7, 4, 4)) / 8.0; 2], |i| {
                    signed(grid(block[at + i / 8].into(), i % 8), with_parity(word(at + 4) >> (i / 8 * 7)), i)
                })
            }
            IQ2_XS => Group::new(odd_halves(66), |i| {
                let code = short(2 + 8 * group + i / 8 * 2);
                signed(grid(usize::from(code & 511), i % 8), with_parity((code >> 9).into()), i)
            }),
            IQ2_S => Group::new(odd_halves(74), |i| {
                let entry =
                    block[2 + 4 * group + i / 8] as usize | (bits(66 + group, i / 8 * 2, 2) as usize) << 8;
                signed(grid(entry, i % 8), block[34 + 4 * group + i / 8], i)
            }),
            IQ3_XXS => {
                let at = 66 + 4 * group;
                Group::new([half(0) * odd(bits(at + 3, 4, 4)) / 4.0; 2], |i| {
                    let value = grid(block[2 + 8 * group + i / 4].into(), i % 4);
                    signed(value, with_parity(word(at) >> (i / 8 * 7)), i)
                })
            }
            IQ3_S => Group::new([half(0) * odd(bits(106 + group / 2, group % 2 * 4, 4)); 2], |i| {
                let entry =
                    block[2 + 8 * group + i / 4] as usize | (bits(66 + group, i / 4, 1) as usize) << 8;
                signed(grid(entry, i % 4), block[74 + 4 * group + i / 8], i)
            }),
            // Each vector is moved by an eighth, up or down.
            IQ1_S => {
                let high = short(34 + 2 * group);
                Group::new([half(0) * odd((high >> 12 & 7) as i8) / 8.0; 2], |i| {
                    let entry =
                        block[2 + 4 * group + i / 8] as usize | usize::from(high >> (i / 8 * 3) & 7) << 8;
                    grid(entry, i % 8) - 7 - 2 * (high >> 15) as i8
                })
            }
            IQ1_M => {
                // Its half-precision scale lies in the top nibbles of the other scales' words.
                let scale = f16::from_bits((0..4).map(|j| short(48 + 2 * j) >> 12 << (4 * j)).sum()).to_f32();
                let scales = halves(&|j| scale * odd((short(48 + j / 4 * 2) >> (j % 4 * 3) & 7) as i8) / 8.0);
                Group::new(scales, |i| {
                    let high = bits(32 + 2 * group + i / 16, i / 8 % 2 * 4, 4);
                    let entry = block[4 * group + i / 8] as usize | (high as usize & 7) << 8;
                    grid(entry, i % 8) - 7 - 2 * (high >> 3)
                })
            }
        }
    }

    /// Whole blocks.
    pub fn decode(self, blocks: &[u8], weights: &mut [f32]) {
        let groups = blocks
            .chunks_exact(self.bytes())
            .flat_map(|block| (0..self.weights() / GROUP).map(move |group| self.unpack(block, group)));
        for (target, group) in weights.as_chunks_mut().0.iter_mut().zip(groups) {
            *target = group.weights();
        }
    }
}
