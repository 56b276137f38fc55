//! Chooses the instruction set when the program runs.

#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};
use super::{portable::Portable, vector::Simd};
use crate::error::{Error, Result};

const VARIABLE: &str = "SLUICE_CPU_LEVEL";

/// Work that can be done with any of them.
pub trait WithSimd {
    type Output;

    fn with<V: Simd>(self, v: V) -> Self::Output;
}

macro_rules! levels {
    ($($(#[$condition:meta])? $variant:ident($simd:ty) = $name:literal if $found:expr,)*) => {
        #[derive(Clone, Copy)]
        pub enum Level {
            $($(#[$condition])? $variant($simd),)*
        }

        impl Level {
            /// Those that this processor has, the best first.
            pub fn available() -> Vec<Self> {
                [$($(#[$condition])? $found.map(Self::$variant),)*].into_iter().flatten().collect()
            }

            pub fn name(self) -> &'static str {
                match self {
                    $($(#[$condition])? Self::$variant(_) => $name,)*
                }
            }

            pub fn run<W: WithSimd>(self, work: W) -> W::Output {
                match self {
                    $($(#[$condition])? Self::$variant(v) => work.with(v),)*
                }
            }
        }
    };
}

levels! {
    #[cfg(target_arch = "x86_64")] Avx512(Avx512) = "avx512" if Avx512::detect(),
    #[cfg(target_arch = "x86_64")] Avx2(Avx2) = "avx2" if Avx2::detect(),
    #[cfg(target_arch = "aarch64")] Dotprod(Neon<true>) = "dotprod" if Neon::detect(),
    #[cfg(target_arch = "aarch64")] Neon(Neon<false>) = "neon" if Neon::detect(),
    Portable(Portable) = "portable" if Some(Portable),
}

impl Level {
    /// Of every architecture.
    pub const NAMES: [&str; 5] = ["avx512", "avx2", "dotprod", "neon", "portable"];

    /// The best, unless the environment names a lower one.
    pub fn chosen() -> Result<Self> {
        let available = Self::available();
        let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(available[0]);
        };
        available.iter().copied().find(|level| name.eq_ignore_ascii_case(level.name())).ok_or_else(|| {
            let names = Vec::from_iter(available.iter().map(|level| level.name())).join(", ");
            Error::InvalidInput(format!("{VARIABLE} is {name:?}, but this processor has only {names}"))
        })
    }
}
