//! A model as data: operations over named activations, each naming the weights it reads.
//! Nothing here knows a weight format, a placement or the GPU.

mod builder;
mod ids;
mod lookup;
mod mapping;
mod op;
mod rope;
mod routed;
mod shapes;
mod stages;
mod weight;

pub use builder::Builder;
#[cfg(test)]
pub use ids::RopeId;
pub use ids::{ActivationId, MatrixId, RESIDUAL, VectorId};
pub use lookup::{Lookup, Ngrams};
pub use mapping::{Columns, Combine, Function, Mapping, Operand};
pub use op::{Op, Pairing};
pub use rope::{LongRope, Rope};
pub use routed::{Gating, Routed, Router};
pub use shapes::{AttentionShape, ConvolutionShape, DeltaShape, IndexShape};
pub use stages::{Life, Program, Stage, Transform};
pub use weight::Weight;
