//! Requests and answers in OpenAI's words, for the server and for the lines of a batch.

pub mod answers;
mod constraints;
mod json;
mod messages;
mod parameters;
mod refusal;

pub use json::parse_object;
pub use parameters::{Defaults, Endpoint, Form, Question};
pub use refusal::Refusal;
