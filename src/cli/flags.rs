//! The flags that several commands share.

use super::prompt_flags::PromptFlags;
use std::{num::NonZeroU32, path::PathBuf};

use clap::Args;
use serde_json::Value;

use super::outcome::{Failure, INTERRUPT, Outcome};
use crate::{
    backend::{
        Api, DeviceChoice, Precision, Upload,
        tables::{CacheType, MAX_DRAFT_ROWS},
    },
    checkpoint::hub::HubOptions,
    compress::Compression,
    engine::{Draft, Options, Request},
    plan::{Mode, PageCache},
    sampling::Sampling,
    size::Size,
    small_file,
    text::Constraint,
};

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// cpu, an index from `sluice devices`, or part of a card's name [default: the best card, or else the CPU]
    #[arg(long, value_name = "cpu|INDEX|NAME", env = "SLUICE_DEVICE")]
    device: Option<String>,
    /// The graphics interface
    #[arg(long)]
    backend: Option<Api>,
    /// The CPU's threads [default: the physical cores that may be used]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// How the CPU rounds activations
    #[arg(long, default_value = "exact")]
    precision: Precision,
}

impl DeviceFlags {
    pub fn choice(&self) -> DeviceChoice {
        let Self { backend, precision, .. } = *self;
        DeviceChoice {
            device: self.device.clone(),
            backend,
            needs_adapter: false,
            threads: self.threads.map(usize::from),
            precision,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Hub")]
pub struct HubFlags {
    /// Use only what is already downloaded
    #[arg(long)]
    offline: bool,
    /// A branch, tag or commit
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// In place of the standard Hugging Face cache
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

impl HubFlags {
    pub fn options(&self) -> Options {
        Options {
            offline: self.offline,
            revision: self.revision.clone(),
            cache_dir: self.cache_dir.clone(),
            progress: true,
            interrupt: INTERRUPT.clone(),
            ..Options::default()
        }
    }
}

#[derive(Args)]
pub struct StoreFlags {
    /// In place of the standard Hugging Face cache
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Where quantized copies are kept [default: the user's cache folder]
    #[arg(long, value_name = "DIR")]
    pub shard_dir: Option<PathBuf>,
}

impl StoreFlags {
    pub fn hub(&self) -> HubOptions {
        HubOptions { cache_dir: self.cache_dir.clone(), ..HubOptions::default() }
    }
}

#[derive(Args)]
pub struct ThinkingFlags {
    /// Let a reasoning model think, but leave the thinking out of the output
    #[arg(long, help_heading = "Answer")]
    pub hide_thinking: bool,
}

#[derive(Clone, Copy)]
pub struct AutoOr(pub Option<NonZeroU32>);

pub fn auto_or_count(text: &str) -> Result<AutoOr, &'static str> {
    match text {
        "auto" => Ok(AutoOr(None)),
        _ => text
            .parse()
            .map(|count| AutoOr(Some(count)))
            .map_err(|_| "expected `auto` or a whole number above 0"),
    }
}

fn draft(text: &str) -> Result<Draft, &'static str> {
    Ok(match text {
        "auto" => Draft::Auto,
        "none" => Draft::None,
        "ngram" => Draft::Ngram,
        "mtp" => Draft::Mtp,
        _ if text.contains(['/', '\\']) || std::path::Path::new(text).exists() => {
            Draft::Model(text.to_owned())
        }
        _ => return Err("expected auto, none, ngram, mtp, a folder, a GGUF file or a Hugging Face id"),
    })
}

#[derive(Clone, Copy)]
struct DraftTokens(Option<u32>);

fn draft_tokens(text: &str) -> Result<DraftTokens, String> {
    match (text, text.parse()) {
        ("auto", _) => Ok(DraftTokens(None)),
        (_, Ok(count @ ..MAX_DRAFT_ROWS)) => Ok(DraftTokens(Some(count))),
        _ => Err(format!("expected `auto` or a whole number below {MAX_DRAFT_ROWS}")),
    }
}

#[derive(Clone, Copy)]
struct CpuShare(Option<f64>);

fn cpu_share(text: &str) -> Result<CpuShare, &'static str> {
    match (text, text.parse()) {
        ("auto", _) => Ok(CpuShare(None)),
        (_, Ok(share @ 0.0..=1.0)) => Ok(CpuShare(Some(share))),
        _ => Err("expected `auto` or a number from 0 to 1"),
    }
}

fn json_schema(text: &str) -> Result<Value, String> {
    if text.trim_start().starts_with('{') {
        return serde_json::from_str(text).map_err(|cause| format!("it is not JSON ({cause})"));
    }
    small_file::read_json(text.as_ref())
        .map_err(|error| error.to_string())?
        .ok_or("expected a JSON object, or a file that holds one".into())
}

fn rate(text: &str) -> Result<Size, String> {
    match text.trim_end_matches("/s").parse()? {
        Size(0) => Err("a rate must be more than 0".into()),
        rate => Ok(rate),
    }
}

#[derive(Args)]
pub struct ModelFlags {
    /// A folder, a GGUF file, or a Hugging Face id with :QUANT for GGUF
    #[arg(help_heading = None)]
    pub model: String,
    #[command(flatten)]
    pub loading: LoadingFlags,
}

impl ModelFlags {
    pub fn options(&self) -> Options {
        self.loading.options()
    }
}

/// For others to see, who have no business knowing where a folder is.
pub fn public_name(model: &str) -> String {
    let folder = std::path::Path::new(model).canonicalize().ok();
    let name = folder.and_then(|folder| Some(folder.file_name()?.to_string_lossy().into_owned()));
    name.unwrap_or_else(|| model.into())
}

#[derive(Args)]
#[command(next_help_heading = "Prompt cache")]
pub struct PromptCacheFlags {
    /// Keep what was computed of prompts in this folder, for later runs
    #[arg(long, value_name = "DIR")]
    prompt_cache: Option<PathBuf>,
    /// The most that it may hold; the least recently used goes first
    #[arg(long, value_name = "SIZE", default_value = "16GiB", requires = "prompt_cache")]
    prompt_cache_size: Size,
}

impl PromptCacheFlags {
    pub fn choice(&self) -> Option<(PathBuf, u64)> {
        self.prompt_cache.clone().map(|folder| (folder, self.prompt_cache_size.0))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Memory and streaming")]
pub struct LoadingFlags {
    /// The most tokens of prompt and answer [default: grow as needed]
    #[arg(short, long, value_name = "N")]
    pub context: Option<NonZeroU32>,
    /// Cap on all device memory, such as 4G, 4GB, 3.5GiB or 512m [default: what is free, less a margin]
    #[arg(long, value_name = "SIZE")]
    vram: Option<Size>,
    /// Cap on weights kept in host memory; 0 keeps none [default: what is available, less a margin]
    #[arg(long, value_name = "SIZE")]
    ram: Option<Size>,
    /// Which weights stay in device memory [default: auto]
    #[arg(long)]
    mode: Option<Mode>,
    /// Layers uploaded together; `auto` (the default) sizes batches from the budget
    #[arg(long, value_name = "auto|N", value_parser = auto_or_count)]
    layers_per_batch: Option<AutoOr>,
    /// Read nothing ahead
    #[arg(long)]
    no_prefetch: bool,
    /// Cap on the bytes of weights read from files a second
    #[arg(long, value_name = "RATE", value_parser = rate)]
    read_limit: Option<Size>,
    /// Cap on the bytes of weights sent to the GPU a second
    #[arg(long, value_name = "RATE", value_parser = rate)]
    link_limit: Option<Size>,
    /// The share of the weights outside VRAM that the CPU multiplies; `auto` chooses for each pass
    #[arg(long, value_name = "auto|0..1", default_value = "auto", value_parser = cpu_share, allow_negative_numbers = true)]
    cpu_share: CpuShare,
    /// How weights reach the device [default: what a quick probe finds fastest]
    #[arg(long, value_name = "PATH")]
    upload: Option<Upload>,
    /// Whether weights are read through the system's file cache
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    page_cache: PageCache,
    /// The precision of the KV cache
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    cache_type: CacheType,
    /// Quantize a 16-bit model once, and run the stored result
    #[arg(long, value_name = "BITS")]
    compression: Option<Compression>,
    /// Quantize the output head too, even that of a model that is quantized already
    #[arg(long)]
    compress_head: bool,
    /// Where quantized copies are kept [default: the user's cache folder]
    #[arg(long, value_name = "DIR")]
    shard_dir: Option<PathBuf>,
    /// Apply a PEFT LoRA adapter: a folder or a Hugging Face id
    #[arg(long, value_name = "DIR")]
    lora: Option<String>,
    /// What proposes tokens for each pass to verify; no choice changes the answer
    #[arg(long, value_name = "auto|none|ngram|mtp|MODEL", default_value = "auto", value_parser = draft, help_heading = "Speculation")]
    draft: Draft,
    /// The drafted tokens of a request in a pass, at most 127; `auto` takes as many as are measured to pay
    #[arg(long, value_name = "auto|N", default_value = "auto", value_parser = draft_tokens, help_heading = "Speculation")]
    draft_tokens: DraftTokens,
    /// Take the MTP head from this model, downloading only the shards that hold it
    #[arg(long, value_name = "MODEL", help_heading = "Speculation")]
    mtp_from: Option<String>,
    /// Leave a vision tower out, and refuse pictures
    #[arg(long, help_heading = "Pictures")]
    text_only: bool,
    /// Scale each image or video frame down to so many pixels [default: the model's own limit]
    #[arg(long, value_name = "N", help_heading = "Pictures", value_parser = clap::value_parser!(u64).range(1..))]
    max_pixels: Option<u64>,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    hub: HubFlags,
}

impl LoadingFlags {
    pub fn options(&self) -> Options {
        Options {
            device: self.device.device.clone(),
            backend: self.device.backend,
            threads: self.device.threads.map(usize::from),
            precision: self.device.precision,
            vram_bytes: self.vram.map(|size| size.0),
            ram_bytes: self.ram.map(|size| size.0),
            mode: self.mode.unwrap_or_default(),
            names_a_mode: self.mode.is_some() || self.layers_per_batch.is_some(),
            layers_per_batch: self.layers_per_batch.and_then(|layers| layers.0).map(u32::from),
            no_prefetch: self.no_prefetch,
            read_limit: self.read_limit.map(|size| size.0),
            link_limit: self.link_limit.map(|size| size.0),
            cpu_share: self.cpu_share.0,
            upload: self.upload,
            page_cache: self.page_cache,
            cache_type: self.cache_type,
            lora: self.lora.clone(),
            draft: self.draft.clone(),
            draft_tokens: self.draft_tokens.0,
            mtp_from: self.mtp_from.clone(),
            context: self.context.map(u32::from),
            text_only: self.text_only,
            max_pixels: self.max_pixels,
            compression: self.compression,
            compress_head: self.compress_head,
            shard_dir: self.shard_dir.clone(),
            ..self.hub.options()
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Answer")]
pub struct AnswerFlags {
    /// The most tokens to generate [default: until an end token or a full context]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Go on past end tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Hold the answer to a JSON schema, given as JSON or as a file; {} allows any JSON
    #[arg(long, value_name = "JSON|FILE", value_parser = json_schema)]
    json_schema: Option<Value>,
    #[command(flatten)]
    pub template: PromptFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's own)", allow_negative_numbers = true)]
struct SamplingFlags {
    /// 0 always takes the most probable token
    #[arg(long, visible_alias = "temp", value_name = "T")]
    temperature: Option<f32>,
    /// Keep so many of the most probable tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the most probable tokens until they reach this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens at least this share as probable as the best
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divide the logits of tokens in the prompt or the answer; 1 is off
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Subtract from the logits of tokens in the answer
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Subtract from a token's logit for each time that it is in the answer
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// The penalties look at so many of the latest tokens [default: all]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<u32>,
    /// The same seed gives the same answer [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
}

impl AnswerFlags {
    /// With an empty prompt.
    pub fn request(&self) -> Outcome<Request> {
        let SamplingFlags {
            temperature,
            top_k,
            top_p,
            min_p,
            repeat_penalty,
            presence_penalty,
            frequency_penalty,
            repeat_last_n,
            seed,
        } = self.sampling;
        let sampling = Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            repeat_penalty,
            presence_penalty,
            frequency_penalty,
            repeat_last_n,
            seed,
        };
        sampling.check().map_err(|error| Failure::Usage(error.to_string()))?;
        let template_variables = self.template.variables();
        let max_tokens = self.max_tokens;
        let stop = self.stop.clone();
        let ignore_eos = self.ignore_eos;
        let constraint = Constraint { schema: self.json_schema.clone(), ..Constraint::default() };
        Ok(Request {
            max_tokens,
            stop,
            ignore_eos,
            sampling,
            template_variables,
            constraint,
            ..Request::raw("")
        })
    }
}
