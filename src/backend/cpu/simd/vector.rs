//! What every instruction set offers: vectors of 64 bytes, in as many registers as that takes.

use bytemuck::{Pod, Zeroable, cast};

use crate::program::Combine;

/// Of 32 bits.
pub const LANES: usize = 16;

/// A vector in memory, within one cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Vector(pub [u32; LANES]);

/// A value of this type proves that the processor has its instructions.
///
/// They are fast only when inlined into [`Simd::enable`], so everything between is `#[inline(always)]`,
/// closures too.
pub trait Simd: Copy + Send + Sync + 'static {
    /// Sixteen floats.
    type Floats: Pod + Send + Sync;
    /// Sixteen words, 32 shorts or 64 bytes.
    type Ints: Pod + Send + Sync;

    /// The registers hold 24 vectors of sums; otherwise 6.
    const IS_WIDE: bool = false;
    /// What [`Self::dot_bytes`] wants added to its first operand's bytes; `None` if it is no faster than
    /// shorts.
    const BYTE_OFFSET: Option<u8> = None;

    /// Runs work that is compiled for this instruction set.
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// A NaN in `b` is kept.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Likewise.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn sum(self, a: Self::Floats) -> f32;
    fn largest(self, a: Self::Floats) -> f32;
    /// Each lane gets the sum of its four.
    fn sum_fours(self, a: Self::Floats) -> Self::Floats;
    /// To the nearest words.
    fn round(self, a: Self::Floats) -> Self::Ints;
    fn to_floats(self, words: Self::Ints) -> Self::Floats;

    fn load_halves(self, bytes: &[u8; 32]) -> Self::Floats;
    /// Signed, as words.
    fn load_shorts(self, bytes: &[u8; 32]) -> Self::Ints;
    /// Likewise.
    fn load_bytes(self, bytes: &[u8; 16]) -> Self::Ints;
    /// `N` is 1, 2, 4 or 8.
    fn repeat<const N: usize>(self, words: &[u32; N]) -> Self::Ints;
    fn to_high_shorts(self, words: Self::Ints) -> Self::Ints;
    /// Words to shorts, in order. They must fit.
    fn narrow_words(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Shorts to signed bytes, likewise.
    fn narrow_shorts(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;

    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;

    // These work on shorts.
    fn widen(self, bytes: &[u8; 32]) -> Self::Ints;
    fn widen_signed(self, bytes: &[u8; 32]) -> Self::Ints;
    /// Sixteen of the first, then sixteen of the second.
    fn halves(self, first: i16, second: i16) -> Self::Ints;
    /// Sixteen signed bytes, in the form that [`Self::pick`] wants.
    fn scales(self, bytes: &[u8; 16]) -> Self::Ints;
    /// Like [`Self::halves`], of those two scales.
    fn pick(self, scales: Self::Ints, first: usize, second: usize) -> Self::Ints;
    /// -1 for each bit that is set, and 0 for the others.
    fn spread_bits(self, bits: u32) -> Self::Ints;
    /// The low ones, then the high ones.
    fn nibbles(self, bytes: &[u8; 16]) -> Self::Ints;
    /// A table in the form that [`Self::look_up`] wants.
    fn table(self, values: [i16; 16]) -> Self::Ints;
    /// What [`Self::nibbles`] pick from the table.
    fn look_up(self, table: Self::Ints, bytes: &[u8; 16]) -> Self::Ints;
    fn subtract(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn multiply(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// With zeros.
    fn shift_right(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Adds the products of each word's two shorts to it.
    fn dot_shorts(self, sums: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;

    /// Adds the products of each word's four bytes to it.
    #[inline(always)]
    fn dot_bytes(self, sums: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        let [a, b]: [[[i8; 4]; LANES]; 2] = cast([a, b]);
        let mut sums: [i32; LANES] = cast(sums);
        for (lane, sum) in sums.iter_mut().enumerate() {
            *sum += (0..4).map(|i| i32::from(a[lane][i]) * i32::from(b[lane][i])).sum::<i32>();
        }
        cast(sums)
    }

    #[inline(always)]
    fn transpose(self, rows: &[Self::Floats; LANES]) -> [Self::Floats; LANES] {
        let rows: &[[f32; LANES]; LANES] = bytemuck::cast_ref(rows);
        cast::<[[f32; LANES]; LANES], _>(std::array::from_fn(|col| rows.each_ref().map(|row| row[col])))
    }

    #[inline(always)]
    fn splat_half(self, bits: u16) -> Self::Floats {
        self.splat(half::f16::from_bits(bits).to_f32_const())
    }

    #[inline(always)]
    fn shorts(self, value: i16) -> Self::Ints {
        self.halves(value, value)
    }

    /// Each short's lowest four bits, times a scale below 64.
    #[inline(always)]
    fn scale_nibbles(self, shorts: Self::Ints, scale: u8) -> Self::Ints {
        // A whole word can be broadcast by a load alone.
        static TWICE: [[u32; 1]; 64] = {
            let mut words = [[0]; 64];
            let mut scale = 0;
            while scale < 64 {
                words[scale] = [scale as u32 * 0x1_0001];
                scale += 1;
            }
            words
        };
        self.multiply(self.and(shorts, self.shorts(15)), self.repeat(&TWICE[usize::from(scale % 64)]))
    }

    #[inline(always)]
    fn zero(self) -> Self::Floats {
        Zeroable::zeroed()
    }

    /// Zeros follow fewer than sixteen.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Floats {
        cast(padded::<_, LANES>(values))
    }

    /// As many as fit.
    #[inline(always)]
    fn store(self, values: Self::Floats, target: &mut [f32]) {
        let values: [f32; LANES] = cast(values);
        match target.first_chunk_mut() {
            Some(whole) => *whole = values,
            None => target.copy_from_slice(&values[..target.len()]),
        }
    }

    #[inline(always)]
    fn abs(self, a: Self::Floats) -> Self::Floats {
        cast(self.and(cast(a), self.repeat(&[u32::MAX >> 1])))
    }

    /// Within two units of the last place; 0 below -88, and finite above.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        let x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x));
        let power = self.to_floats(self.round(self.mul(x, self.splat(std::f32::consts::LOG2_E))));
        // ln 2 in two parts, the first of which multiplies exactly.
        let rest =
            self.fma(power, self.splat(2.121_944_4e-4), self.fma(power, self.splat(-355.0 / 512.0), x));
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.fma(series, rest, self.splat(coefficient));
        }
        let unit = (1 << 23) as f32;
        self.mul(series, cast(self.round(self.fma(power, self.splat(unit), self.splat(127.0 * unit)))))
    }

    #[inline(always)]
    fn combine(self, how: Combine, held: Self::Floats, new: Self::Floats) -> Self::Floats {
        match how {
            Combine::Replace => new,
            Combine::Add => self.add(held, new),
            Combine::Gate => self.mul(self.gate(held, held), new),
            Combine::Multiply => self.mul(held, new),
            Combine::GeluGate => self.mul(self.gelu(held), new),
            Combine::SigmoidGate => self.gate(new, held),
            Combine::ClampedGate => {
                let limit = self.splat(Combine::CLAMP);
                let gate = self.min(limit, held);
                let up =
                    self.add(self.min(limit, self.max(self.splat(-Combine::CLAMP), new)), self.splat(1.0));
                self.mul(self.gate(gate, self.mul(gate, self.splat(Combine::CLAMPED_SLOPE))), up)
            }
        }
    }

    /// The approximation by tanh, which is a sigmoid of twice as much.
    #[inline(always)]
    fn gelu(self, x: Self::Floats) -> Self::Floats {
        const SLOPE: f32 = 1.595_769;
        self.gate(x, self.mul(x, self.fma(self.mul(x, x), self.splat(0.044715 * SLOPE), self.splat(SLOPE))))
    }

    /// `a * sigmoid(b)`
    #[inline(always)]
    fn gate(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        self.div(a, self.add(self.splat(1.0), self.exp(self.sub(self.zero(), b))))
    }
}

/// The first `N`, with zeros for those that are not there.
#[inline(always)]
pub fn padded<T: Pod, const N: usize>(items: &[T]) -> [T; N] {
    match items.first_chunk() {
        Some(whole) => *whole,
        None => {
            let mut all = [T::zeroed(); N];
            all[..items.len()].copy_from_slice(items);
            all
        }
    }
}

/// Asks for the cache line at this offset, which may lie beyond the bytes. It goes to the nearest cache if it
/// is wanted `SOON`, and otherwise to the second.
#[inline(always)]
pub fn prefetch<const SOON: bool>(bytes: &[u8], offset: usize) {
    let address = bytes.as_ptr().wrapping_add(offset);
    // SAFETY: a prefetch touches no memory and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if SOON {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
    // SAFETY: likewise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        if SOON {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
    let _ = address;
}

/// Defines methods whose bodies call intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident$(<const $n:ident>)?($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name$(<const $n: usize>)?(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` exists only where the instructions do, and none of them takes a pointer.
            #[allow(unused_unsafe)]
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;
