//! What a run produced, and what it cost.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::{
    backend::{DeviceInfo, Upload},
    plan::{Plan, Planner, Tier},
    program::Stage,
    scheduler::FinishReason,
    text::Message,
    trace::Counts,
};

/// An answer and its figures. It serializes as `sluice run --json` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The one at which it ended.
    #[serde(skip)]
    pub(crate) stop_string: Option<String>,
    #[serde(skip)]
    pub(crate) thinking_tokens: usize,
    /// The answer as the model wrote it, with any thinking and tool calls.
    pub text: String,
    /// The answer without those.
    pub content: String,
    /// What a reasoning model thought before it answered.
    pub reasoning_content: Option<String>,
    /// The calls that it made of the request's tools.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The prompt as the model saw it.
    pub prompt_ids: Vec<u32>,
    /// The generated tokens, without the end token.
    pub token_ids: Vec<u32>,
    /// Each generated token's natural-log probability, before temperature and penalties.
    pub logprobs: Vec<f32>,
    /// The adapter that did the work.
    pub device: DeviceInfo,
    /// From opening the model until the first pass could start.
    pub load_seconds: f64,
    /// From the start of the first pass, which also loads the weights, to the first token.
    pub first_token_seconds: f64,
    /// Loading and generating.
    pub total_seconds: f64,
    /// The prompt's tokens that an earlier request had computed.
    pub reused_prompt_tokens: usize,
    /// The prompt's other tokens over `first_token_seconds`.
    pub prompt_tokens_per_second: f64,
    /// Decoding after the first token; 0 if there was none.
    pub tokens_per_second: f64,
    /// Passes over the weights, the prefill's included.
    pub passes: u64,
    /// Decoding after the first token.
    pub tokens_per_pass: f64,
    /// The share of the drafted tokens that were kept. A tree's is low by design: only one path can be.
    pub acceptance_rate: f64,
    /// What was drafted.
    pub draft: Drafting,
    /// For a mixture of experts: the share of the chosen experts' bytes that needed no read from a file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert_hit_rate: Option<f64>,
    /// The share of them that needed no upload either.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert_vram_hit_rate: Option<f64>,
    /// The most device memory that the engine has held.
    pub peak_vram_bytes: u64,
    /// The most RAM that the process has held, by the operating system's count.
    pub peak_rss_bytes: u64,
    /// Where the weights lived at the end.
    pub placement: Placement,
    /// Where the time went.
    pub profile: Profile,
}

impl Report {
    /// The answer as the conversation's next request should hold it.
    pub fn message(&self) -> Message {
        let mut message = Message::assistant(&self.content);
        message
            .fields
            .extend(self.reasoning_content.clone().map(|text| ("reasoning_content".into(), text.into())));
        if !self.tool_calls.is_empty() {
            let calls = self.tool_calls.iter().map(|ToolCall { id, name, arguments }| {
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
            });
            message.fields.insert("tool_calls".into(), calls.collect());
        }
        message
    }

    pub(crate) fn hide_thinking(&mut self) {
        if self.reasoning_content.take().is_some() {
            self.text.clone_from(&self.content);
        }
    }
}

/// A call of a tool, read from the model's own notation.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// Ties the result to the call.
    pub id: String,
    /// The tool's.
    pub name: String,
    /// By parameter.
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    /// The message that gives the model this call's result.
    pub fn result(&self, content: impl Into<String>) -> Message {
        let mut message = Message::new("tool", content);
        message.fields.insert("tool_call_id".into(), self.id.clone().into());
        message.fields.insert("name".into(), self.name.clone().into());
        message
    }
}

/// Speculation's totals.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Drafting {
    /// `none`, `ngram`, `mtp` or `model`.
    pub drafter: &'static str,
    /// The tokens that passes scored on a drafter's word.
    pub drafted_tokens: usize,
    /// Those that became part of the answer.
    pub accepted_tokens: usize,
}

/// The weights that a pass may read, by tier. Of the experts among them, it reads only those chosen.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Placement {
    /// Kept on the device.
    pub vram_bytes: u64,
    /// Kept in host memory, where the CPU multiplies them or from where they are uploaded.
    pub ram_bytes: u64,
    /// Read from their files on each pass.
    pub disk_bytes: u64,
    /// The layers that are uploaded together, which may be part of one.
    #[serde(serialize_with = "whole_if_it_is")]
    pub layers_per_batch: f64,
}

fn whole_if_it_is<S: Serializer>(number: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    if number.fract() == 0.0 {
        serializer.serialize_u64(*number as u64)
    } else {
        serializer.serialize_f64(*number)
    }
}

impl Placement {
    pub(crate) fn of(planner: &Planner, plan: &Plan) -> Self {
        let layout = &plan.dense;
        let program = &planner.program;
        let tiles = program
            .stages
            .iter()
            .flat_map(Stage::matrices)
            .flat_map(|matrix| layout.buckets.tiles_of(matrix));
        let layer_bytes = tiles.map(|tile| tile.layout.bytes).sum::<u64>() as f64 / program.layers() as f64;
        let resident_bytes = plan.bytes_in(Tier::Vram, 1.0);
        let in_ram = if planner.machine.is_cpu { resident_bytes } else { 0 };
        let automatic = (layout.buckets.largest_bytes() as f64 / layer_bytes * 1000.0).ceil() / 1000.0;
        Self {
            vram_bytes: resident_bytes - in_ram,
            ram_bytes: plan.bytes_in(Tier::Ram, 1.0) + in_ram,
            disk_bytes: plan.bytes_in(Tier::Disk, 1.0),
            layers_per_batch: planner
                .settings
                .layers_per_batch
                .map_or(automatic, f64::from)
                .min(program.layers() as f64),
        }
    }
}

/// Totals over a run. Reading, uploading and computing overlap, so their times do not add up.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// Weights read from files.
    pub read_bytes: u64,
    /// The time during which some reader was reading.
    pub read_seconds: f64,
    /// Weights that reached the device.
    pub upload_bytes: u64,
    /// Copying them, from the RAM tier and on the GPU. A read into a mapped slot needs neither.
    pub upload_seconds: f64,
    /// Running kernels, by the GPU's clock; on an adapter with none, the wait for them.
    pub gpu_seconds: f64,
    /// The time that a pass waited for weights to be read.
    pub stall_seconds: f64,
    /// The path that uploads took.
    pub upload: Upload,
    /// How often the host stopped until the GPU had done some work.
    pub gpu_waits: u64,
    /// The shaders that were started.
    pub dispatches: u64,
    /// The batches of work that the GPU was handed.
    pub submissions: u64,
    /// Weights that the CPU multiplied.
    pub cpu_bytes: u64,
    /// Running the CPU's kernels.
    pub cpu_seconds: f64,
    /// How often rows passed from the GPU to the CPU, or back.
    pub hand_overs: u64,
}

impl Profile {
    pub(crate) fn of(counts: &Counts, upload: Upload) -> Self {
        Self {
            read_bytes: counts.read_bytes,
            read_seconds: counts.read_seconds,
            upload_bytes: counts.upload_bytes,
            upload_seconds: counts.upload_seconds,
            gpu_seconds: counts.gpu_seconds,
            stall_seconds: counts.stall_seconds,
            upload,
            gpu_waits: counts.gpu_waits,
            dispatches: counts.dispatches,
            submissions: counts.submissions,
            cpu_bytes: counts.cpu_bytes,
            cpu_seconds: counts.cpu_seconds,
            hand_overs: counts.hand_overs,
        }
    }
}
