//! Text to token ids and back: vocabularies, chat templates, replies and stop strings.

mod chat;
mod decoder;
mod guard;
mod history;
mod message;
mod reply;
mod stop;
mod stream;
mod template;
mod tokenizer;
mod vocabulary;

#[cfg(test)]
mod chat_tests;
#[cfg(test)]
mod tests;

pub use chat::CONTINUE;
pub use message::Message;
pub use reply::{Ending, Piece, Reply, ReplyReader, ReplyStart, ToolCall};
pub use stop::StopScanner;
pub use stream::PieceStream;
pub use template::render_template;
pub use tokenizer::Tokenizer;

/// Extra values for a chat template, such as `enable_thinking`.
type Variables = serde_json::Map<String, serde_json::Value>;
