//! Plain arrays, for any processor. The compiler vectorizes what it can.

use std::array::from_fn;

use bytemuck::{Pod, cast};

use super::vector::{LANES, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

type Floats = [f32; LANES];
type Ints = [i16; 2 * LANES];

macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> $output $body
    )*};
}

fn words(ints: Ints) -> [i32; LANES] {
    cast(ints)
}

fn from_words(word: impl FnMut(usize) -> i32) -> Ints {
    cast::<[i32; LANES], _>(from_fn(word))
}

fn short<T: Pod>(bytes: &[u8; 32], index: usize) -> T {
    cast::<_, [T; LANES]>(*bytes)[index]
}

impl Simd for Portable {
    type Floats = Floats;
    type Ints = Ints;

    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn repeat<const N: usize>(self, words: &[u32; N]) -> Ints {
        from_words(|i| words[i % N] as i32)
    }

    methods! {
        fn splat(value: f32) -> Floats { [value; LANES] }
        fn add(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] + b[i]) }
        fn sub(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] - b[i]) }
        fn mul(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] * b[i]) }
        fn div(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] / b[i]) }
        fn max(a: Floats, b: Floats) -> Floats { from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] }) }
        fn min(a: Floats, b: Floats) -> Floats { from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] }) }
        fn fma(a: Floats, b: Floats, c: Floats) -> Floats { from_fn(|i| a[i] * b[i] + c[i]) }
        fn sum(a: Floats) -> f32 { a.iter().sum() }
        fn largest(a: Floats) -> f32 { a.into_iter().fold(f32::NEG_INFINITY, f32::max) }
        fn sum_fours(a: Floats) -> Floats { from_fn(|i| a[i / 4 * 4..][..4].iter().sum()) }
        fn round(a: Floats) -> Ints { from_words(|i| a[i].round_ties_even() as i32) }
        fn to_floats(ints: Ints) -> Floats { words(ints).map(|word| word as f32) }

        fn load_halves(bytes: &[u8; 32]) -> Floats { from_fn(|i| short::<half::f16>(bytes, i).to_f32_const()) }
        fn load_shorts(bytes: &[u8; 32]) -> Ints { from_words(|i| short::<i16>(bytes, i).into()) }
        fn load_bytes(bytes: &[u8; 16]) -> Ints { from_words(|i| (bytes[i] as i8).into()) }
        fn to_high_shorts(ints: Ints) -> Ints { cast(words(ints).map(|word| word << 16)) }
        fn narrow_words(a: Ints, b: Ints) -> Ints { cast([a, b].map(|ints| words(ints).map(|word| word as i16))) }
        fn narrow_shorts(a: Ints, b: Ints) -> Ints { cast([a, b].map(|shorts| shorts.map(|short| short as i8))) }
        fn and(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i] & b[i]) }
        fn xor(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i] ^ b[i]) }

        fn widen(bytes: &[u8; 32]) -> Ints { bytes.map(i16::from) }
        fn widen_signed(bytes: &[u8; 32]) -> Ints { bytes.map(|byte| (byte as i8).into()) }
        fn halves(first: i16, second: i16) -> Ints { cast([[first; LANES], [second; LANES]]) }
        fn scales(bytes: &[u8; 16]) -> Ints { from_fn(|i| (bytes[i % LANES] as i8).into()) }
        fn pick(scales: Ints, first: usize, second: usize) -> Ints { Portable.halves(scales[first], scales[second]) }
        fn spread_bits(bits: u32) -> Ints { from_fn(|i| -((bits >> i & 1) as i16)) }
        fn nibbles(bytes: &[u8; 16]) -> Ints { cast([bytes.map(|byte| i16::from(byte & 15)), bytes.map(|byte| i16::from(byte >> 4))]) }
        fn table(values: [i16; 16]) -> Ints { cast([values; 2]) }
        fn look_up(table: Ints, bytes: &[u8; 16]) -> Ints { Portable.nibbles(bytes).map(|code| table[code as usize]) }
        fn subtract(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i].wrapping_sub(b[i])) }
        fn multiply(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i].wrapping_mul(b[i])) }
        fn shift_left(a: Ints, bits: usize) -> Ints { a.map(|short| short << bits) }
        fn shift_right(a: Ints, bits: usize) -> Ints { a.map(|short| (short as u16 >> bits) as i16) }
        fn dot_shorts(sums: Ints, a: Ints, b: Ints) -> Ints {
            let sums = words(sums);
            let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
            from_words(|i| sums[i].wrapping_add(product(2 * i)).wrapping_add(product(2 * i + 1)))
        }
    }
}
