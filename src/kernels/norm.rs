//! RMS and layer normalization.

use super::{Words, subgroup_width};
use crate::{
    error::Result,
    gpu::{Buffer, Capabilities, Commands, Dispatch, Variant},
    program::Combine,
};

pub(super) const SHADERS: [&str; 2] = ["rms_norm.wgsl", "layer_norm.wgsl"];

pub(super) fn variant(shader: &'static str, capabilities: &Capabilities, width: u32) -> Variant {
    let threads = match width {
        // One subgroup of a CPU needs no barrier.
        _ if capabilities.is_software() => 8,
        1024.. => 256,
        _ => 64,
    };
    let parameters =
        vec![("THREADS", threads), ("LANES", threads), ("SUBGROUPS", subgroup_width(capabilities))];
    Variant { shader, parameters, baseline: &[("SUBGROUPS", 0)] }
}

pub struct RmsNorm<'a> {
    pub input: &'a Buffer,
    /// From one group of the input to the next.
    pub input_stride: u32,
    pub output: &'a Buffer,
    pub weight: Words<'a>,
    pub weight_per_group: bool,
    pub rows: u32,
    pub groups: u32,
    pub width: u32,
    pub epsilon: f32,
    pub combine: Combine,
}

impl RmsNorm<'_> {
    pub fn record(&self, commands: &mut Commands) -> Result<()> {
        let variant = variant(SHADERS[0], &commands.gpu.capabilities, self.width);
        commands.dispatch(Dispatch {
            variant: &variant,
            parameters: &[
                self.width,
                self.groups,
                self.input_stride,
                self.weight.at,
                if self.weight_per_group { self.width } else { 0 },
                self.epsilon.to_bits(),
                self.combine as u32,
            ],
            bindings: &[self.input.read(), self.weight.buffer.read(), self.output.write()],
            workgroups: [self.groups, self.rows, 1],
            work: u64::from(self.rows) * u64::from(self.groups * self.width),
        })
    }
}

pub struct LayerNorm<'a> {
    pub input: &'a Buffer,
    pub output: &'a Buffer,
    pub weight: Words<'a>,
    /// In the weight's buffer.
    pub bias_at: u32,
    pub rows: u32,
    pub width: u32,
    pub epsilon: f32,
}

impl LayerNorm<'_> {
    pub fn record(&self, commands: &mut Commands) -> Result<()> {
        let variant = variant(SHADERS[1], &commands.gpu.capabilities, self.width);
        commands.dispatch(Dispatch {
            variant: &variant,
            parameters: &[self.width, self.weight.at, self.bias_at, self.epsilon.to_bits()],
            bindings: &[self.input.read(), self.weight.buffer.read(), self.output.write()],
            workgroups: [self.rows, 1, 1],
            work: u64::from(self.rows) * u64::from(self.width),
        })
    }
}
