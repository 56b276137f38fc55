//! The engine's thread: takes orders between passes, and sends each client its news.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::Receiver,
    },
    time::Duration,
};

use tokio::sync::{OwnedSemaphorePermit, mpsc::UnboundedSender};

use crate::{
    draft::RequestId,
    engine::{Encoded, Engine, Report, Request, Update},
    error::{Error, Result},
    question::Refusal,
    scheduler::Notice,
    scheduler::{Choice, Event},
    text::Piece,
};

/// An idle engine looks this often for an interrupt.
const IDLE: Duration = Duration::from_millis(100);

pub enum News {
    Choices(Vec<Choice>),
    Pieces(Vec<Piece>),
    Finished(Result<Box<Report>, Refusal>),
}

pub struct Order {
    pub request: Request,
    pub prompt: Encoded,
    /// Closed once the client has left.
    pub sender: UnboundedSender<News>,
    /// An order takes memory until the engine has it, even if its client has left.
    pub _place: Arc<OwnedSemaphorePermit>,
}

type Clients = HashMap<RequestId, UnboundedSender<News>>;

pub fn work(mut engine: Engine, inbox: Receiver<Order>, interrupt: &AtomicBool) -> Result<()> {
    let mut clients = Clients::new();
    while !interrupt.load(Ordering::Relaxed) {
        let awaited = clients.is_empty().then(|| inbox.recv_timeout(IDLE).ok()).flatten();
        let orders = awaited.into_iter().chain(inbox.try_iter()).filter(|order| !order.sender.is_closed());
        for Order { request, prompt, sender, .. } in orders {
            match engine.submit(&request, prompt) {
                Ok(id) => _ = clients.insert(id, sender),
                Err(error) => _ = sender.send(News::Finished(Err(error.into()))),
            }
        }
        clients.extract_if(|_, sender| sender.is_closed()).for_each(|(id, _)| engine.scheduler.cancel(id));
        if clients.is_empty() {
            continue;
        }
        if let Err(error) = step(&mut engine, &mut clients, interrupt) {
            if !matches!(error, Error::Interrupted) {
                tracing::warn!("a pass failed: {error}");
            }
            let refusal = Refusal::from(error);
            for (_, sender) in clients.extract_if(|&id, _| !engine.scheduler.contains(id)) {
                sender.send(News::Finished(Err(refusal.clone()))).ok();
            }
        }
    }
    Err(Error::Interrupted)
}

fn step(engine: &mut Engine, clients: &mut Clients, interrupt: &AtomicBool) -> Result<()> {
    let mut is_abandoned = false;
    let outcome = engine.step(&mut |id, update| {
        let news = match update {
            Update::Notice(Notice::Choices(choices)) => News::Choices(choices),
            Update::Notice(Notice::Pieces(pieces)) => News::Pieces(pieces),
            Update::Notice(Notice::Event(event)) => {
                // A long prompt's pass takes minutes, which nobody should wait out for clients that
                // are gone. Pictures are one client's, and a pass is everyone's.
                let is_unwanted = match event {
                    Event::Pictures(_) => clients.get(&id).is_some_and(UnboundedSender::is_closed),
                    Event::Prompt(_) => clients.values().all(UnboundedSender::is_closed),
                    _ => false,
                };
                is_abandoned |= is_unwanted && !interrupt.swap(true, Ordering::Relaxed);
                return;
            }
            Update::Finished(report) => News::Finished(report.map_err(Refusal::from)),
        };
        let is_last = matches!(news, News::Finished(_));
        clients.get(&id).inspect(|sender| _ = sender.send(news));
        if is_last {
            clients.remove(&id);
        }
    });
    interrupt.fetch_and(!is_abandoned, Ordering::Relaxed);
    outcome
}
