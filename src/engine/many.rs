//! Many requests at once, for programs.

use super::{core::Engine, generate::Update, report::Report, request::Request};
use crate::{
    draft::RequestId,
    error::Result,
    scheduler::{Event, Notice},
};

impl Engine {
    /// Queues a request, for [`step`](Self::step) to work on.
    pub fn submit(&mut self, request: &Request) -> Result<RequestId> {
        let prompt = self.add_pictures(request, self.model.encode_text(request)?)?;
        self.enqueue(request, prompt)
    }

    /// Runs one pass over the weights, which the queued requests share, and gives those that have ended.
    ///
    /// An error is the engine's, and [`pending`](Self::pending) tells which requests have outlived it.
    pub fn step(
        &mut self,
        mut on_event: impl FnMut(RequestId, Event),
    ) -> Result<Vec<(RequestId, Result<Report>)>> {
        let mut ended = Vec::new();
        let outcome = match self.scheduler.count() {
            0 => Ok(()),
            _ => self.advance(&mut |id, update| match update {
                Update::Notice(Notice::Event(event)) => on_event(id, event),
                Update::Notice(_) => {}
                Update::Finished(report) => ended.push((id, report.map(|report| *report))),
            }),
        };
        self.unreported.extend(ended);
        outcome.map(|()| std::mem::take(&mut self.unreported))
    }

    /// Drops a request, and nothing more is heard of it. The others go on.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
        self.unreported.retain(|(own, _)| *own != id);
    }

    /// The requests that were submitted, and that [`step`](Self::step) has not given back yet.
    pub fn pending(&self) -> Vec<RequestId> {
        self.scheduler.ids().chain(self.unreported.iter().map(|(id, _)| *id)).collect()
    }
}
