//! What writes an answer as one API's objects.

use std::hash::BuildHasher;

use serde_json::Value;

use crate::{engine::Report, question::Refusal, scheduler::Choice, text::Piece};

/// What an answer says of itself.
pub struct Heading {
    pub id: String,
    pub model: String,
    pub created: jiff::Timestamp,
}

impl Heading {
    pub fn new(model: &str) -> Self {
        let id = format!("{:016x}", std::hash::RandomState::new().hash_one(0));
        Self { id, model: model.into(), created: jiff::Timestamp::now() }
    }

    pub fn call_id(&self, prefix: &str, index: usize) -> String {
        format!("{prefix}_{}_{index}", self.id)
    }
}

/// Each function gives the objects of a stream. `index` tells a request's several answers apart.
pub trait Writer: Send {
    fn opening(&mut self) -> Vec<Value> {
        Vec::new()
    }

    /// For clients that count only events as signs of life.
    fn heartbeat(&mut self) -> Option<Value> {
        None
    }

    fn add_choices(&mut self, _index: usize, _choices: Vec<Choice>) {}

    fn add_embedding(&mut self, _index: usize, _vector: Vec<f32>) {}

    fn add(&mut self, _index: usize, _piece: &Piece) -> Vec<Value> {
        Vec::new()
    }

    /// For an answer that is not streamed, the last object is all of it.
    fn finish(&mut self, reports: &[Report]) -> Vec<Value>;

    /// In place of the API's plain error, once a stream has begun.
    fn failure(&mut self, _refusal: &Refusal) -> Option<Value> {
        None
    }
}
