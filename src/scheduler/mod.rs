//! Runs many requests at once. Each step is one pass, which every running request shares.

mod admission;
mod answer;
mod job;
mod pass;
mod prefill;
mod queue;
mod step;

pub use answer::{Answer, Choice, FinishReason, Rules};
pub use job::{Event, Job, Notice};
pub use queue::{Policy, Scheduler};
