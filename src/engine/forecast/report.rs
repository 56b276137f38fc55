//! What a forecast is asked, and what it answers.

use serde::Serialize;

use super::prediction::Prediction;
use crate::{backend::DeviceInfo, engine::report::Placement};

/// What to [`plan`](crate::plan()) for, beyond the [`Options`](crate::Options).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Workload {
    /// `rx6400`, `rtx3070`, `m2`, or a file from `sluice bench link --save`. By default, this machine.
    pub machine: Option<String>,
    /// The length of each request's prompt. By default the first token is predicted for 512.
    pub prompt_tokens: Option<u32>,
}

/// A model's placement and predicted speed. It serializes as `sluice plan --json` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The adapter that would do the work.
    pub device: DeviceInfo,
    /// The machine is another one, so nothing was measured for this.
    pub(crate) is_forecast: bool,
    /// The size of the files of weights.
    pub download_bytes: u64,
    /// Of those, the files that are not on this machine yet.
    pub missing_bytes: u64,
    /// Where the weights would live.
    pub placement: Placement,
    /// The weights that one decoded token uses.
    pub(crate) bytes_per_token: u64,
    /// Of each request.
    pub(crate) context_tokens: u32,
    pub(crate) parallel: u32,
    pub(crate) budget_bytes: u64,
    /// The smallest [`Options::vram_bytes`](crate::Options::vram_bytes) that works.
    pub minimum_vram_bytes: u64,
    pub(crate) drafter: &'static str,
    /// What the device holds besides the model's weights.
    pub(crate) drafter_bytes: u64,
    pub(crate) cache_bytes: u64,
    pub(crate) scratch_bytes: u64,
    pub(crate) transit_bytes: u64,
    /// The part of the cache that lives in RAM.
    pub(crate) host_cache_bytes: u64,
    /// The CPU takes part beside the GPU.
    pub(crate) cpu_helps: bool,
    pub(crate) disk_rate_assumed: bool,
    /// Of all the parallel requests together, before what drafts add.
    pub predicted_tokens_per_second: f64,
    /// For one prompt, once the weights are loaded.
    pub predicted_first_token_seconds: f64,
    #[serde(flatten)]
    pub(crate) prediction: Prediction,
    /// The one change that would speed decoding up most, if any would by much.
    pub advice: Option<Advice>,
}

/// A change, and what it would bring.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// In words, such as `--compression 4bit`.
    pub change: String,
    /// With that change.
    pub predicted_tokens_per_second: f64,
}
