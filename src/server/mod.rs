//! OpenAI-compatible HTTP. One thread speaks to clients, and another runs the engine.

mod access;
mod connections;
mod delivery;
mod routes;
mod state;
#[cfg(test)]
mod tests;
mod transcript;
mod worker;

use std::{
    net::TcpListener,
    sync::{Arc, atomic::AtomicBool, mpsc},
};

pub use state::Settings;
use tokio::sync::Semaphore;

use self::state::Server;
use crate::{
    engine::Engine,
    error::{Error, Result},
};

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
        // A burst beyond the standard library's backlog of 128 would wait a second for its retry.
        socket2::SockRef::from(&socket).listen(connections::MAX_CONNECTIONS as i32)?;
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
