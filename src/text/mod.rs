//! Text to token ids and back: vocabularies, chat templates, replies and stop strings.

mod chat;
mod decoder;
mod grammar;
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
pub use grammar::{Calls, Constraint, Grammar, Grammars};
pub use message::Message;
pub use reply::{Ending, Piece, Reply, ReplyReader, ReplyStart, ToolCall};
pub use stop::StopScanner;
pub use stream::PieceStream;
pub use template::render_template;
pub use tokenizer::Tokenizer;

#[cfg(test)]
use message::Variables;
