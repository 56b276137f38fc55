//! What the card has seen, kept up to date in a file for a test to read.

use std::sync::{LazyLock, Mutex};

use serde::Serialize;

use crate::settings;

#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Counts {
    pub peak_vram_bytes: u64,
    pub peak_host_bytes: u64,
    pub peak_bar_bytes: u64,
    pub peak_pinned_bytes: u64,
    /// The most that stayed pinned while a kernel of more than one workgroup was recorded.
    pub peak_pinned_bytes_at_work: u64,
    pub matrix_unit_shaders: u64,
    pub failed_pipelines: u64,
    pub pipelines_without_cache: u64,
    /// What pipeline caches were started from.
    pub restored_cache_bytes: u64,
    pub dropped_commands: u64,
}

pub fn update(change: impl FnOnce(&mut Counts)) {
    static COUNTS: LazyLock<Mutex<Counts>> = LazyLock::new(Mutex::default);
    let mut counts = COUNTS.lock().unwrap();
    let before = counts.clone();
    change(&mut counts);
    if let Some(path) = settings::get().counts_file.as_ref().filter(|_| *counts != before) {
        std::fs::write(path, serde_json::to_vec(&*counts).unwrap()).unwrap();
    }
}
