//! A small vector layer. Kernels are written once over [`Simd`], and this folder holds their `unsafe`.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod level;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod vector;

pub use level::{Level, WithSimd};
pub use vector::{LANES, PREFETCH_BYTES, Simd, Vector, padded, prefetch};
