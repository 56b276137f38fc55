//! The short tuning that a GPU gets the first time that it meets a weight format.

use std::{
    collections::BTreeMap,
    rc::Rc,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use super::{contest::Contest, timing::seconds_per_call};
use crate::{
    backend::{
        Device, Remembered,
        gpu::{
            Gpu, GpuDevice,
            kernels::{
                choices::{TOKEN_CLASSES, candidates},
                method::Method,
                tuning::{Progress, Tuning},
            },
        },
    },
    check::{
        case::Harness,
        products::{DeviceMatrix, ProductCase},
        weights::random_matrix,
    },
    checkpoint::Matrix,
    error::{Error, Result},
    quant::Format,
    size::MIB,
};

/// No class of row counts is begun later than this. The next start goes on with it.
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// A driver that crashes in a fast kernel gets to do so this often.
const MAX_BROKEN_TRIES: u32 = 2;
const EACH_METHOD: Duration = Duration::from_millis(15);
/// Fewer weights of a format, or less memory to measure in, are not worth the wait.
const LEAST_BYTES: u64 = 64 * MIB;
const COLS: u32 = 4096;

/// Extends a GPU's tuning to any format that matters among these matrices. It stays
/// within the budget, and nothing but an interrupt makes it fail.
pub fn tune_if_new<'a>(
    device: &dyn Device,
    matrices: impl Iterator<Item = &'a Matrix>,
    budget_bytes: u64,
    interrupt: &Arc<AtomicBool>,
) -> Result<()> {
    let Some(device) = GpuDevice::of(device) else { return Ok(()) };
    let gpu = &*device.gpu;
    let mut tuning = Tuning::for_adapter(gpu);
    let mut bytes = BTreeMap::<Format, u64>::new();
    for matrix in matrices {
        *bytes.entry(matrix.format()).or_default() += matrix.data.bytes;
    }
    bytes.retain(|format, bytes| {
        budget_bytes.min(*bytes) >= LEAST_BYTES && tuning.progress.get(format) != Some(&Progress::DONE)
    });
    // One format a start, so that the wait stays short: the model's main one first.
    let largest = bytes.into_iter().max_by_key(|&(_, bytes)| bytes);
    let (Some((format, _)), Some(file), false) = (largest, Tuning::file(gpu), gpu.info.software) else {
        return Ok(());
    };
    let mut run = Run { tuning: &mut tuning, file, format };
    match run.go_on(gpu, budget_bytes, interrupt) {
        Ok(()) => {}
        Err(Error::Interrupted) => {
            run.note(|progress| progress.broken_tries = 0).ok();
            return Err(Error::Interrupted);
        }
        Err(error) => {
            tracing::warn!("tuning stopped early, and the other kernels keep their defaults: {error}")
        }
    }
    device.set_tuning(tuning);
    Ok(())
}

struct Run<'a> {
    tuning: &'a mut Tuning,
    file: Remembered,
    format: Format,
}

impl Run<'_> {
    fn note(&mut self, change: impl FnOnce(&mut Progress)) -> Result<()> {
        change(self.tuning.progress.entry(self.format).or_default());
        self.file.write(self.tuning)
    }

    fn go_on(&mut self, gpu: &Gpu, budget_bytes: u64, interrupt: &Arc<AtomicBool>) -> Result<()> {
        let start = Instant::now();
        let name = self.format.name();
        let Progress { classes_done, broken_tries } =
            self.tuning.progress.get(&self.format).copied().unwrap_or_default();
        if broken_tries >= MAX_BROKEN_TRIES {
            tracing::warn!(
                "tuning the {name} kernels keeps breaking off, and is given up; `sluice bench kernels --tune` tries again"
            );
            return self.note(|progress| *progress = Progress::DONE);
        }
        self.note(|progress| progress.broken_tries += 1)?;
        tracing::info!("tuning the {name} kernels for {}; the result is kept", gpu.info.name);
        let spare = gpu.open_another()?;
        spare.ledger.set_budget(budget_bytes);
        let mut harness = Harness::new(&(GpuDevice::on(spare.clone()) as Arc<dyn Device>), interrupt)?;
        let matrix = sized_matrix(&mut harness, self.format, budget_bytes)?;
        let mut contest = Contest { harness: &mut harness, gpu: &spare, matrix, duration: EACH_METHOD };
        // The most to gain comes first: prompts on matrix units, then drafts.
        for tokens in TOKEN_CLASSES.into_iter().rev().skip(classes_done) {
            let mut methods = candidates(&gpu.capabilities, self.format, tokens);
            // Sums in half precision cost more accuracy than a default may.
            methods.retain(|method| !matches!(method, Method::Tiled { half: true, .. }));
            let announce = |method: &Method| {
                if start.elapsed() > TIME_LIMIT {
                    tracing::info!("still tuning: {method}");
                }
            };
            if let Some((choice, gain)) = contest.run(tokens, methods.into_iter().inspect(announce))? {
                tracing::debug!("{tokens} rows: {} ({gain:.2}x the default)", choice.method);
                self.tuning.choose(&gpu.capabilities, choice);
            }
            spare.save_pipelines();
            self.note(|progress| {
                *progress = Progress { classes_done: progress.classes_done + 1, broken_tries: 1 }
            })?;
            if start.elapsed() > TIME_LIMIT {
                break;
            }
        }
        self.note(|progress| progress.broken_tries = 0)
    }
}

/// As large as a real one, unless this GPU would take long over that; in copies that no cache keeps.
fn sized_matrix(harness: &mut Harness, format: Format, budget_bytes: u64) -> Result<Rc<DeviceMatrix>> {
    const SAMPLE_ROWS: u32 = 128;
    let sample = DeviceMatrix::new(harness, random_matrix(format, SAMPLE_ROWS, COLS, 64), 0..SAMPLE_ROWS, 1)?;
    let case = sample.product(harness, ProductCase::plain(64, None))?;
    case.run(&mut *harness.backend, 0)?;
    let seconds =
        seconds_per_call(&mut *harness.backend, Duration::ZERO, |backend, turn| case.run(backend, turn))?;

    let row_bytes = format.row_bytes(COLS);
    let room = (budget_bytes / 3).min(256 * MIB);
    // So small a sample leaves most of a large GPU idle, and its time there is mostly latency.
    let affordable = (4.0 * EACH_METHOD.as_secs_f64() / seconds).clamp(1.0, 32.0) as u32 * SAMPLE_ROWS;
    let rows = affordable.min((room / row_bytes) as u32 / SAMPLE_ROWS * SAMPLE_ROWS);
    let copies = (room / (u64::from(rows) * row_bytes)).min(32);
    DeviceMatrix::new(harness, random_matrix(format, rows, COLS, 64), 0..rows, copies)
}
