//! Holds an answer to a JSON schema, or its calls to their tools' schemas, with llguidance.

mod closing;
mod lark;
mod matcher;
mod rules;
#[cfg(test)]
mod tests;
mod unquoted;

pub use lark::{Calls, Constraint};
pub use matcher::{Grammar, Grammars};
