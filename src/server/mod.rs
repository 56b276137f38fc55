//! OpenAI-compatible HTTP. One thread speaks to clients, and another runs the engine.

mod access;
mod connections;
mod delivery;
mod routes;
#[cfg(test)]
mod tests;
mod transcript;
mod worker;

use std::{
    net::TcpListener,
    sync::{Arc, atomic::AtomicBool, mpsc},
    time::Duration,
};

use axum::http::HeaderValue;
use tokio::sync::Semaphore;

use self::worker::Order;
use crate::{
    backend::Device,
    engine::{Engine, Model, Request},
    error::{Error, Result},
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

/// What the routes share.
struct Server {
    settings: Settings,
    model: Arc<Model>,
    device: Arc<dyn Device>,
    places: Arc<Semaphore>,
    /// Pictures take much memory and time to decode, so one request has its turn while text goes on.
    picture_turn: Arc<Semaphore>,
    /// So that it is logged once.
    has_lost_files: AtomicBool,
    orders: mpsc::Sender<Order>,
    started: i64,
}

/// Runs until `interrupt`, which must be the engine's own, is set.
pub fn serve(engine: Engine, socket: TcpListener, settings: Settings, interrupt: &AtomicBool) -> Result<()> {
    let cannot_start = |cause| Error::Unsupported(format!("cannot start the server: {cause}"));
    let (orders, inbox) = mpsc::channel();
    let server = Arc::new(Server {
        places: Arc::new(Semaphore::new(settings.places)),
        picture_turn: Arc::new(Semaphore::new(1)),
        has_lost_files: false.into(),
        settings,
        model: engine.model.clone(),
        device: engine.runtime().device.clone(),
        orders,
        started: jiff::Timestamp::now().as_second(),
    });
    // Few prompts are encoded at once, since each may take several times its body's memory.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(3).build().map_err(cannot_start)?;
    let socket = runtime.block_on(async {
        socket.set_nonblocking(true)?;
        tokio::net::TcpListener::from_std(socket)
    });
    let socket = socket.map_err(cannot_start)?;
    let patience = server.settings.patience;
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let speaker = std::thread::spawn(move || {
        runtime.block_on(connections::serve(socket, routes::router(server), patience, stopped));
        runtime.shutdown_background();
    });
    let outcome = worker::work(engine, inbox, interrupt);
    // With the worker gone, each client that waits is told so.
    drop(stop);
    speaker.join().ok();
    outcome
}
