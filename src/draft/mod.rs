//! Speculation: a drafter proposes a tree of likely continuations for each request, one pass scores
//! them all, and the path that the model itself would have taken is kept. A draft can change the
//! speed, never the answer.

mod drafter;
mod neural;
mod ngram;
mod policy;
mod speculation;
mod tree;

#[cfg(test)]
pub use drafter::Limits;
pub use drafter::{Drafter, Query, RequestId};
pub use neural::{Neural, ROUND_ROWS};
pub use ngram::Ngram;
pub use policy::{Cost, DraftPolicy};
pub use speculation::Speculation;
pub use tree::{Tree, keep_best_nodes};
