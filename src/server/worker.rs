//! The engine's thread: loads models, takes orders between passes, and sends each client its news.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
        mpsc::Receiver,
    },
    time::{Duration, Instant},
};

use tokio::sync::{
    OwnedRwLockReadGuard, OwnedRwLockWriteGuard, OwnedSemaphorePermit, RwLock, mpsc::UnboundedSender, oneshot,
};

use crate::{
    backend::Device,
    checkpoint::hub::LocalModel,
    draft::RequestId,
    engine::{Encoded, Engine, Model, Placement, Report, Request, Update},
    error::{Error, Result},
    question::Refusal,
    scheduler::{Choice, Event, Notice},
    text::Piece,
};

/// An idle engine looks this often for an interrupt.
const IDLE: Duration = Duration::from_millis(100);

pub struct Loaded {
    pub local: LocalModel,
    pub model: Arc<Model>,
    pub device: Arc<dyn Device>,
    /// As it was planned at the start.
    pub placement: Option<Placement>,
}

pub type Current = Arc<Mutex<Option<Arc<Loaded>>>>;

/// Keeps a model loaded.
#[derive(Clone)]
pub struct Lease {
    pub loaded: Arc<Loaded>,
    pub _use: Arc<OwnedRwLockReadGuard<()>>,
}

pub enum News {
    Choices(Vec<Choice>),
    Pieces(Vec<Piece>),
    Embedding(Vec<f32>),
    Finished(Result<Box<Report>, Refusal>),
}

pub struct Order {
    /// One for each of its answers.
    pub prompts: Vec<(Request, Encoded)>,
    /// With the answer's place among those. It is closed once the client has left.
    pub sender: UnboundedSender<(usize, News)>,
    pub lease: Lease,
    /// An order takes memory until the engine has it, even if its client has left.
    pub _place: Arc<OwnedSemaphorePermit>,
}

pub enum Command {
    Answer(Order),
    Unload(OwnedRwLockWriteGuard<()>),
    Load {
        local: LocalModel,
        alone: OwnedRwLockWriteGuard<()>,
        reply: oneshot::Sender<Result<Lease, Refusal>>,
    },
}

struct Client {
    index: usize,
    sender: UnboundedSender<(usize, News)>,
    _lease: Lease,
}

impl Client {
    fn tell(&self, news: News) {
        self.sender.send((self.index, news)).ok();
    }

    fn has_left(&self) -> bool {
        self.sender.is_closed()
    }
}

type Clients = HashMap<RequestId, Client>;

pub struct Worker<'a> {
    pub open: &'a dyn Fn(&LocalModel) -> Result<Engine>,
    pub engine: Option<Engine>,
    pub current: Current,
    pub uses: Arc<RwLock<()>>,
    pub unload_after: Option<Duration>,
    pub interrupt: &'a AtomicBool,
}

impl Worker<'_> {
    pub fn work(mut self, inbox: Receiver<Command>) -> Result<()> {
        let mut clients = Clients::new();
        let mut last_used = Instant::now();
        while !self.interrupt.load(Ordering::Relaxed) {
            let awaited = clients.is_empty().then(|| inbox.recv_timeout(IDLE).ok()).flatten();
            for command in awaited.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Answer(order) => self.submit(order, &mut clients),
                    Command::Unload(_alone) => _ = self.replace(None),
                    Command::Load { local, alone, reply } => {
                        let loaded = self.load(local);
                        reply
                            .send(loaded.map(|loaded| Lease { loaded, _use: Arc::new(alone.downgrade()) }))
                            .ok();
                    }
                }
                last_used = Instant::now();
            }
            let Some(engine) = &mut self.engine else { continue };
            clients.extract_if(|_, client| client.has_left()).for_each(|(id, _)| engine.scheduler.cancel(id));
            if !clients.is_empty() {
                run_pass(engine, &mut clients, self.interrupt);
                last_used = Instant::now();
            } else if self.unload_after.is_some_and(|idle| last_used.elapsed() > idle)
                && let Ok(_alone) = self.uses.clone().try_write_owned()
            {
                self.replace(None);
            }
        }
        Err(Error::Interrupted)
    }

    fn submit(&mut self, order: Order, clients: &mut Clients) {
        let Some(engine) = self.engine.as_mut().filter(|_| !order.sender.is_closed()) else { return };
        for (index, (request, prompt)) in order.prompts.into_iter().enumerate() {
            let client = Client { index, sender: order.sender.clone(), _lease: order.lease.clone() };
            match engine.enqueue(&request, prompt) {
                Ok(id) => _ = clients.insert(id, client),
                Err(error) => client.tell(News::Finished(Err(error.into()))),
            }
        }
    }

    fn load(&mut self, local: LocalModel) -> Result<Arc<Loaded>, Refusal> {
        self.replace(None);
        let name = local.name.clone();
        let engine = (self.open)(&local).map_err(|error| Refusal::unloadable(&name, &error))?;
        tracing::info!("loaded {name}");
        Ok(self.replace(Some((local, engine))).ok_or(Error::Interrupted)?)
    }

    /// Nothing may hold a lease.
    pub fn replace(&mut self, new: Option<(LocalModel, Engine)>) -> Option<Arc<Loaded>> {
        let (local, engine) = new.unzip();
        let loaded = local.zip(engine.as_ref()).map(|(local, engine)| {
            Arc::new(Loaded {
                local,
                model: engine.model.clone(),
                device: engine.runtime().device.clone(),
                placement: engine.placement(),
            })
        });
        let old = std::mem::replace(
            &mut *self.current.lock().unwrap_or_else(PoisonError::into_inner),
            loaded.clone(),
        );
        self.engine = engine;
        if let Some(name) = old.map(|old| old.local.name.clone()) {
            crate::system::return_freed_memory();
            tracing::info!("unloaded {name}");
        }
        loaded
    }
}

fn run_pass(engine: &mut Engine, clients: &mut Clients, interrupt: &AtomicBool) {
    let Err(error) = step(engine, clients, interrupt) else { return };
    if !matches!(error, Error::Interrupted) {
        tracing::warn!("a pass failed: {error}");
    }
    let refusal = Refusal::from(error);
    for (_, client) in clients.extract_if(|&id, _| !engine.scheduler.contains(id)) {
        client.tell(News::Finished(Err(refusal.clone())));
    }
}

fn step(engine: &mut Engine, clients: &mut Clients, interrupt: &AtomicBool) -> Result<()> {
    let mut is_abandoned = false;
    let outcome = engine.advance(&mut |id, update| {
        let news = match update {
            Update::Notice(Notice::Choices(choices)) => News::Choices(choices),
            Update::Notice(Notice::Pieces(pieces)) => News::Pieces(pieces),
            Update::Notice(Notice::Embedding(vector)) => News::Embedding(vector),
            Update::Notice(Notice::Event(event)) => {
                // A long prompt's pass takes minutes, which nobody should wait out for clients that
                // are gone. Pictures are one client's, and a pass is everyone's.
                let is_unwanted = match event {
                    Event::Pictures(_) => clients.get(&id).is_some_and(Client::has_left),
                    Event::Prompt(_) => clients.values().all(Client::has_left),
                    _ => false,
                };
                is_abandoned |= is_unwanted && !interrupt.swap(true, Ordering::Relaxed);
                return;
            }
            Update::Finished(report) => News::Finished(report.map_err(Refusal::from)),
        };
        let is_last = matches!(news, News::Finished(_));
        clients.get(&id).inspect(|client| client.tell(news));
        if is_last {
            clients.remove(&id);
        }
    });
    interrupt.fetch_and(!is_abandoned, Ordering::Relaxed);
    outcome
}
