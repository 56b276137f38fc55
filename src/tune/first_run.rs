//! The short tuning that a GPU gets the first time that it meets a weight format.

use std::{
    collections::BTreeMap,
    rc::Rc,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use super::{contest::Contest, timing::seconds_per_call};
use crate::{
    check::{case::Rig, products::DeviceMatrix, weights::RandomMatrix},
    checkpoint::{Format, Matrix},
    error::{Error, Result},
    gpu::Gpu,
    kernels::{choices::candidates, method::Method, tuning::Tuning},
    program::Combine,
    size::MIB,
};

/// No measurement starts later than this.
const TIME_LIMIT: Duration = Duration::from_secs(6);
const EACH_METHOD: Duration = Duration::from_millis(15);
/// The most to gain comes first: prompts on matrix units, then drafts.
const CLASSES: [u32; 7] = [64, 32, 16, 8, 4, 2, 1];
/// Fewer weights of a format, or less memory to measure in, are not worth the wait.
const LEAST_BYTES: u64 = 64 * MIB;
const COLS: u32 = 4096;

/// The adapter's tuning, extended first to any format that matters among these matrices. It stays
/// within the budget, and nothing but an interrupt makes it fail.
pub fn tune_if_new<'a>(
    gpu: &Gpu,
    matrices: impl Iterator<Item = &'a Matrix>,
    budget_bytes: u64,
    interrupt: &Arc<AtomicBool>,
) -> Result<Tuning> {
    let known = Tuning::for_adapter(gpu);
    let mut bytes = BTreeMap::<Format, u64>::new();
    for matrix in matrices.filter(|matrix| !known.tuned.contains(&matrix.format())) {
        *bytes.entry(matrix.format()).or_default() += matrix.data.bytes;
    }
    // One format a start, so that the wait stays short: the model's main one first.
    let largest = bytes
        .into_iter()
        .filter(|&(_, bytes)| bytes.min(budget_bytes) >= LEAST_BYTES)
        .max_by_key(|pair| pair.1);
    let (Some((format, _)), Some(file), false) = (largest, Tuning::file(gpu), gpu.info.software) else {
        return Ok(known);
    };
    let mut tuning = known.clone();
    tuning.tuned.insert(format);
    // Written first, so that a driver that crashes in a fast kernel does so once.
    if let Err(error) = file.write(&tuning) {
        tracing::warn!("the kernels are not tuned, since the result could not be kept: {error}");
        return Ok(known);
    }
    tracing::info!(
        "tuning the {} kernels for {}, which takes a few seconds, once",
        format.name(),
        gpu.info.name
    );
    match measure(gpu, format, budget_bytes, interrupt, &mut tuning) {
        Ok(()) => {}
        Err(Error::Interrupted) => return file.write(&known).and(Err(Error::Interrupted)),
        Err(error) => {
            tracing::warn!("tuning stopped early, and the other kernels keep their defaults: {error}")
        }
    }
    if let Err(error) = file.write(&tuning) {
        tracing::warn!("the tuning serves only this run: {error}");
    }
    Ok(tuning)
}

fn measure(
    gpu: &Gpu,
    format: Format,
    budget_bytes: u64,
    interrupt: &Arc<AtomicBool>,
    tuning: &mut Tuning,
) -> Result<()> {
    let start = Instant::now();
    let spare = gpu.open_another()?;
    spare.ledger.set_budget(budget_bytes);
    let mut rig = Rig::new(&spare, interrupt.clone())?;
    let matrix = sized_matrix(&mut rig, format, budget_bytes)?;
    let mut contest = Contest { rig: &mut rig, matrix, duration: EACH_METHOD };
    for (turn, tokens) in CLASSES.into_iter().enumerate() {
        let mut methods = candidates(&gpu.capabilities, format, tokens);
        // Sums in half precision cost more accuracy than a default may.
        methods.retain(|method| !matches!(method, Method::Tiled { half: true, .. }));
        methods[1..].sort_by_key(|method| !matches!(method, Method::Cooperative { .. }));
        // However slow the compiler, the default and its first rival are tried on prompts.
        let assured = if turn == 0 { 2 } else { 0 };
        let in_time =
            (0..).zip(methods).take_while(|&(place, _)| place < assured || start.elapsed() < TIME_LIMIT);
        if let Some((choice, gain)) = contest.run(tokens, in_time.map(|(_, method)| method))? {
            tracing::debug!("{tokens} rows: {} ({gain:.2}x the default)", choice.method);
            tuning.choose(&gpu.capabilities, choice);
        }
    }
    spare.save_pipelines();
    Ok(())
}

/// As large as a real one, unless this GPU would take long over that; in copies that no cache keeps.
fn sized_matrix(rig: &mut Rig, format: Format, budget_bytes: u64) -> Result<Rc<DeviceMatrix>> {
    const SAMPLE_ROWS: u32 = 128;
    let sample = DeviceMatrix::new(rig, RandomMatrix::new(format, SAMPLE_ROWS, COLS, 64), 0..SAMPLE_ROWS, 1)?;
    let method = candidates(&rig.commands.gpu.capabilities, format, 64)[0];
    let case = sample.product(rig, method, 64, Combine::Replace, false)?;
    case.verify(rig, 0)?;
    let seconds = seconds_per_call(&mut rig.commands, Duration::ZERO, &case.record)?;

    let row_bytes = u64::from(COLS * format.bits() / 8);
    let room = (budget_bytes / 3).min(256 * MIB);
    // So small a sample leaves most of a large GPU idle, and its time there is mostly latency.
    let affordable = (4.0 * EACH_METHOD.as_secs_f64() / seconds).clamp(1.0, 32.0) as u32 * SAMPLE_ROWS;
    let rows = affordable.min((room / row_bytes) as u32 / SAMPLE_ROWS * SAMPLE_ROWS);
    let copies = (room / (u64::from(rows) * row_bytes)).min(32);
    DeviceMatrix::new(rig, RandomMatrix::new(format, rows, COLS, 64), 0..rows, copies)
}
