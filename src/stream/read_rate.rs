//! Times the readers by themselves.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    parcels::Parcels,
    readers::{Readers, Route, Ticket},
};
use crate::{checkpoint::Caching, error::Result, gpu::HostBlock, trace::Trace};

/// The bytes a second at which the readers alone fetch these parcels, over at most `duration`.
pub fn read_rate(
    parcels: &Arc<Parcels>,
    which: impl Iterator<Item = usize>,
    caching: Caching,
    duration: Duration,
) -> Result<f64> {
    let trace = Arc::<Trace>::default();
    let readers = Readers::start(None, &trace)?;
    let mut landings = VecDeque::new();
    for _ in 0..3 {
        let window = HostBlock::new(parcels.largest_bytes())?.window();
        // SAFETY: nothing else has the block. Touching it now keeps page faults out of the time.
        unsafe {
            window.write(0..parcels.largest_bytes() as usize, |memory| {
                memory.fill(1);
                Ok(())
            })?;
        }
        landings.push_back((window, None));
    }
    let finish =
        |ticket: Option<Arc<Ticket>>| ticket.and_then(|ticket| ticket.wait(Duration::MAX)).unwrap_or(Ok(()));
    let start = Instant::now();
    for parcel in which.take_while(|_| start.elapsed() < duration) {
        let (landing, ticket) = landings.pop_front().expect("each one goes back");
        finish(ticket)?;
        // SAFETY: the landing's last read is done, and nothing else uses it.
        let ticket = unsafe {
            readers.fetch(parcels, parcel, Route { read: Some(caching), ram: None, landing: landing.clone() })
        };
        landings.push_back((landing, Some(ticket)));
    }
    landings.into_iter().try_for_each(|(_, ticket)| finish(ticket))?;
    Ok(trace.counts().read_bytes as f64 / start.elapsed().as_secs_f64())
}
