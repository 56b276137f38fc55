//! Runs language models far larger than the GPU's memory, on any vendor's GPU, by streaming their
//! weights through the card.
//!
//! ```no_run
//! use sluice::{Engine, Event, Message, Options, Request};
//!
//! let mut options = Options::default();
//! options.vram_bytes = Some(256 << 20);
//! let mut engine = Engine::open("HuggingFaceTB/SmolLM2-1.7B-Instruct", &options)?;
//! let request = Request::chat(vec![Message::user("What is the capital of the United States?")]);
//! let report = engine.generate(&request, |event| {
//!     if let Event::Text(text) = event {
//!         print!("{text}");
//!     }
//! })?;
//! println!("\n{:.1} tokens a second", report.tokens_per_second);
//! # Ok::<(), sluice::Error>(())
//! ```

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod backend;
mod batch;
mod bench;
mod check;
mod checkpoint;
mod cli;
mod compress;
#[doc(hidden)]
pub mod development;
mod draft;
mod engine;
mod error;
mod kv;
mod media;
mod model;
mod oracle;
mod plan;
mod program;
mod quant;
mod question;
mod random;
mod runtime;
mod sampling;
mod scheduler;
mod server;
mod size;
mod small_file;
mod system;
mod text;
mod trace;
mod tune;
mod vision;
mod weights;

pub use backend::{Api as Backend, DeviceInfo, Precision, Upload, tables::CacheType};
/// The `sluice` binary's entry point, which is no part of the library's interface.
#[doc(hidden)]
pub use cli::main as run_command_line;
pub use compress::Compression;
pub use draft::RequestId;
pub use engine::{
    Advice, Draft, Drafting, Engine, Forecast, Options, Placement, Profile, Report, Request, Tokenizer,
    ToolCall, Workload, plan,
};
pub use error::{Error, Result};
pub use plan::Mode;
pub use sampling::Sampling;
pub use scheduler::{Event, FinishReason};
pub use text::Message;
