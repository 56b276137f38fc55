//! A machine's memory as plain data, so that plans can be made for machines that are not here.

use super::settings::Settings;
use crate::{
    backend::Device,
    size::{GIB, MIB, Size},
    system,
};

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// The device memory that a plan may take.
    pub vram_bytes: u64,
    /// The rest of the user's budget, which a drafting model has.
    pub drafter_bytes: u64,
    /// The host memory that is available, less a margin.
    pub host_bytes: u64,
    /// Device memory beyond this comes out of `host_bytes`: a discrete card's never does.
    pub dedicated_bytes: u64,
    /// The host memory that the device can copy a KV cache to and from.
    pub spill_bytes: u64,
    pub max_binding_bytes: u64,
    /// What the back end takes for itself.
    pub backend_bytes: u64,
    /// Device memory is the RAM tier.
    pub is_cpu: bool,
    pub routes_experts: bool,
}

impl Machine {
    /// This machine, as it is now.
    pub fn survey(device: &dyn Device, settings: &Settings) -> Self {
        let memory = device.memory();
        let traits = device.traits();
        let dedicated_bytes = match traits.shares_host_memory {
            true => memory.map_or(0, |memory| memory.carve_out_bytes),
            false => u64::MAX,
        };
        let free_bytes = memory.map(|memory| memory.free_bytes);
        let mut machine = Self {
            spill_bytes: if traits.is_cpu { 0 } else { device.ledger().reachable_host_bytes() },
            max_binding_bytes: traits.max_binding_bytes,
            backend_bytes: traits.backend_bytes,
            is_cpu: traits.is_cpu,
            routes_experts: traits.routes_experts,
            ..Self::from_figures(system::available_memory(), free_bytes, dedicated_bytes)
        };
        let found = Size(machine.vram_bytes);
        match (settings.vram_bytes, free_bytes.or(traits.shares_host_memory.then_some(machine.host_bytes))) {
            (Some(cap), Some(free)) if cap > free + GIB / 2 => {
                tracing::warn!("only {} is free for the GPU, so --vram is taken as {found}", Size(free));
            }
            (Some(cap), _) => machine.vram_bytes = cap,
            (None, None) => tracing::warn!(
                "this backend does not say how much VRAM is free; using {found}, or set --vram"
            ),
            (None, Some(_)) => {}
        }
        machine
    }

    pub(super) fn from_figures(available_ram: u64, free_vram: Option<u64>, dedicated_bytes: u64) -> Self {
        let host_bytes = available_ram - (available_ram / 10).max(GIB).min(available_ram / 2);
        let unplanned = Self {
            vram_bytes: 0,
            drafter_bytes: 0,
            host_bytes,
            dedicated_bytes,
            spill_bytes: u64::MAX,
            max_binding_bytes: 128 * MIB,
            backend_bytes: 0,
            is_cpu: false,
            routes_experts: true,
        };
        let guess = if dedicated_bytes == u64::MAX { GIB } else { host_bytes };
        Self { vram_bytes: free_vram.map_or(guess, |free| unplanned.usable_bytes(free)), ..unplanned }
    }

    /// What may be taken of so much free device memory.
    pub fn usable_bytes(&self, free_bytes: u64) -> u64 {
        // For the driver's own allocations and the desktop.
        let margin = (free_bytes / 16).max(256 * MIB).min(free_bytes / 2);
        (free_bytes - margin).min(self.dedicated_bytes.saturating_add(self.host_bytes))
    }

    /// The host memory that is left once a plan has so much device memory.
    pub fn host_bytes_beside(&self, vram_bytes: u64) -> u64 {
        self.host_bytes.saturating_sub((vram_bytes + self.drafter_bytes).saturating_sub(self.dedicated_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_is_counted_once() {
        let card = Machine::from_figures(20 * GIB, Some(4 * GIB), u64::MAX);
        assert_eq!((card.vram_bytes, card.host_bytes_beside(card.vram_bytes)), (3840 * MIB, 18 * GIB));
        let unified = Machine::from_figures(20 * GIB, Some(16 * GIB), 0);
        assert_eq!((unified.vram_bytes, unified.host_bytes_beside(unified.vram_bytes)), (15 * GIB, 3 * GIB));
        let software = Machine::from_figures(20 * GIB, None, 0);
        assert_eq!((software.vram_bytes, software.host_bytes_beside(software.vram_bytes)), (18 * GIB, 0));
        let carved_out = Machine::from_figures(20 * GIB, Some(96 * GIB), 96 * GIB);
        assert_eq!((carved_out.vram_bytes, carved_out.host_bytes_beside(90 * GIB)), (90 * GIB, 18 * GIB));
        let partly = Machine::from_figures(20 * GIB, Some(48 * GIB), 16 * GIB);
        assert_eq!((partly.vram_bytes, partly.host_bytes_beside(20 * GIB)), (34 * GIB, 14 * GIB));
    }
}
