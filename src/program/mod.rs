//! A model as data: operations over named activations, each naming the weights it reads.
//! Nothing here knows a weight format, a placement or the GPU.

mod builder;
mod ids;
mod op;
mod rope;
mod routed;
mod stages;
mod weight;

pub use builder::Builder;
#[cfg(test)]
pub use ids::RopeId;
pub use ids::{ActivationId, MatrixId, RESIDUAL, VectorId};
pub use op::{AttentionShape, Combine, DeltaShape, Op, Pairing, Steps};
pub use rope::Rope;
pub use routed::Routed;
pub use stages::{Program, Stage, Transform};
pub use weight::Weight;
