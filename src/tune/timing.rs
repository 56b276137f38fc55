//! Times recorded work.

use std::time::{Duration, Instant};

use crate::{backend::Backend, check::case::Harness, error::Result};

const ROUNDS: u32 = 3;
const PEAK_WORK: u64 = 1 << 31;
const PEAK_PROBE: Duration = Duration::from_millis(6);
const FIRST_WAKING: Duration = Duration::from_millis(200);
const LONGEST_WAKING: Duration = Duration::from_secs(1);

/// The seconds that one call's work takes: the best of a few rounds that last about `duration`
/// together, by the GPU's clock where there is one. `record` is told how often it has run.
pub fn seconds_per_call(
    backend: &mut dyn Backend,
    duration: Duration,
    mut record: impl FnMut(&mut dyn Backend, usize) -> Result<()>,
) -> Result<f64> {
    let mut turn = 1;
    let mut calls = 1;
    let mut best = f64::INFINITY;
    let mut rounds = 0;
    while rounds < ROUNDS {
        backend.finish()?;
        let before = backend.monitor().trace.counts();
        let start = Instant::now();
        (turn..turn + calls).try_for_each(|turn| record(backend, turn))?;
        backend.finish()?;
        let wall = start.elapsed();
        let counts = backend.monitor().trace.counts().since(&before);
        let clocked = Some(counts.kernel_seconds() + counts.upload_seconds).filter(|&seconds| seconds > 0.0);
        best = best.min(clocked.unwrap_or(wall.as_secs_f64()) / calls as f64);
        turn += calls;
        if wall < duration / (2 * ROUNDS) {
            calls *= (duration / ROUNDS).div_duration_f64(wall).clamp(2.0, 100.0) as usize;
        } else {
            rounds += if wall > 4 * duration { ROUNDS } else { 1 };
        }
    }
    Ok(best)
}

/// A card lowers its clocks severalfold while the host prepares a case. This keeps it busy until they are back up.
pub fn wake(harness: &mut Harness) -> Result<()> {
    if harness.device.info().runs_on_cpu() {
        return Ok(());
    }
    let scratch = harness.allocate(256)?;
    let start = Instant::now();
    let least = if harness.quickest_peak_seconds.is_finite() { Duration::ZERO } else { FIRST_WAKING };
    loop {
        let seconds = seconds_per_call(&mut *harness.backend, PEAK_PROBE, |backend, _| {
            backend.run_peak(&scratch, PEAK_WORK).map(drop)
        })?;
        let quickest = &mut harness.quickest_peak_seconds;
        // A card that stays slower, perhaps from heat, is not waited for again.
        *quickest = if start.elapsed() > LONGEST_WAKING { seconds } else { quickest.min(seconds) };
        if seconds < 1.1 * *quickest && start.elapsed() >= least {
            return Ok(());
        }
    }
}
