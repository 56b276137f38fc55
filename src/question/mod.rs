//! Requests and answers in OpenAI's words, for the server and for the lines of a batch.

pub mod answers;
mod constraints;
mod json;
mod messages;
mod parameters;
mod refusal;

pub use constraints::set_effort;
pub use json::parse_object;
pub use messages::read as read_messages;
pub use parameters::{Defaults, Endpoint, Form, Question};
pub use refusal::Refusal;
