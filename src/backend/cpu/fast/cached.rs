//! Reads the KV cache.

use crate::backend::{
    cpu::simd::{Simd, padded},
    tables::{CacheType, Entries},
};

/// Sixteen values of a key (side 0) or a value (side 1), from this place in its head. Those past the head's
/// end mean nothing.
#[inline(always)]
pub fn load<V: Simd>(v: V, entries: &Entries, entry: &[u8], side: usize, place: usize) -> V::Floats {
    let width = entries.width as usize;
    if entries.cache_type == CacheType::F16 {
        return v.load_halves(&padded(&entry[2 * (side * width + place)..]));
    }
    let size = &entry[entries.sides as usize * width + place / CacheType::BLOCK as usize * 4 + 2 * side..];
    let size = f32::from_le_bytes([0, 0, size[0], size[1]]);
    v.mul(v.to_floats(v.load_bytes(&padded(&entry[side * width + place..]))), v.splat(size / 127.0))
}
