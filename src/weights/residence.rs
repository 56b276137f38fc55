//! The memory in which a bucket stays between passes.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    backend::{Backend, Buffer, Claim, HostBlock, Place, Window},
    error::Result,
    plan::Tier,
};

/// Whether the device can copy straight from a block of the RAM tier.
pub enum Pin {
    NotTried,
    Refused,
    Pinned(Buffer),
}

/// Whether memory holds its bucket yet. All views of the memory share one.
#[derive(Clone, Default)]
pub struct Filled(Arc<AtomicBool>);

impl Filled {
    pub fn get(&self) -> bool {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub enum Residence {
    Vram {
        buffer: Buffer,
        offset: u64,
        /// If readers can fill it where it lies.
        window: Option<Window>,
        filled: Filled,
    },
    Ram {
        block: HostBlock,
        pin: Pin,
        filled: Filled,
    },
    #[default]
    Disk,
}

impl Residence {
    /// An empty one.
    pub fn allocate(backend: &dyn Backend, tier: Tier, bytes: u64) -> Result<Self> {
        Ok(match tier {
            Tier::Vram => Self::within(backend, &backend.allocate("weights", bytes, Place::Device)?, 0),
            Tier::Ram => {
                Self::Ram { block: HostBlock::new(bytes)?, pin: Pin::NotTried, filled: Filled::default() }
            }
            Tier::Disk => Self::Disk,
        })
    }

    pub fn within(backend: &dyn Backend, buffer: &Buffer, offset: u64) -> Self {
        let window = backend.window(buffer).map(|window| window.skip(offset as usize));
        Self::Vram { buffer: buffer.clone(), offset, window, filled: Filled::default() }
    }

    /// To a helping CPU, a block of the RAM tier is its own device memory.
    pub fn seen_by(&self, cpu: &dyn Backend) -> Self {
        let Self::Ram { block, filled, .. } = self else { return Self::Disk };
        let seen =
            |buffer| Self::Vram { window: cpu.window(&buffer), buffer, offset: 0, filled: filled.clone() };
        cpu.pin(block, Claim::Needed).map_or(Self::Disk, seen)
    }

    pub fn tier(&self) -> Tier {
        match self {
            Self::Vram { .. } => Tier::Vram,
            Self::Ram { .. } => Tier::Ram,
            Self::Disk => Tier::Disk,
        }
    }

    /// Where the bucket's bytes are now.
    pub fn source(&self) -> Tier {
        match self {
            Self::Vram { filled, .. } | Self::Ram { filled, .. } if filled.get() => self.tier(),
            _ => Tier::Disk,
        }
    }

    /// Whether the readers have work to do before the device can use it.
    pub fn needs_readers(&self) -> bool {
        self.source() != Tier::Vram && !matches!(self, Self::Ram { pin: Pin::Pinned(_), .. })
    }

    /// Where the readers put it, unless that is a staging buffer.
    pub fn own_window(&self) -> Option<&Window> {
        match self {
            Self::Vram { window, .. } => window.as_ref(),
            _ => None,
        }
    }

    pub fn set_filled(&mut self, is_filled: bool) {
        if let Self::Vram { filled, .. } | Self::Ram { filled, .. } = self {
            filled.0.store(is_filled, Relaxed);
        }
    }
}
