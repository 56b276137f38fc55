//! Times the readers by themselves.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use super::readers::{PendingRead, Readers, Route};
use crate::{backend::HostBlock, checkpoint::Caching, error::Result, plan::Buckets, trace::Trace};

/// The bytes a second at which the readers alone fetch these buckets, over at most `duration`.
pub fn read_rate(
    buckets: &Arc<Buckets>,
    which: impl Iterator<Item = usize>,
    caching: Caching,
    duration: Duration,
) -> Result<f64> {
    let trace = Arc::<Trace>::default();
    let readers = Readers::start(None, None, &trace)?;
    let mut targets = VecDeque::new();
    for _ in 0..3 {
        let window = HostBlock::new(buckets.largest_bytes())?.window();
        // SAFETY: nothing else has the block. Touching it now keeps page faults out of the time.
        unsafe {
            window.write(0..buckets.largest_bytes() as usize, |memory| {
                memory.fill(1);
                Ok(())
            })?;
        }
        targets.push_back((window, None));
    }
    let finish = |pending: Option<Arc<PendingRead>>| pending.map_or(Ok(()), |pending| pending.finish());
    let start = Instant::now();
    for bucket in which.take_while(|_| start.elapsed() < duration) {
        let (target, pending) = targets.pop_front().expect("each one goes back");
        finish(pending)?;
        // SAFETY: the target's last read is done, and nothing else uses it.
        let pending = unsafe {
            readers.fetch(buckets, bucket, Route { read: Some(caching), ram: None, target: target.clone() })
        };
        targets.push_back((target, Some(pending)));
    }
    targets.into_iter().try_for_each(|(_, pending)| finish(pending))?;
    Ok(trace.counts().read_bytes as f64 / start.elapsed().as_secs_f64())
}
