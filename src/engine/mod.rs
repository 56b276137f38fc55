//! The public face: open a model, generate.

mod core;
mod drafter;
mod embedding;
mod encoding;
mod generate;
mod helper;
mod identity;
mod model;
mod options;
mod perplexity;
mod report;
mod request;
mod sources;
#[cfg(test)]
mod tests;

pub use self::core::{DEFAULT_PARALLEL, Engine};
pub use drafter::DraftPlan;
pub use encoding::Encoded;
pub use generate::Update;
pub use model::Model;
pub use options::{Draft, Options};
pub use report::{Drafting, Placement, Profile, Report};
pub use request::{Prompt, Request};
pub use sources::{Sources, open_tokenizer};
