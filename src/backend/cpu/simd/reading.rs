//! How a core reads memory fastest, which differs by its maker. It changes no sum.

use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub struct Reading {
    /// It reads from so many places in turn.
    pub streams: usize,
    /// How far ahead it asks for memory. The hardware's own prefetching stops at each page.
    pub prefetch_bytes: usize,
}

/// Four streams are a quarter faster than one on Ice Lake, and up to two fifths slower on Zen 5.
pub static READING: LazyLock<Reading> = LazyLock::new(|| match is_intel() {
    true => Reading { streams: 4, prefetch_bytes: 1152 },
    false => Reading { streams: 1, prefetch_bytes: 4096 },
});

fn is_intel() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    false
}
