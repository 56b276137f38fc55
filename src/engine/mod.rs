//! The public face: open a model, generate.

mod core;
mod description;
mod divergence;
mod drafter;
mod embedding;
mod encoding;
pub mod forecast;
mod generate;
mod helper;
mod identity;
mod many;
mod model;
mod options;
mod perplexity;
mod report;
mod request;
mod sources;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use self::core::{DEFAULT_PARALLEL, Engine};
pub use divergence::{Divergence, Reference};
#[cfg(test)]
use drafter::DraftPlan;
pub use encoding::Encoded;
pub use forecast::{Advice, Forecast, Workload, plan};
pub use generate::Update;
pub use model::Model;
pub use options::{Draft, Options};
pub use perplexity::{Perplexity, Windows};
pub use report::{Drafting, Placement, Profile, Report, ToolCall};
pub use request::{Prompt, Request};
pub use sources::{Sources, open_tokenizer};
pub use tokenizer::Tokenizer;
