//! A cap on bytes a second, which earns no credit while idle.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

pub struct Throttle {
    bytes_per_second: f64,
    busy_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second: bytes_per_second as f64, busy_until: Mutex::new(Instant::now()) }
    }

    /// When a transfer that starts now may end.
    pub fn reserve(&self, bytes: u64) -> Instant {
        let mut busy_until = self.busy_until.lock().unwrap_or_else(PoisonError::into_inner);
        *busy_until =
            Instant::now().max(*busy_until) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *busy_until
    }

    /// Gives back the time that cancelled transfers had reserved.
    pub fn forget(&self) {
        *self.busy_until.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }
}
