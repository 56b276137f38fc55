//! The engine on real fixtures, where a test needs its insides. Engines take turns on one device,
//! which keeps its pipelines.

mod cache;
mod drafts;
mod experts;
mod families;
mod faults;
mod helped;
mod memory;
mod mtp;
mod pictures;
mod placement;
mod scheduling;
mod schemas;
mod seam;
mod sharing;
mod simulated;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use super::{Draft, Engine, Model, Options, Prompt, Report, Request, Update};
use crate::{
    backend::{
        Device, DeviceChoice,
        gpu::{Gpu, GpuDevice},
    },
    error::Error,
    plan::Mode,
    sampling::Sampling,
};

const FLOAT: &str = "llama-bf16-sharded";
const ODD_NF4: &str = "llama-nf4-odd";
const EXPERTS: &str = "qwen3_moe-nf4";
const HYBRID: &str = "qwen3_5-nf4";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures").join(name)
}

fn open_gpu() -> Arc<dyn Device> {
    GpuDevice::open(&DeviceChoice::default()).unwrap()
}

fn open_cpu() -> Arc<dyn Device> {
    crate::backend::open(&DeviceChoice { device: Some("cpu".into()), ..DeviceChoice::default() }).unwrap()
}

fn wgpu_of(device: &Arc<dyn Device>) -> &Gpu {
    &GpuDevice::of(&**device).unwrap().gpu
}

fn load(gpu: &Arc<dyn Device>, folder: &Path, options: &Options) -> Engine {
    assert_eq!(gpu.ledger().used_bytes(), 0, "the last engine gave all its memory back");
    let model = Model::locate(folder.to_str().unwrap(), options).unwrap();
    Engine::load(model, gpu, options, Instant::now()).unwrap()
}

/// Asks for so many greedy tokens after the fixture's raw prompt of this length.
fn request(folder: &Path, prompt_tokens: usize, max_tokens: usize) -> Request {
    let expected = crate::small_file::read_object(&folder.join("expected.json")).unwrap();
    let name = format!("raw-{prompt_tokens}");
    let case = expected["cases"].as_array().unwrap().iter().find(|case| case["name"] == name).unwrap();
    Request {
        max_tokens: Some(max_tokens),
        ignore_eos: true,
        sampling: Sampling { temperature: Some(0.0), ..Sampling::default() },
        ..Request::raw(case["prompt"].as_str().unwrap())
    }
}

fn run(gpu: &Arc<dyn Device>, folder: &Path, options: &Options, request: &Request) -> Report {
    load(gpu, folder, options)
        .generate(request, |_| {})
        .unwrap_or_else(|error| panic!("{error}: {options:?}"))
}

/// A token a pass, so that counts of passes and bytes are exact.
fn undrafted() -> Options {
    Options { draft: Draft::None, ..Options::default() }
}

/// Every matrix is read from its file on every pass.
fn from_disk() -> Options {
    Options { mode: Mode::Stream, ram_bytes: Some(0), ..undrafted() }
}

fn with_vram(bytes: u64, options: &Options) -> Options {
    Options { vram_bytes: Some(bytes), ..options.clone() }
}

/// The budget that a refusal says would work.
fn minimum(gpu: &Arc<dyn Device>, folder: &Path, options: &Options, request: &Request) -> u64 {
    let options = with_vram(1, options);
    let engine = Engine::load(
        Model::locate(folder.to_str().unwrap(), &options).unwrap(),
        gpu,
        &options,
        Instant::now(),
    );
    match engine.and_then(|mut engine| engine.generate(request, |_| {})) {
        Err(Error::BudgetTooSmall { minimum_bytes, .. }) => minimum_bytes,
        other => panic!("one byte gave {other:?}"),
    }
}

fn bits(report: &Report) -> Vec<(u32, u32)> {
    report
        .token_ids
        .iter()
        .zip(&report.logprobs)
        .map(|(&token, logprob)| (token, logprob.to_bits()))
        .collect()
}

/// For runs that sum in another order.
fn assert_same_answer(found: &Report, expected: &Report) {
    assert_eq!(found.token_ids, expected.token_ids);
    for (found, expected) in found.logprobs.iter().zip(&expected.logprobs) {
        assert!((found - expected).abs() < 0.01, "{found} against {expected}");
    }
}

fn together(engine: &mut Engine, requests: &[Request]) -> Vec<Report> {
    let submit = |request| engine.enqueue(request, engine.model.encode_text(request).unwrap()).unwrap();
    let ids = Vec::from_iter(requests.iter().map(submit));
    let mut reports = std::collections::HashMap::new();
    while engine.scheduler.count() > 0 {
        let mut listener = |id, update: Update| {
            if let Update::Finished(report) = update {
                reports.insert(id, *report.unwrap());
            }
        };
        engine.advance(&mut listener).unwrap();
    }
    ids.iter().map(|id| reports.remove(id).unwrap()).collect()
}
