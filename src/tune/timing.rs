//! Times recorded work.

use std::time::{Duration, Instant};

use crate::{backend::Backend, error::Result};

const ROUNDS: u32 = 3;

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
