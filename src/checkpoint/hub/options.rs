//! How the caller wants the hub used.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
};

/// How to use the hub. The `HF_*` variables supply the rest.
#[derive(Clone, Debug, Default)]
pub struct HubOptions {
    /// Use the cache alone.
    pub offline: bool,
    /// A branch, tag or commit; `main` by default.
    pub revision: Option<String>,
    /// The cache, in place of the one that Python would use.
    pub cache_dir: Option<PathBuf>,
    /// Wait for a busy hub even if the model is cached.
    pub is_patient: bool,
    /// Draw a progress bar on standard error.
    pub progress: bool,
    /// Once set, a download stops with `Error::Interrupted`, and can be resumed.
    pub interrupt: Arc<AtomicBool>,
}
