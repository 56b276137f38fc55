//! The host's hot paths, each at its fastest over a second.

use std::time::{Duration, Instant};

fn main() -> sluice::Result<()> {
    for (name, mut work) in sluice::development::host_work()? {
        let start = Instant::now();
        let mut best = Duration::MAX;
        while start.elapsed() < Duration::from_secs(1) {
            let call = Instant::now();
            work();
            best = best.min(call.elapsed());
        }
        println!("{best:>12.2?}  {name}");
    }
    Ok(())
}
