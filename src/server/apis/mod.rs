//! The APIs. Each turns its requests into OpenAI's chat completions, and writes answers in its own way.

pub mod anthropic;
mod api;
mod blocks;
pub mod embeddings;
mod fields;
pub mod ollama;
pub mod openai;
pub mod responses;
mod writer;

pub use api::Api;
pub use fields::Fields;
pub use writer::{Heading, Writer};
