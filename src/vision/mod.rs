//! Puts pictures into a prompt. Nothing of the tower is read until the first one comes.

mod expansion;
mod patches;
mod pictures;
mod preprocess;
#[cfg(test)]
mod tests;
mod tower;

pub use expansion::{TextModel, Vision, no_tower};
pub use pictures::Pictures;
