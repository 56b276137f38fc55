//! Runs many requests at once. Each step is one pass, which every running request shares.

mod admission;
mod answer;
mod job;
mod pass;
mod pooling;
mod prefill;
mod prompt_cache;
mod queue;
mod step;

pub use answer::{Answer, Choice, FinishReason, Rules};
pub use job::{Event, Job, Notice, expected_length};
pub use pooling::{Pooler, Pooling};
pub use prompt_cache::PromptCache;
pub use queue::{Policy, Scheduler};
