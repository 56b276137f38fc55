//! How to open a model.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
};

use crate::{
    backend::{
        Api, DeviceChoice, Precision, Upload,
        tables::{CacheType, MAX_DRAFT_ROWS},
    },
    checkpoint::hub::HubOptions,
    compress::{Compression, Compressor, Watcher},
    error::{Error, Result},
    plan::{Mode, PageCache, Settings},
};

/// What proposes tokens for a pass to verify. No choice changes the answer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// The MTP head if the checkpoint has one and there is room for it, else n-grams.
    #[default]
    Auto,
    /// One token a pass.
    None,
    /// What followed the latest tokens when they occurred before.
    Ngram,
    /// The multi-token prediction head of Qwen3-Next, Qwen3.5 and Qwen3.8.
    Mtp,
    /// A small model with the same tokenizer: a folder or a Hugging Face id.
    Model(String),
}

/// How to open a model. Start from the default, which chooses everything, and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// `cpu`, an index from `sluice devices`, or part of a card's name. By default the best GPU or, with no
    /// real one, the CPU; but an option that only a GPU has then selects a software adapter.
    pub device: Option<String>,
    /// The graphics interface.
    pub backend: Option<Api>,
    /// The CPU's threads. By default, the physical cores that the process may use.
    pub threads: Option<usize>,
    /// How the CPU rounds activations.
    pub precision: Precision,
    /// A cap on all device memory. By default, what is free less a margin.
    pub vram_bytes: Option<u64>,
    /// A cap on the weights kept in host memory. By default, what is available less a margin.
    pub ram_bytes: Option<u64>,
    /// Which weights stay in device memory.
    pub mode: Mode,
    /// How many layers are on the device together. By default, batches are sized from the budget.
    pub layers_per_batch: Option<u32>,
    /// Reads nothing ahead of its use.
    pub no_prefetch: bool,
    /// A cap on the bytes of weights read from files a second.
    pub read_limit: Option<u64>,
    /// A cap on the bytes of weights sent to the GPU a second.
    pub link_limit: Option<u64>,
    /// The share of the weights outside VRAM that the CPU multiplies, from 0 to 1. By default it is chosen for
    /// each pass. With 0, answers are the same bits under every budget.
    pub cpu_share: Option<f64>,
    /// How weights reach the device. By default, a quick probe decides.
    pub upload: Option<Upload>,
    /// The most tokens of a prompt and its answer, reserved at the start. By default, the cache
    /// grows as needed, up to the model's maximum or the budget.
    pub context: Option<u32>,
    /// The precision of the KV cache.
    pub cache_type: CacheType,
    /// Quantizes a 16-bit checkpoint once, and runs the stored result.
    pub compression: Option<Compression>,
    /// Quantizes the output head too, even that of a checkpoint that is quantized already.
    pub compress_head: bool,
    /// Where quantized copies are kept, each in a folder of its own. By default, the user's cache folder.
    pub shard_dir: Option<PathBuf>,
    /// A PEFT LoRA adapter to run beside the model: a folder or a Hugging Face id.
    pub lora: Option<String>,
    /// What proposes tokens for each pass to verify.
    pub draft: Draft,
    /// The drafted tokens of a request in a pass, at most 127. By default, as many as are measured to pay.
    pub draft_tokens: Option<u32>,
    /// Takes the MTP head from this folder or hub id, downloading only the shards that hold it.
    pub mtp_from: Option<String>,
    /// Keeps the cache of recent requests, so that a conversation's next turn computes only its
    /// new tokens. Where weights stream, that memory is then not there for them.
    pub reuse_prefixes: bool,
    /// The most requests that share a pass, up to 256; by default 64. Others wait their turn.
    pub parallel: Option<usize>,
    /// Refuses images and videos. A vision tower costs nothing until it is used, with or without this.
    pub text_only: bool,
    /// The most pixels of an image, or of each frame of a video; a larger one is scaled down. By
    /// default, the model's own limit.
    pub max_pixels: Option<u64>,
    /// Uses only what is already downloaded.
    pub offline: bool,
    /// A branch, tag or commit of a hub repository.
    pub revision: Option<String>,
    /// In place of the standard Hugging Face cache.
    pub cache_dir: Option<PathBuf>,
    /// Draws progress bars on standard error for downloads and other long preparations.
    pub progress: bool,
    /// Set this from any thread to end the current call with [`Error::Interrupted`]. Clear it
    /// before the next.
    pub interrupt: Arc<AtomicBool>,
    /// Its folder, and the most bytes that it may take.
    pub(crate) prompt_cache: Option<(PathBuf, u64)>,
    pub(crate) page_cache: PageCache,
    pub(crate) timeline: bool,
    /// Even `--mode auto` selects an adapter.
    pub(crate) names_a_mode: bool,
    /// A long prompt is computed in pieces, so that the other answers keep their pace.
    pub(crate) paces_prefill: bool,
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        if self.draft_tokens.is_some_and(|tokens| tokens >= MAX_DRAFT_ROWS) {
            return Err(Error::InvalidInput(format!(
                "a pass can verify at most {} drafted tokens",
                MAX_DRAFT_ROWS - 1
            )));
        }
        if self.mtp_from.is_some() && !matches!(self.draft, Draft::Auto | Draft::Mtp) {
            return Err(Error::InvalidInput("--mtp-from needs --draft mtp or auto".into()));
        }
        if self.cpu_share.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
            return Err(Error::InvalidInput("the CPU's share must be from 0 to 1".into()));
        }
        if self.parallel.is_some_and(|count| !(1..=256).contains(&count)) {
            return Err(Error::InvalidInput("from 1 to 256 requests can share a pass".into()));
        }
        let counts = [
            ("layers per batch", self.layers_per_batch.map(u64::from)),
            ("the read limit", self.read_limit),
            ("the link limit", self.link_limit),
            ("the pixel limit", self.max_pixels),
            ("the number of threads", self.threads.map(|threads| threads as u64)),
            ("the context", self.context.map(u64::from)),
        ];
        match counts.iter().find(|(_, count)| *count == Some(0)) {
            Some((name, _)) => Err(Error::InvalidInput(format!("{name} must be more than 0"))),
            None => Ok(()),
        }
    }

    pub(crate) fn device_choice(&self) -> DeviceChoice {
        DeviceChoice {
            device: self.device.clone(),
            backend: self.backend,
            needs_adapter: self.vram_bytes.is_some()
                || self.upload.is_some()
                || self.layers_per_batch.is_some()
                || self.mode != Mode::Auto
                || self.names_a_mode,
            threads: self.threads,
            precision: self.precision,
        }
    }

    pub(crate) fn hub(&self) -> HubOptions {
        let Self { offline, revision, cache_dir, progress, interrupt, .. } = self.clone();
        HubOptions { offline, revision, cache_dir, is_patient: false, progress, interrupt }
    }

    pub(crate) fn compressor(&self) -> Compressor {
        let Self { compression, compress_head, shard_dir, progress, interrupt, .. } = self.clone();
        Compressor { compression, head: compress_head, shard_dir, watcher: Watcher { progress, interrupt } }
    }

    pub(crate) fn settings(&self) -> Settings {
        let Self {
            vram_bytes,
            ram_bytes,
            mode,
            layers_per_batch,
            no_prefetch,
            read_limit,
            link_limit,
            cpu_share,
            upload,
            page_cache,
            cache_type,
            ..
        } = *self;
        Settings {
            vram_bytes,
            ram_bytes,
            mode,
            layers_per_batch,
            no_prefetch,
            read_limit,
            link_limit,
            cpu_share,
            upload,
            page_cache,
            cache_type,
        }
    }
}
