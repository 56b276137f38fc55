//! AVX2 with FMA and F16C: Haswell, Zen and later.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::vector::{LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let is_there = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        is_there.then_some(Self(()))
    }
}

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// Applies an instruction to each half of its operands.
macro_rules! both {
    ($instruction:expr, $($operand:expr),*) => { [$instruction($($operand[0]),*), $instruction($($operand[1]),*)] };
}

/// Folds the sixteen lanes into one.
macro_rules! reduce {
    ($wide:ident, $narrow:ident, $a:expr) => {{
        let [low, high]: [__m128; 2] = cast($wide($a[0], $a[1]));
        let four = $narrow(low, high);
        let two = $narrow(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
    }};
}

/// Packing works within each 128 bits.
macro_rules! narrow {
    ($pack:ident, $a:expr) => {
        _mm256_permute4x64_epi64::<0xd8>($pack($a[0], $a[1]))
    };
}

/// Keeps LLVM from moving masks and shifts before a widening, which it must then do once for each.
#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut value: __m256i) -> __m256i {
    // SAFETY: it is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,bmi2,popcnt")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found them.
        unsafe { enabled(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn add(a: Floats, b: Floats) -> Floats { both!(_mm256_add_ps, a, b) }
        fn sub(a: Floats, b: Floats) -> Floats { both!(_mm256_sub_ps, a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(_mm256_mul_ps, a, b) }
        fn div(a: Floats, b: Floats) -> Floats { both!(_mm256_div_ps, a, b) }
        fn max(a: Floats, b: Floats) -> Floats { both!(_mm256_max_ps, a, b) }
        fn min(a: Floats, b: Floats) -> Floats { both!(_mm256_min_ps, a, b) }
        fn fma(a: Floats, b: Floats, c: Floats) -> Floats { both!(_mm256_fmadd_ps, a, b, c) }
        fn sum(a: Floats) -> f32 { reduce!(_mm256_add_ps, _mm_add_ps, a) }
        fn largest(a: Floats) -> f32 { reduce!(_mm256_max_ps, _mm_max_ps, a) }
        fn sum_fours(a: Floats) -> Floats {
            let pairs = both!(_mm256_add_ps, a, both!(_mm256_permute_ps::<0xb1>, a));
            both!(_mm256_add_ps, pairs, both!(_mm256_permute_ps::<0x4e>, pairs))
        }
        fn round(a: Floats) -> Ints { both!(_mm256_cvtps_epi32, a) }
        fn to_floats(words: Ints) -> Floats { both!(_mm256_cvtepi32_ps, words) }

        fn load_halves(bytes: &[u8; 32]) -> Floats { both!(_mm256_cvtph_ps, cast::<_, [__m128i; 2]>(*bytes)) }
        fn splat_half(bits: u16) -> Floats { [_mm256_cvtph_ps(_mm_set1_epi16(bits as i16)); 2] }
        fn load_shorts(bytes: &[u8; 32]) -> Ints { both!(_mm256_cvtepi16_epi32, cast::<_, [__m128i; 2]>(*bytes)) }
        fn load_bytes(bytes: &[u8; 16]) -> Ints {
            both!(_mm256_cvtepi8_epi32, both!(_mm_cvtsi64_si128, cast::<_, [i64; 2]>(*bytes)))
        }
        fn repeat<const N>(words: &[u32; N]) -> Ints {
            [match N {
                1 => _mm256_set1_epi32(words[0] as i32),
                2 => _mm256_set1_epi64x(cast(*words)),
                4 => _mm256_broadcastsi128_si256(cast(*words)),
                _ => cast(*words),
            }; 2]
        }
        fn to_high_shorts(words: Ints) -> Ints { both!(_mm256_slli_epi32::<16>, words) }
        fn narrow_words(a: Ints, b: Ints) -> Ints { [narrow!(_mm256_packs_epi32, a), narrow!(_mm256_packs_epi32, b)] }
        fn narrow_shorts(a: Ints, b: Ints) -> Ints { [narrow!(_mm256_packs_epi16, a), narrow!(_mm256_packs_epi16, b)] }
        fn and(a: Ints, b: Ints) -> Ints { both!(_mm256_and_si256, a, b) }
        fn xor(a: Ints, b: Ints) -> Ints { both!(_mm256_xor_si256, a, b) }

        fn widen(bytes: &[u8; 32]) -> Ints { both!(opaque, both!(_mm256_cvtepu8_epi16, cast::<_, [__m128i; 2]>(*bytes))) }
        fn widen_signed(bytes: &[u8; 32]) -> Ints { both!(_mm256_cvtepi8_epi16, cast::<_, [__m128i; 2]>(*bytes)) }
        fn halves(first: i16, second: i16) -> Ints { both!(_mm256_set1_epi16, [first, second]) }
        fn scales(bytes: &[u8; 16]) -> Ints { both!(_mm256_cvtepi8_epi16, both!(_mm_set1_epi64x, cast::<_, [i64; 2]>(*bytes))) }
        fn pick(scales: Ints, first: usize, second: usize) -> Ints {
            let places = both!(_mm256_set1_epi16, [first as i16 % 8 * 0x202 + 0x100, second as i16 % 8 * 0x202 + 0x100]);
            both!(_mm256_shuffle_epi8, [scales[first / 8], scales[second / 8]], places)
        }
        fn spread_bits(bits: u32) -> Ints {
            let own: __m256i = cast([1u16, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768]);
            let all = both!(_mm256_set1_epi16, [bits as i16, (bits >> 16) as i16]);
            both!(_mm256_cmpeq_epi16, both!(_mm256_and_si256, all, [own; 2]), [own; 2])
        }
        fn nibbles(bytes: &[u8; 16]) -> Ints {
            let wide = _mm256_cvtepu8_epi16(cast(*bytes));
            [_mm256_and_si256(wide, _mm256_set1_epi16(15)), _mm256_srli_epi16::<4>(wide)]
        }
        fn table(values: [i16; 16]) -> Ints {
            cast([[values.map(|value| value as u8); 2], [values.map(|value| (value >> 8) as u8); 2]])
        }
        fn look_up(table: Ints, bytes: &[u8; 16]) -> Ints {
            // Each 128 bits get eight bytes' low nibbles and then their high ones, as unpacking wants them.
            let [first, second] = both!(_mm256_set1_epi64x, cast::<_, [i64; 2]>(*bytes));
            let twice = _mm256_blend_epi32::<0xf0>(first, second);
            let codes = _mm256_and_si256(_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 4, 0, 4)), _mm256_set1_epi8(15));
            let [low, high] = both!(_mm256_shuffle_epi8, table, [codes; 2]);
            [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
        }
        fn subtract(a: Ints, b: Ints) -> Ints { both!(_mm256_sub_epi16, a, b) }
        fn multiply(a: Ints, b: Ints) -> Ints { both!(_mm256_mullo_epi16, a, b) }
        fn shift_left(a: Ints, bits: usize) -> Ints { both!(_mm256_sll_epi16, a, [_mm_cvtsi32_si128(bits as i32); 2]) }
        fn shift_right(a: Ints, bits: usize) -> Ints { both!(_mm256_srl_epi16, a, [_mm_cvtsi32_si128(bits as i32); 2]) }
        fn dot_shorts(sums: Ints, a: Ints, b: Ints) -> Ints { both!(_mm256_add_epi32, sums, both!(_mm256_madd_epi16, a, b)) }

        fn transpose(rows: &[Floats; LANES]) -> [Floats; LANES] {
            let mut result = *rows;
            // Four columns at a time, of rows that are four apart in a register's two halves.
            let fours: &[[__m128; 4]; LANES] = bytemuck::cast_ref(rows);
            for half in 0..2 {
                for col in 0..4 {
                    let mut lines = [_mm256_setzero_ps(); 4];
                    for (i, line) in lines.iter_mut().enumerate() {
                        *line = _mm256_setr_m128(fours[8 * half + i][col], fours[8 * half + i + 4][col]);
                    }
                    for _ in 0..2 {
                        let [a, b, c, d] = lines;
                        lines = [_mm256_unpacklo_ps(a, c), _mm256_unpackhi_ps(a, c), _mm256_unpacklo_ps(b, d), _mm256_unpackhi_ps(b, d)];
                    }
                    for (i, line) in lines.into_iter().enumerate() {
                        result[4 * col + i][half] = line;
                    }
                }
            }
            result
        }
    }
}
