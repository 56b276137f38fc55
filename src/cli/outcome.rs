//! How a command ends.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicBool, Ordering},
};

use crate::error::Error;

/// Why a command ends without success.
pub enum Failure {
    Usage(String),
    Error(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

pub type Outcome<T = ()> = Result<T, Failure>;

pub static INTERRUPT: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub const INTERRUPTED: u8 = 130;

/// From here on Ctrl-C ends the work in good order, and a second one ends the process.
pub fn catch_interrupts() {
    let handled = ctrlc::set_handler(|| {
        if INTERRUPT.swap(true, Ordering::Relaxed) {
            std::process::exit(INTERRUPTED.into());
        }
    });
    handled.unwrap_or_else(|error| tracing::debug!("Ctrl-C keeps its handler: {error}"));
}
