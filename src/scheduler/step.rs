//! One step: admit, encode pictures, run a pass, and tell of what came of it.

use std::time::Instant;

use super::{
    answer::FinishReason,
    job::{Event, Job, Listener, Notice},
    queue::Scheduler,
};
use crate::{
    draft::RequestId,
    error::{Error, Result},
};

/// A job that is gone, or why it failed.
pub type Ended = (RequestId, Result<Job>);

impl Scheduler {
    /// An error is the engine's, not one job's: those that ran are gone with it, unless it was an
    /// interrupt while pictures were encoded, which harms none.
    pub fn step(&mut self, listener: Listener) -> Result<Vec<Ended>> {
        self.admit();
        let mut ended = Vec::new();
        let outcome = match self.encode_pictures(listener) {
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            encoded => encoded.and_then(|()| self.run_pass(listener)),
        };
        match outcome {
            Ok(()) => {}
            Err(error) if error.is_lack_of_memory() => ended.extend(self.relieve(error)),
            Err(error) => {
                self.abandon_running(matches!(error, Error::Interrupted));
                return Err(error);
            }
        }
        let mut place = 0;
        while let Some(running) = self.running.get_mut(place) {
            emit(&mut running.job, listener);
            if running.job.is_finished() {
                ended.push((running.job.id, conclude(self.retire(place, true), listener)));
            } else if self.runtime.kv.get(running.sequence).is_long
                != self.runtime.kv.shape.is_long(running.job.tokens.len())
            {
                // As in transformers, LongRoPE now turns every token anew.
                let job = self.retire(place, true);
                self.waiting.push_front(job);
            } else {
                place += 1;
            }
        }
        Ok(ended)
    }

    /// Runs the vision tower on the pictures that no reused prefix covers.
    fn encode_pictures(&mut self, listener: Listener) -> Result<()> {
        let Some(vision) = &self.vision else { return Ok(()) };
        for running in self.running.iter_mut().filter(|running| !running.job.is_finished()) {
            let job = &mut running.job;
            let unseen = job.pictures.unseen_after(running.computed);
            if !unseen.is_empty() {
                job.started.get_or_insert_with(|| (Instant::now(), self.runtime.counts()));
                let mut progress = |done| listener(job.id, Notice::Event(Event::Pictures(done)));
                vision.tower()?.encode(&mut self.runtime, unseen, &mut progress)?;
            }
        }
        Ok(())
    }

    /// An interrupted pass has spoiled its recurrent states, but no keys or values before it. After any
    /// other failure nothing in the cache can be trusted.
    fn abandon_running(&mut self, was_interrupted: bool) {
        let is_sound = was_interrupted && !self.runtime.kv.shape.is_recurrent();
        for place in (0..self.running.len()).rev() {
            self.retire(place, is_sound);
        }
        if !was_interrupted {
            self.runtime.kv.clear_prefixes();
        }
    }

    /// The cache cannot grow. The newest job is preempted, to start again later; one that is alone ends.
    fn relieve(&mut self, error: Error) -> Option<Ended> {
        let last = self.running.len().checked_sub(1)?;
        let job = &mut self.running[last].job;
        // Going on from a cached prefix takes a page and a state more than a fresh start does.
        if last > 0 || (job.drawn == 0 && job.reused > 0) {
            let job = self.retire(last, false);
            if last == 0 {
                self.runtime.kv.clear_prefixes();
            }
            self.waiting.push_front(Job { reused: 0, ..job });
            self.may_admit = last == 0;
            return None;
        }
        let failure = match job.drawn {
            0 => error,
            _ => {
                tracing::warn!("the answer ends here, because the cache cannot grow: {error}");
                job.answer.finish(FinishReason::Length).err()?
            }
        };
        Some((self.retire(last, false).id, Err(failure)))
    }
}

fn conclude(mut job: Job, listener: Listener) -> Result<Job> {
    if let Some(pooler) = job.pooler.take() {
        listener(job.id, Notice::Embedding(pooler.finish()?));
    }
    job.answer.failure.take().map_or(Ok(job), Err)
}

fn emit(job: &mut Job, listener: Listener) {
    let answer = &mut job.answer;
    if !answer.choices.is_empty() {
        listener(job.id, Notice::Choices(std::mem::take(&mut answer.choices)));
    }
    if !answer.pieces.is_empty() {
        listener(job.id, Notice::Pieces(std::mem::take(&mut answer.pieces)));
    }
    if let Some(text) = answer.new_text() {
        listener(job.id, Notice::Event(Event::Text(text)));
    }
}
