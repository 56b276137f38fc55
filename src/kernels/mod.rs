//! A typed face for each shader. Each function records dispatches of bounded work.

pub mod attention;
pub mod catalogue;
pub mod choices;
pub mod gelu;
pub mod logits;
pub mod method;
pub mod mix;
pub mod norm;
pub mod peak;
pub mod product;
pub mod recurrent;
pub mod rotary;
#[cfg(test)]
mod translation_tests;
pub mod tuning;

use crate::gpu::{Buffer, Capabilities};

/// A place in a buffer of 32-bit words.
#[derive(Clone, Copy)]
pub struct Words<'a> {
    pub buffer: &'a Buffer,
    pub at: u32,
}

/// One of the buffers of a layer's memory, which holds these units: pages or sequences.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub buffer: &'a Buffer,
    pub first_unit: u32,
    pub units: u32,
}

/// How many threads are sure to share a subgroup, as common/reduce.wgsl wants it.
fn subgroup_width(capabilities: &Capabilities) -> u32 {
    if capabilities.subgroups { capabilities.subgroup_sizes.0.min(64) } else { 0 }
}
