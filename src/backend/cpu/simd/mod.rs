//! A small vector layer. Kernels are written once over [`Simd`], and this folder holds their `unsafe`.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod level;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod reading;
mod vector;

pub use level::{Level, WithSimd};
pub use reading::{READING, Reading};
pub use vector::{LANES, Simd, Vector, padded, prefetch};
