//! Sluice as its users meet it: the binary, and the library's public interface.

mod adapters;
mod bad_checkpoint;
mod bad_options;
mod batch;
#[cfg(target_os = "linux")]
mod card;
mod chat;
mod choosing;
mod command_line;
mod cpu;
mod gguf;
mod helped;
mod hub;
mod imports;
#[cfg(unix)]
mod journey;
mod library;
mod managing;
mod measuring;
mod odd_checkpoint;
mod oracle;
mod pictures;
mod process;
mod prompt_cache;
mod prompts;
mod pull;
mod replies;
mod server;
mod server_limits;
mod server_models;
mod support;
#[cfg(unix)]
mod terminal;
