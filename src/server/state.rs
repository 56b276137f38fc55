//! What the routes share.

use std::{
    sync::{Arc, atomic::AtomicBool, mpsc},
    time::Duration,
};

use axum::http::HeaderValue;
use tokio::sync::Semaphore;

use super::worker::Order;
use crate::{
    backend::Device,
    engine::{Model, Request},
};

pub struct Settings {
    pub model_name: String,
    pub api_key: Option<String>,
    pub origins: Vec<HeaderValue>,
    /// The requests that may run or wait.
    pub places: usize,
    pub max_body_bytes: usize,
    pub keep_alive: Duration,
    /// How long a client may take over its body, or take none of its answer.
    pub patience: Duration,
    /// For conversations that bring none.
    pub system: Option<String>,
    /// What a request does not set.
    pub usual: Request,
}

pub struct Server {
    pub settings: Settings,
    pub model: Arc<Model>,
    pub device: Arc<dyn Device>,
    pub places: Arc<Semaphore>,
    /// Pictures take much memory and time to decode, so one request has its turn while text goes on.
    pub picture_turn: Arc<Semaphore>,
    /// So that it is logged once.
    pub has_lost_files: AtomicBool,
    pub orders: mpsc::Sender<Order>,
    pub started: i64,
}
