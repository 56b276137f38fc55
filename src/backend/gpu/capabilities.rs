//! What an open device can do.

use super::adapter::CardKind;
use crate::size::GIB;

/// What kernels and plans may rely on.
#[derive(Clone, Debug)]
pub struct Capabilities {
    pub kind: CardKind,
    pub subgroups: bool,
    /// The smallest and the largest subgroup that the driver may choose.
    pub subgroup_sizes: (u32, u32),
    /// Shaders can compute in half precision.
    pub half: bool,
    pub long_integers: bool,
    /// The side of the square half-precision matrices that its matrix units multiply.
    pub matrix_side: Option<u32>,
    pub timestamps: bool,
    /// Kernels can read a buffer that the host writes.
    pub mappable_storage: bool,
    pub max_binding_bytes: u64,
}

impl Capabilities {
    /// `features` are those that the device was opened with.
    pub(super) fn of(adapter: &wgpu::Adapter, features: wgpu::Features) -> Self {
        let info = adapter.get_info();
        let limits = adapter.limits();
        Self {
            kind: CardKind::of(&info),
            subgroups: features.contains(wgpu::Features::SUBGROUP),
            subgroup_sizes: (info.subgroup_min_size, info.subgroup_max_size),
            half: features.contains(wgpu::Features::SHADER_F16),
            long_integers: features.contains(wgpu::Features::SHADER_INT64),
            matrix_side: matrix_side(adapter, features),
            timestamps: features.contains(wgpu::Features::TIMESTAMP_QUERY),
            mappable_storage: features.contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS),
            // Shaders index with 32 bits, and some drivers treat offsets as signed.
            max_binding_bytes: limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(GIB),
        }
    }

    pub fn is_software(&self) -> bool {
        self.kind == CardKind::Software
    }

    /// How many threads are sure to share a subgroup, as common/reduce.wgsl wants it.
    pub fn sure_subgroup_size(&self) -> u32 {
        if self.subgroups { self.subgroup_sizes.0.min(64) } else { 0 }
    }

    /// Device memory is the host's RAM, but for a carve-out.
    pub fn shares_host_memory(&self) -> bool {
        matches!(self.kind, CardKind::Integrated | CardKind::Software)
    }

    /// The multiply-adds that one submission may hold: a small part of a second on the slowest
    /// card of the kind, far from any driver's watchdog.
    pub fn work_limit(&self) -> u64 {
        match self.kind {
            CardKind::Software => 1 << 29,
            CardKind::Integrated | CardKind::Other => 1 << 33,
            CardKind::Discrete => 1 << 36,
        }
    }
}

fn matrix_side(adapter: &wgpu::Adapter, features: wgpu::Features) -> Option<u32> {
    use wgpu::{CooperativeScalarType as Scalar, Features};

    let needed = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16 | Features::SUBGROUP;
    let offered = if features.contains(needed) { adapter.cooperative_matrix_properties() } else { vec![] };
    [16, 8].into_iter().find(|&side| {
        offered.iter().any(|unit| {
            [unit.m_size, unit.n_size, unit.k_size] == [side; 3]
                && (unit.ab_type, unit.cr_type) == (Scalar::F16, Scalar::F32)
        })
    })
}
