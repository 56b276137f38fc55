//! NEON, which every 64-bit ARM processor has, with or without its dot products.

use std::arch::{aarch64::*, asm};

use bytemuck::cast;

use super::vector::{Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon<const HAS_DOT: bool>(());

impl<const HAS_DOT: bool> Neon<HAS_DOT> {
    pub fn detect() -> Option<Self> {
        (!HAS_DOT || std::arch::is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }
}

type Floats = [float32x4_t; 4];
type Ints = [int16x8_t; 4];

/// Applies an instruction to each quarter of its operands, as whatever types it takes.
macro_rules! each {
    ($instruction:expr, $($operand:expr),*) => {
        cast([
            $instruction($(cast($operand[0])),*),
            $instruction($(cast($operand[1])),*),
            $instruction($(cast($operand[2])),*),
            $instruction($(cast($operand[3])),*),
        ])
    };
}

/// Stable Rust has no intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it works on registers alone.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

impl<const HAS_DOT: bool> Simd for Neon<HAS_DOT> {
    type Floats = Floats;
    type Ints = Ints;

    const BYTE_OFFSET: Option<u8> = if HAS_DOT { Some(0) } else { None };

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found it.
        if HAS_DOT { unsafe { enabled(work) } } else { work() }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn add(a: Floats, b: Floats) -> Floats { each!(vaddq_f32, a, b) }
        fn sub(a: Floats, b: Floats) -> Floats { each!(vsubq_f32, a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(vmulq_f32, a, b) }
        fn div(a: Floats, b: Floats) -> Floats { each!(vdivq_f32, a, b) }
        fn max(a: Floats, b: Floats) -> Floats { each!(vmaxq_f32, a, b) }
        fn min(a: Floats, b: Floats) -> Floats { each!(vminq_f32, a, b) }
        fn fma(a: Floats, b: Floats, c: Floats) -> Floats { each!(vfmaq_f32, c, a, b) }
        fn sum(a: Floats) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[1]), vaddq_f32(a[2], a[3]))) }
        fn largest(a: Floats) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[1]), vmaxq_f32(a[2], a[3]))) }
        fn sum_fours(a: Floats) -> Floats {
            let pairs: Floats = each!(vpaddq_f32, a, a);
            each!(vpaddq_f32, pairs, pairs)
        }
        fn round(a: Floats) -> Ints { each!(vcvtnq_s32_f32, a) }
        fn to_floats(words: Ints) -> Floats { each!(vcvtq_f32_s32, words) }

        fn load_halves(bytes: &[u8; 32]) -> Floats {
            cast(cast::<_, [u64; 4]>(*bytes).map(|four| vcvt_f32_f16(vreinterpret_f16_u64(vcreate_u64(four)))))
        }
        fn splat_half(bits: u16) -> Floats { [vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits))); 4] }
        fn load_shorts(bytes: &[u8; 32]) -> Ints { each!(vmovl_s16, cast::<_, [u64; 4]>(*bytes)) }
        fn load_bytes(bytes: &[u8; 16]) -> Ints {
            let [low, high] = [vmovl_s8(vget_low_s8(cast(*bytes))), vmovl_high_s8(cast(*bytes))];
            each!(vmovl_s16, cast::<_, [u64; 4]>([low, high]))
        }
        fn repeat<const N>(words: &[u32; N]) -> Ints {
            match N {
                1 => cast([vdupq_n_u32(words[0]); 4]),
                2 => cast([vdupq_n_u64(cast(*words)); 4]),
                4 => [cast(*words); 4],
                _ => cast([cast::<_, [uint32x4_t; 2]>(*words); 2]),
            }
        }
        fn to_high_shorts(words: Ints) -> Ints { each!(vshlq_n_u32::<16>, words) }
        fn narrow_words(a: Ints, b: Ints) -> Ints { each!(vuzp1q_s16, [a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]]) }
        fn narrow_shorts(a: Ints, b: Ints) -> Ints { each!(vuzp1q_s8, [a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]]) }
        fn and(a: Ints, b: Ints) -> Ints { each!(vandq_s16, a, b) }
        fn xor(a: Ints, b: Ints) -> Ints { each!(veorq_s16, a, b) }

        fn widen(bytes: &[u8; 32]) -> Ints { each!(vmovl_u8, cast::<_, [u64; 4]>(*bytes)) }
        fn widen_signed(bytes: &[u8; 32]) -> Ints { each!(vmovl_s8, cast::<_, [u64; 4]>(*bytes)) }
        fn halves(first: i16, second: i16) -> Ints { each!(vdupq_n_s16, [first, first, second, second]) }
        fn scales(bytes: &[u8; 16]) -> Ints { cast([[vmovl_s8(vget_low_s8(cast(*bytes))), vmovl_high_s8(cast(*bytes))]; 2]) }
        fn pick(scales: Ints, first: usize, second: usize) -> Ints {
            let scales: [i16; 32] = cast(scales);
            each!(vdupq_n_s16, [scales[first], scales[first], scales[second], scales[second]])
        }
        fn spread_bits(bits: u32) -> Ints {
            let all: Ints = each!(vdupq_n_u16, [bits as u16, (bits >> 8) as u16, (bits >> 16) as u16, (bits >> 24) as u16]);
            each!(vtstq_u16, all, [[1u16, 2, 4, 8, 16, 32, 64, 128]; 4])
        }
        fn nibbles(bytes: &[u8; 16]) -> Ints {
            let codes = [vandq_u8(cast(*bytes), vdupq_n_u8(15)), vshrq_n_u8::<4>(cast(*bytes))];
            each!(vmovl_u8, cast::<_, [u64; 4]>(codes))
        }
        fn table(values: [i16; 16]) -> Ints {
            cast([[values.map(|value| value as u8), values.map(|value| (value >> 8) as u8)]; 2])
        }
        fn look_up(table: Ints, bytes: &[u8; 16]) -> Ints {
            let [first, second] = [vandq_u8(cast(*bytes), vdupq_n_u8(15)), vshrq_n_u8::<4>(cast(*bytes))];
            let [a, b, c, d]: [uint8x16_t; 4] = each!(vqtbl1q_u8, table, [first, first, second, second]);
            cast([vzip1q_u8(a, b), vzip2q_u8(a, b), vzip1q_u8(c, d), vzip2q_u8(c, d)])
        }
        fn subtract(a: Ints, b: Ints) -> Ints { each!(vsubq_s16, a, b) }
        fn multiply(a: Ints, b: Ints) -> Ints { each!(vmulq_s16, a, b) }
        fn shift_left(a: Ints, bits: usize) -> Ints { each!(vshlq_u16, a, [vdupq_n_s16(bits as i16); 4]) }
        fn shift_right(a: Ints, bits: usize) -> Ints { each!(vshlq_u16, a, [vdupq_n_s16(-(bits as i16)); 4]) }
        fn dot_shorts(sums: Ints, a: Ints, b: Ints) -> Ints {
            let [low_a, low_b]: [[u64; 4]; 2] = [each!(vget_low_s16, a), each!(vget_low_s16, b)];
            let low: Ints = each!(vmull_s16, low_a, low_b);
            let high: Ints = each!(vmull_high_s16, a, b);
            let pairs: Ints = each!(vpaddq_s32, low, high);
            each!(vaddq_s32, sums, pairs)
        }
        fn dot_bytes(sums: Ints, a: Ints, b: Ints) -> Ints {
            assert!(HAS_DOT);
            each!(signed_dot, sums, a, b)
        }
    }
}
