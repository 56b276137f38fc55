//! The card, and its driver's habits.

use std::{path::PathBuf, sync::LazyLock};

use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Refusal {
    Half,
    Pinning,
    Everything,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// lavapipe's library.
    pub driver: String,
    /// Where the [counts](crate::counts::Counts) are written.
    pub counts_file: Option<PathBuf>,
    pub integrated: bool,
    pub vram_mib: u64,
    /// The part of the VRAM that the host can map; 0 is resizable BAR.
    pub bar_mib: u64,
    pub host_mib: u64,
    /// Has VK_EXT_memory_budget.
    pub reports_budget: bool,
    /// As RADV does: grants more than a heap holds, and loses the device at the next submission.
    pub overcommits: bool,
    /// Refuses to pin more host memory than this.
    pub most_pinned_kib: u64,
    /// As amdgpu does: each submission takes longer for all that is pinned.
    pub walk_microseconds_per_mib: u64,
    /// Each copy of weights out of the BAR takes so long to record.
    pub staged_copy_milliseconds: u64,
    /// While this file exists, another program holds all the VRAM that is free.
    pub rival_file: Option<PathBuf>,
    /// Metal says 4, whatever the real size.
    pub least_subgroup_size: Option<u32>,
    /// Lists cooperative matrices, with their feature bit off.
    pub lists_matrix_units: bool,
    /// Offers this, and then opens no device that uses it.
    pub refuses: Option<Refusal>,
    /// Its compiler fails on every shader that uses subgroups.
    pub fails_subgroup_shaders: bool,
    /// As Metal does after a timeout: this command buffer, of those with work in them, is skipped
    /// and reported as done.
    pub drops_command_buffer: Option<usize>,
}

impl Default for Settings {
    /// The heaps of an RX 6400 without resizable BAR, beside 16 GiB of RAM.
    fn default() -> Self {
        Self {
            driver: "libvulkan_lvp.so".into(),
            counts_file: None,
            integrated: false,
            vram_mib: 4096,
            bar_mib: 256,
            host_mib: 8192,
            reports_budget: true,
            overcommits: true,
            most_pinned_kib: u64::MAX,
            walk_microseconds_per_mib: 0,
            staged_copy_milliseconds: 0,
            rival_file: None,
            least_subgroup_size: None,
            lists_matrix_units: false,
            refuses: None,
            fails_subgroup_shaders: false,
            drops_command_buffer: None,
        }
    }
}

pub fn get() -> &'static Settings {
    static SETTINGS: LazyLock<Settings> = LazyLock::new(|| match std::env::var("MOCK_CARD") {
        Ok(json) => serde_json::from_str(&json).expect("MOCK_CARD should hold the settings as JSON"),
        Err(_) => Settings::default(),
    });
    &SETTINGS
}
