//! What a chat answer consists of: thinking, content and tool calls, in each family's form.

mod braced;
mod calls;
mod cursor;
mod format;
mod harmony;
mod piece;
mod reader;
mod schema;
#[cfg(test)]
mod tests;
mod tool_call;

pub use cursor::Ending;
pub use format::{History, Notation, ReplyFormat};
pub use piece::{Piece, Reply};
pub use reader::{ReplyReader, ReplyStart};
pub use tool_call::ToolCall;
