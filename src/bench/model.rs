//! A whole model's prompt and decoding speed under one set of options.

use std::{sync::Arc, time::Instant};

use serde::Serialize;

use crate::{
    backend::Device,
    engine::{Draft, Engine, Model, Options, Placement},
    error::Result,
    kv::SequenceId,
    random::Random,
    runtime::{Logits, PassSize, Run},
    system,
};

#[derive(Clone, Copy)]
pub struct Workload {
    pub prompt_tokens: u32,
    pub generated_tokens: u32,
    /// In the cache before decoding starts.
    pub depth: u32,
    pub repetitions: u32,
}

#[derive(Clone, Copy, Serialize)]
pub struct Rate {
    pub mean: f64,
    pub deviation: f64,
}

impl Rate {
    fn of(samples: &[f64]) -> Option<Self> {
        let count = samples.len() as f64;
        let mean = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        (count > 0.0).then(|| Self { mean, deviation: (squares / (count - 1.0).max(1.0)).sqrt() })
    }
}

/// Averages over the decoding passes.
#[derive(Default, Serialize)]
pub struct PassCosts {
    pub read_bytes: f64,
    /// By the operating system's count, on Linux.
    pub system_read_bytes: Option<f64>,
    pub upload_bytes: f64,
    pub cpu_bytes: f64,
    pub read_seconds: f64,
    pub gpu_seconds: f64,
    pub cpu_seconds: f64,
    pub stall_seconds: f64,
    pub dispatches: f64,
    pub submissions: f64,
    pub gpu_waits: f64,
    pub hand_overs: f64,
    pub allocations: f64,
}

#[derive(Serialize)]
pub struct ModelRates {
    pub prompt_tokens_per_second: Option<Rate>,
    pub tokens_per_second: Option<Rate>,
    pub placement: Option<Placement>,
    pub pass: PassCosts,
}

/// As llama-bench does, this times a prompt of random tokens, and decoding from an empty context,
/// each after a run that is not timed.
pub fn measure(
    name: &str,
    device: &Arc<dyn Device>,
    options: &Options,
    work: Workload,
    progress: &mut dyn FnMut(&str, f32),
) -> Result<ModelRates> {
    let model = Model::locate(name, options)?;
    model.check_length(work.prompt_tokens.max(work.depth + work.generated_tokens + 1) as usize, false)?;
    let mut engine = Engine::load(
        model,
        device,
        &Options { draft: Draft::None, mtp_from: None, ..options.clone() },
        Instant::now(),
    )?;
    engine.prepare(work.prompt_tokens.max(1) as usize, work.generated_tokens as usize + 1)?;
    let mut random = Random::new(0);
    let vocabulary = engine.runtime().planner.program.vocabulary();
    let mut tokens = |count| Vec::from_iter((0..count).map(|_| random.below(vocabulary)));

    let expected_length = engine
        .model
        .tokens_to_expect(work.prompt_tokens.max(work.depth) as usize, work.generated_tokens as usize + 1);
    let mut prompts = Vec::new();
    for round in (0..=work.repetitions).filter(|_| work.prompt_tokens > 0) {
        progress("prompt", round as f32 / (work.repetitions as f32 + 1.0));
        let start = Instant::now();
        in_sequence(&mut engine, expected_length, |engine, sequence| {
            feed(engine, sequence, &tokens(work.prompt_tokens))
        })?;
        prompts.push(f64::from(work.prompt_tokens) / start.elapsed().as_secs_f64());
    }
    let mut decodes = Vec::new();
    let mut pass = PassCosts::default();
    for round in (0..work.repetitions).filter(|_| work.generated_tokens > 0) {
        progress("decoding", round as f32 / work.repetitions as f32);
        in_sequence(&mut engine, expected_length, |engine, sequence| {
            if work.depth > 0 {
                feed(engine, sequence, &tokens(work.depth))?;
            }
            feed(engine, sequence, &tokens(1))?;
            let before = engine.runtime().counts();
            let allocations = device.ledger().allocations();
            let read_before = system::bytes_read();
            let start = Instant::now();
            tokens(work.generated_tokens).iter().try_for_each(|&token| feed(engine, sequence, &[token]))?;
            decodes.push(f64::from(work.generated_tokens) / start.elapsed().as_secs_f64());
            let each = |total: f64| total / f64::from(work.generated_tokens);
            let system_read_bytes =
                system::bytes_read().zip(read_before).map(|(now, before)| each((now - before) as f64));
            let counts = engine.runtime().counts().since(&before);
            pass = PassCosts {
                read_bytes: each(counts.read_bytes as f64),
                system_read_bytes,
                upload_bytes: each(counts.upload_bytes as f64),
                cpu_bytes: each(counts.cpu_bytes as f64),
                hand_overs: each(counts.hand_overs as f64),
                read_seconds: each(counts.read_seconds),
                gpu_seconds: each(counts.gpu_seconds),
                cpu_seconds: each(counts.cpu_seconds),
                stall_seconds: each(counts.stall_seconds),
                dispatches: each(counts.dispatches as f64),
                submissions: each(counts.submissions as f64),
                gpu_waits: each(counts.gpu_waits as f64),
                allocations: each((device.ledger().allocations() - allocations) as f64),
            };
            Ok(())
        })?;
    }
    let prompt_tokens_per_second = Rate::of(prompts.get(1..).unwrap_or_default());
    Ok(ModelRates {
        prompt_tokens_per_second,
        tokens_per_second: Rate::of(&decodes),
        placement: engine.placement(),
        pass,
    })
}

fn in_sequence<T>(
    engine: &mut Engine,
    expected_length: u32,
    work: impl FnOnce(&mut Engine, SequenceId) -> Result<T>,
) -> Result<T> {
    let sequence = engine.scheduler.runtime.kv.open(&[], expected_length);
    let outcome = work(engine, sequence);
    engine.scheduler.runtime.kv.close(sequence);
    outcome
}

/// In as few passes as the budget allows, with logits for the last token.
fn feed(engine: &mut Engine, sequence: SequenceId, tokens: &[u32]) -> Result<()> {
    let retention = engine.scheduler.policy.retention();
    let growth = [(sequence, tokens.len() as u32)];
    let mut forward = engine.scheduler.runtime.reserve(&growth, PassSize::new(tokens.len(), 1), retention)?;
    let rows = forward.capacity().rows as usize;
    tokens.chunks(rows).enumerate().try_for_each(|(index, part)| {
        let logits = if (index + 1) * rows >= tokens.len() { Logits::Last } else { Logits::None };
        forward.pass(&[Run::new(sequence, part, logits)], &mut |_| {}).map(drop)
    })
}
