//! What the routes share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::http::HeaderValue;
use tokio::sync::Semaphore;

use super::{
    host::Host,
    record::Metrics,
    worker::{Lease, Loaded},
};
use crate::{engine::Request, question::Refusal};

pub struct Settings {
    pub api_key: Option<String>,
    pub origins: Vec<HeaderValue>,
    /// The requests that may run or wait.
    pub places: usize,
    pub max_body_bytes: usize,
    pub keep_alive: Duration,
    /// How long a client may take over its body, or take none of its answer.
    pub patience: Duration,
    /// How long an unused model stays loaded.
    pub unload_after: Option<Duration>,
    /// For conversations that bring none.
    pub system: Option<String>,
    /// What a request does not set.
    pub usual: Request,
}

pub struct Server {
    pub settings: Settings,
    pub host: Arc<Host>,
    pub metrics: Arc<Metrics>,
    pub places: Arc<Semaphore>,
    /// Pictures take much memory and time to decode, so one request has its turn while text goes on.
    pub picture_turn: Arc<Semaphore>,
    /// So that it is logged once.
    pub has_lost_files: AtomicBool,
    pub started: i64,
}

impl Server {
    /// Fails if no request could be answered.
    pub fn check_health(&self, loaded: &Loaded) -> Result<(), Refusal> {
        loaded.device.check()?;
        let files = loaded.model.identity.check_files();
        if let (false, Err(error)) = (self.has_lost_files.swap(files.is_err(), Ordering::Relaxed), &files) {
            tracing::warn!("{error}");
        }
        Ok(files?)
    }

    pub async fn lease(&self, name: Option<&str>) -> Result<Lease, Refusal> {
        let lease = self.host.lease(name).await?;
        self.check_health(&lease.loaded).map(|()| lease)
    }
}
