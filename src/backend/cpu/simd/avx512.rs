//! AVX-512 with VNNI: Ice Lake, Zen 4 and later.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::vector::{LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let is_there = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        is_there.then_some(Self(()))
    }
}

type Floats = __m512;
type Ints = __m512i;

/// The high nibbles are in the second half.
const NIBBLE_SHIFTS: [[u16; 16]; 2] = [[0; 16], [4; 16]];

/// LLVM would part the intrinsic into two instructions, to shorten a chain that other sums hide.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_short_products(mut sums: Ints, a: Ints, b: Ints) -> Ints {
    // SAFETY: it works on registers alone.
    unsafe {
        std::arch::asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

impl Simd for Avx512 {
    type Floats = Floats;
    type Ints = Ints;

    const IS_WIDE: bool = true;
    const BYTE_OFFSET: Option<u8> = Some(128);

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,bmi2,popcnt")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found them.
        unsafe { enabled(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { _mm512_set1_ps(value) }
        fn add(a: Floats, b: Floats) -> Floats { _mm512_add_ps(a, b) }
        fn sub(a: Floats, b: Floats) -> Floats { _mm512_sub_ps(a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { _mm512_mul_ps(a, b) }
        fn div(a: Floats, b: Floats) -> Floats { _mm512_div_ps(a, b) }
        fn max(a: Floats, b: Floats) -> Floats { _mm512_max_ps(a, b) }
        fn min(a: Floats, b: Floats) -> Floats { _mm512_min_ps(a, b) }
        fn fma(a: Floats, b: Floats, c: Floats) -> Floats { _mm512_fmadd_ps(a, b, c) }
        fn sum(a: Floats) -> f32 { _mm512_reduce_add_ps(a) }
        fn largest(a: Floats) -> f32 { _mm512_reduce_max_ps(a) }
        fn sum_fours(a: Floats) -> Floats {
            let pairs = _mm512_add_ps(a, _mm512_permute_ps::<0xb1>(a));
            _mm512_add_ps(pairs, _mm512_permute_ps::<0x4e>(pairs))
        }
        fn round(a: Floats) -> Ints { _mm512_cvtps_epi32(a) }
        fn to_floats(words: Ints) -> Floats { _mm512_cvtepi32_ps(words) }

        fn load_halves(bytes: &[u8; 32]) -> Floats { _mm512_cvtph_ps(cast(*bytes)) }
        fn splat_half(bits: u16) -> Floats { _mm512_cvtph_ps(_mm256_set1_epi16(bits as i16)) }
        fn load_shorts(bytes: &[u8; 32]) -> Ints { _mm512_cvtepi16_epi32(cast(*bytes)) }
        fn load_bytes(bytes: &[u8; 16]) -> Ints { _mm512_cvtepi8_epi32(cast(*bytes)) }
        fn repeat<const N>(words: &[u32; N]) -> Ints {
            match N {
                1 => _mm512_set1_epi32(words[0] as i32),
                2 => _mm512_set1_epi64(cast(*words)),
                4 => _mm512_broadcast_i32x4(cast(*words)),
                _ => _mm512_broadcast_i64x4(cast(*words)),
            }
        }
        fn to_high_shorts(words: Ints) -> Ints { _mm512_slli_epi32::<16>(words) }
        fn narrow_words(a: Ints, b: Ints) -> Ints {
            _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packs_epi32(a, b))
        }
        fn narrow_shorts(a: Ints, b: Ints) -> Ints {
            _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packs_epi16(a, b))
        }
        fn and(a: Ints, b: Ints) -> Ints { _mm512_and_si512(a, b) }
        fn xor(a: Ints, b: Ints) -> Ints { _mm512_xor_si512(a, b) }

        fn widen(bytes: &[u8; 32]) -> Ints { _mm512_cvtepu8_epi16(cast(*bytes)) }
        fn widen_signed(bytes: &[u8; 32]) -> Ints { _mm512_cvtepi8_epi16(cast(*bytes)) }
        fn shorts(value: i16) -> Ints { _mm512_set1_epi16(value) }
        fn halves(first: i16, second: i16) -> Ints {
            _mm512_mask_set1_epi16(_mm512_set1_epi16(first), 0xffff_0000, second)
        }
        fn scales(bytes: &[u8; 16]) -> Ints { _mm512_cvtepi8_epi16(_mm256_broadcastsi128_si256(cast(*bytes))) }
        fn pick(scales: Ints, first: usize, second: usize) -> Ints {
            _mm512_permutexvar_epi16(cast([[first as u16; 16], [second as u16; 16]]), scales)
        }
        fn spread_bits(bits: u32) -> Ints { _mm512_movm_epi16(bits) }
        fn nibbles(bytes: &[u8; 16]) -> Ints {
            let twice = _mm512_cvtepu8_epi16(_mm256_broadcastsi128_si256(cast(*bytes)));
            _mm512_and_si512(_mm512_srlv_epi16(twice, cast(NIBBLE_SHIFTS)), _mm512_set1_epi16(15))
        }
        fn table(values: [i16; 16]) -> Ints { cast([values; 2]) }
        fn look_up(table: Ints, bytes: &[u8; 16]) -> Ints {
            // The table is there twice, so a fifth bit does no harm.
            let twice = _mm512_cvtepu8_epi16(_mm256_broadcastsi128_si256(cast(*bytes)));
            _mm512_permutexvar_epi16(_mm512_srlv_epi16(twice, cast(NIBBLE_SHIFTS)), table)
        }
        fn scale_nibbles(shorts: Ints, scale: u8) -> Ints {
            static MULTIPLES: [Ints; 64] = {
                let mut tables = [[0u16; 32]; 64];
                let mut index = 0;
                while index < 64 * 32 {
                    tables[index / 32][index % 32] = (index / 32 * (index % 16)) as u16;
                    index += 1;
                }
                bytemuck::must_cast(tables)
            };
            _mm512_permutexvar_epi16(shorts, MULTIPLES[usize::from(scale % 64)])
        }
        fn subtract(a: Ints, b: Ints) -> Ints { _mm512_sub_epi16(a, b) }
        fn multiply(a: Ints, b: Ints) -> Ints { _mm512_mullo_epi16(a, b) }
        fn shift_left(a: Ints, bits: usize) -> Ints { _mm512_sll_epi16(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: Ints, bits: usize) -> Ints { _mm512_srl_epi16(a, _mm_cvtsi32_si128(bits as i32)) }
        fn dot_shorts(sums: Ints, a: Ints, b: Ints) -> Ints { add_short_products(sums, a, b) }
        fn dot_bytes(sums: Ints, a: Ints, b: Ints) -> Ints { _mm512_dpbusd_epi32(sums, a, b) }

        fn transpose(rows: &[Floats; LANES]) -> [Floats; LANES] {
            // Four perfect shuffles of all 256 values.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            let mut rows = *rows;
            for _ in 0..4 {
                let before = rows;
                for i in 0..8 {
                    rows[2 * i] = _mm512_permutex2var_ps(before[i], low, before[i + 8]);
                    rows[2 * i + 1] = _mm512_permutex2var_ps(before[i], high, before[i + 8]);
                }
            }
            rows
        }
    }
}
