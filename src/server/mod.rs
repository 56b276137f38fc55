//! HTTP, in OpenAI's, Anthropic's and ollama's words. One thread speaks to clients, and another runs the engine.

mod access;
mod answering;
mod apis;
mod connections;
mod delivery;
mod host;
mod intake;
mod listing;
mod record;
mod routes;
mod state;
#[cfg(test)]
mod tests;
mod worker;

use std::{
    net::TcpListener,
    sync::{Arc, mpsc},
};

pub use host::Offer;
pub use state::Settings;
use tokio::sync::Semaphore;

use self::{host::Host, state::Server, worker::Worker};
use crate::{
    checkpoint::hub::LocalModel,
    engine::{Engine, Options},
    error::{Error, Result},
};

pub struct Models<'a> {
    pub offer: Offer,
    /// Those that `open` uses.
    pub options: Options,
    pub open: &'a dyn Fn(&LocalModel) -> Result<Engine>,
    pub first: Option<(LocalModel, Engine)>,
}

/// Runs until the options' interrupt is set.
pub fn serve(models: Models, socket: TcpListener, settings: Settings) -> Result<()> {
    let cannot_start = |cause| Error::Unsupported(format!("cannot start the server: {cause}"));
    let Models { offer, options, open, first } = models;
    let (commands, inbox) = mpsc::channel();
    let interrupt = &options.interrupt.clone();
    let host =
        Host { offer, options, current: Arc::default(), uses: Arc::default(), turn: ().into(), commands };
    let unload_after = settings.unload_after;
    let mut worker = Worker {
        open,
        engine: None,
        current: host.current.clone(),
        uses: host.uses.clone(),
        unload_after,
        interrupt,
    };
    worker.replace(first);
    let server = Arc::new(Server {
        places: Arc::new(Semaphore::new(settings.places)),
        picture_turn: Arc::new(Semaphore::new(1)),
        has_lost_files: false.into(),
        settings,
        host: Arc::new(host),
        metrics: Arc::default(),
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
    let outcome = worker.work(inbox);
    // With the worker gone, each client that waits is told so.
    drop(stop);
    speaker.join().ok();
    outcome
}
