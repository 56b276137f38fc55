//! Work on single values: moving, spreading, summing, scaling and gating them.

use super::ids::{ActivationId, VectorId};

/// How a result meets what its output already holds. The numbers are the shaders'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    Replace = 0,
    Add = 1,
    /// Multiplies by the SiLU of it.
    Gate = 2,
    Multiply = 3,
    /// Multiplies by the GELU of it, as tanh approximates that.
    GeluGate = 4,
    SigmoidGate = 5,
    /// gpt-oss's: `(new + 1) * held * sigmoid(1.702 * held)`, with both clamped first.
    ClampedGate = 6,
}

impl Combine {
    pub const ALL: [Self; 7] = [
        Self::Replace,
        Self::Add,
        Self::Gate,
        Self::Multiply,
        Self::GeluGate,
        Self::SigmoidGate,
        Self::ClampedGate,
    ];
    /// `ClampedGate` keeps the gate below this, and the other value within it.
    pub const CLAMP: f32 = 7.0;
    pub const CLAMPED_SLOPE: f32 = 1.702;
}

/// The numbers are the shaders'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Identity = 0,
    Silu = 1,
    Sigmoid = 2,
    Tanh = 3,
    /// Of the magnitude's square root, with the sign kept.
    SigmoidOfRoot = 4,
}

/// Value `i` of group `g` lies in column `first + g * group_stride + i * stride`. A stride of 0 repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    pub first: u32,
    pub group_stride: u32,
    pub stride: u32,
}

impl Columns {
    /// Each group's values are adjacent.
    pub fn runs(first: u32, group_stride: u32) -> Self {
        Self { first, group_stride, stride: 1 }
    }

    pub fn at(self, group: u32, place: u32) -> usize {
        (self.first + group * self.group_stride + place * self.stride) as usize
    }
}

/// Combines `outer * function(inner * input)` into the output, for `groups` times `width` values of each row.
#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    pub groups: u32,
    pub width: u32,
    pub from: Columns,
    pub to: Columns,
    /// An input is the sum of so many values, `term_stride` apart.
    pub terms: u32,
    pub term_stride: u32,
    pub inner: f32,
    pub function: Function,
    pub outer: f32,
    pub combine: Combine,
}

impl Mapping {
    /// Of whole rows.
    pub fn copy(width: u32) -> Self {
        Self::gather(1, width, Columns::runs(0, width))
    }

    /// Packs these columns together.
    pub fn gather(groups: u32, width: u32, from: Columns) -> Self {
        Self {
            groups,
            width,
            from,
            to: Columns::runs(0, width),
            terms: 1,
            term_stride: 0,
            inner: 1.0,
            function: Function::Identity,
            outer: 1.0,
            combine: Combine::Replace,
        }
    }

    pub fn scatter(groups: u32, width: u32, to: Columns) -> Self {
        Self { to, ..Self::gather(groups, width, Columns::runs(0, width)) }
    }

    /// Gives every group the same values.
    pub fn repeat(groups: u32, width: u32) -> Self {
        Self::gather(groups, width, Columns::runs(0, 0))
    }

    /// Multiplies each group by one value.
    pub fn scale_groups(groups: u32, width: u32) -> Self {
        Self::gather(groups, width, Columns { first: 0, group_stride: 1, stride: 0 })
            .combined(Combine::Multiply)
    }

    pub fn combined(self, combine: Combine) -> Self {
        Self { combine, ..self }
    }

    pub fn scaled(self, outer: f32) -> Self {
        Self { outer, ..self }
    }

    pub fn through(self, inner: f32, function: Function) -> Self {
        Self { inner, function, ..self }
    }
}

/// What a mapping reads.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    Rows(ActivationId),
    /// The same for every row.
    Vector(VectorId),
    /// Each value is changed where it lies.
    Output,
}
