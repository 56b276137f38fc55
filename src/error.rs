//! The library's one error type.

use std::path::{Path, PathBuf};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. Each message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("cannot {action} {}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was attempted, such as "read".
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The operating system's error.
        source: std::io::Error,
    },

    /// A file of the model is missing, damaged or contradicts another.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong, and the remedy.
        problem: String,
    },

    /// The model is sound but needs something that is not implemented.
    #[error("{0}")]
    Unsupported(String),

    /// A model could not be found on the hub or downloaded from it.
    #[error("{0}")]
    Hub(String),

    /// The chat template failed, or raised an exception of its own.
    #[error("chat template: {0}")]
    Template(String),

    /// An option or a prompt cannot be used.
    #[error("{0}")]
    InvalidInput(String),

    /// The device memory budget cannot hold the smallest plan.
    #[error(
        "{} of device memory is too little for {purpose}; the smallest budget that works is --vram {}",
        crate::size::Size(*budget_bytes),
        crate::size::Size(*minimum_bytes).rounded_up_flag()
    )]
    #[non_exhaustive]
    BudgetTooSmall {
        /// What the memory was wanted for.
        purpose: String,
        /// The budget that was given or found.
        budget_bytes: u64,
        /// The smallest budget that works.
        minimum_bytes: u64,
    },

    /// The prompt leaves no room for an answer.
    #[error(
        "the prompt is too long: {prompt_tokens} tokens were counted, but the context holds {context_tokens}, the answer included; {remedy}"
    )]
    #[non_exhaustive]
    PromptTooLong {
        /// The prompt's length or, if it is far too long, as much of it as was counted.
        prompt_tokens: usize,
        /// The most tokens that a sequence may have.
        context_tokens: usize,
        /// What would help.
        remedy: &'static str,
    },

    /// No adapter is usable, or none matches the one asked for.
    #[error("{0}")]
    NoAdapter(String),

    /// The driver or the host refused an allocation.
    #[error("out of memory: {0}")]
    OutOfMemory(String),

    /// The GPU was lost, or its driver reported a fault.
    #[error("the GPU failed: {0}; run `sluice check` to test it, or try another --backend")]
    Device(String),

    /// The model's output held a NaN or an infinity.
    #[error(
        "the model computed non-finite logits (NaN or infinity); its weights may be damaged, so \
         download them again (`sluice pull --verify`), or run `sluice check` to test the GPU"
    )]
    NonFiniteLogits,

    /// The caller asked the work to stop.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    /// For `map_err`: names the action and the file.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Io { action, path: path.to_owned(), source }
    }

    pub(crate) fn is_lack_of_memory(&self) -> bool {
        matches!(self, Self::BudgetTooSmall { .. } | Self::OutOfMemory(_))
    }

    /// Whether the engine is sound, and another request may succeed.
    pub(crate) fn is_about_the_request(&self) -> bool {
        use Error::*;
        matches!(
            self,
            InvalidInput(_) | Template(_) | Unsupported(_) | PromptTooLong { .. } | BudgetTooSmall { .. }
        )
    }

    pub(crate) fn no_adapter() -> Self {
        Self::NoAdapter(
            "no GPU adapter found; use --device cpu, or install your card's driver or, on Linux with no card, \
             Mesa's software Vulkan (Debian and Ubuntu: apt install mesa-vulkan-drivers)"
                .into(),
        )
    }

    pub(crate) fn checkpoint(path: &Path, problem: impl Into<String>) -> Self {
        Self::Checkpoint { path: path.to_owned(), problem: problem.into() }
    }
}
