//! Runs many requests at once. Each step is one pass, which every running job shares.

use std::{collections::VecDeque, time::Instant};

use super::{
    Engine,
    answer::{Answer, Choice},
    encoding::Encoded,
    generate::Event,
    job::{Job, JobId},
    prefixes::Prefixes,
    report::{FinishReason, Report},
    request::Request,
};
use crate::{
    error::{Error, Result},
    executor::{Capacity, Logits},
    text::Piece,
};

pub const DEFAULT_PARALLEL: usize = 64;

pub enum Update<'a> {
    Event(Event<'a>),
    /// For a request that asked for alternatives. They come before their text.
    Choices(Vec<Choice>),
    /// For a request that asked for its reply in parts.
    Pieces(Vec<Piece>),
    /// The job is gone.
    Finished(Result<Box<Report>>),
}

pub struct Jobs {
    pub waiting: VecDeque<Job>,
    /// The oldest first.
    pub running: Vec<Job>,
    pub prefixes: Prefixes,
    pub keeps_prefixes: bool,
    pub most_running: usize,
    /// Something happened that may let a waiting job start.
    pub changed: bool,
    next_id: u64,
}

impl Jobs {
    pub fn new(keeps_prefixes: bool, most_running: usize) -> Self {
        let (waiting, running, prefixes) = Default::default();
        Self { waiting, running, prefixes, keeps_prefixes, most_running, changed: false, next_id: 0 }
    }

    pub fn contains(&self, id: JobId) -> bool {
        self.waiting.iter().chain(&self.running).any(|job| job.id == id)
    }

    /// Those that run and those that wait.
    pub fn count(&self) -> usize {
        self.waiting.len() + self.running.len()
    }
}

type Listener<'a> = &'a mut dyn FnMut(JobId, Update);

impl Engine {
    /// Queues a request whose prompt has been encoded, with its pictures.
    pub(crate) fn submit(&mut self, request: &Request, prompt: Encoded) -> Result<JobId> {
        let vocabulary = self.executor.planner.program.vocabulary();
        if let Some(&token) = prompt.ids.iter().find(|&&token| token >= vocabulary) {
            return Err(crate::executor::unknown_token(token, vocabulary.into()));
        }
        let id = JobId(self.jobs.next_id);
        let answer = Answer::new(&self.model, request, &prompt)?;
        let mut job = Job::new(id, prompt, answer);
        if self.jobs.keeps_prefixes && self.executor.planner.program.is_recurrent() {
            job.turn_snapshot = self.model.kept_by_next_turn(request, job.prompt_tokens);
        }
        self.jobs.waiting.push_back(job);
        self.jobs.next_id = id.0 + 1;
        self.jobs.changed = true;
        Ok(id)
    }

    /// Frees a job's place. Nothing more is heard of it.
    pub(crate) fn cancel(&mut self, id: JobId) {
        self.jobs.waiting.retain(|job| job.id != id);
        if let Some(place) = self.jobs.running.iter().position(|job| job.id == id) {
            self.retire(place, true);
        }
    }

    /// Runs one pass. An error is the engine's, not one job's: those that ran are gone with it,
    /// unless it was an interrupt while the pictures were looked at, which harms none.
    pub(crate) fn step(&mut self, listener: Listener) -> Result<()> {
        self.admit();
        let outcome = match self.look_at_pictures(listener) {
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            looked => looked.and_then(|()| self.advance(listener)),
        };
        match outcome {
            Err(error) if error.is_lack_of_memory() => self.relieve(error, listener),
            Err(error) => {
                // A pass that broke off has spoiled recurrent states, but no keys or values before it.
                let is_sound =
                    matches!(error, Error::Interrupted) && !self.executor.planner.program.is_recurrent();
                (0..self.jobs.running.len()).rev().for_each(|place| drop(self.retire(place, is_sound)));
                return Err(error);
            }
            Ok(()) => {}
        }
        let mut place = 0;
        while let Some(job) = self.jobs.running.get_mut(place) {
            let id = job.id;
            if !job.answer.choices.is_empty() {
                listener(id, Update::Choices(std::mem::take(&mut job.answer.choices)));
            }
            if let Some(pieces) = job.answer.pieces.as_mut().filter(|pieces| !pieces.is_empty()) {
                listener(id, Update::Pieces(std::mem::take(pieces)));
            }
            job.answer.new_text().inspect(|text| listener(id, Update::Event(Event::Text(text))));
            if job.answer.finish_reason.is_some() {
                let job = self.retire(place, true);
                listener(id, Update::Finished(self.report(job).map(Box::new)));
            } else {
                place += 1;
            }
        }
        Ok(())
    }

    fn advance(&mut self, listener: Listener) -> Result<()> {
        match (&mut self.jobs.running[..], &mut self.speculation) {
            ([], _) => Ok(()),
            ([job], Some(speculation)) if job.is_decoding() && job.answer.finish_reason.is_none() => {
                let id = job.id;
                speculation.step(&mut self.executor, job, &mut |share| {
                    listener(id, Update::Event(Event::Pass(share)))
                })
            }
            _ => self.shared_pass(listener),
        }
    }

    /// How many tokens each running job gets in the next pass. Those that decode go first.
    fn share_out(&mut self) -> Result<Vec<(usize, usize)>> {
        let running = &self.jobs.running;
        let mut order: Vec<_> =
            (0..running.len()).filter(|&place| running[place].answer.finish_reason.is_none()).collect();
        order.sort_by_key(|&place| !running[place].is_decoding());
        let growth: Vec<_> = order
            .iter()
            .map(|&place| (running[place].sequence(), running[place].pending().len() as u32))
            .collect();
        let start = Instant::now();
        let is_first = self.executor.plan().is_none();
        let Capacity { mut rows, logit_rows, .. } = self.executor.reserve(&growth, order.len() as u32)?;
        self.load_seconds += if is_first { start.elapsed().as_secs_f64() } else { 0.0 };
        let shares = order.into_iter().zip(growth).take(logit_rows as usize).map(|(place, (_, wanted))| {
            let share = wanted.min(rows);
            rows -= share;
            (place, share as usize)
        });
        Ok(shares.filter(|share| share.1 > 0).collect())
    }

    /// Runs the vision tower on the pictures that no reused prefix covers.
    fn look_at_pictures(&mut self, listener: Listener) -> Result<()> {
        let Some(vision) = &self.model.vision else { return Ok(()) };
        for job in self.jobs.running.iter_mut().filter(|job| job.answer.finish_reason.is_none()) {
            let unseen = job.sight.unseen_after(job.computed);
            if !unseen.is_empty() {
                job.started.get_or_insert_with(|| (Instant::now(), self.executor.commands.trace.counts()));
                let mut progress = |done| listener(job.id, Update::Event(Event::Pictures(done)));
                vision.tower()?.look(&mut self.executor, unseen, &mut progress)?;
            }
        }
        Ok(())
    }

    fn shared_pass(&mut self, listener: Listener) -> Result<()> {
        let shares = self.share_out()?;
        if shares.is_empty() {
            return Ok(());
        }
        let Self { executor, jobs, speculation, .. } = self;
        for &(place, _) in &shares {
            jobs.running[place]
                .started
                .get_or_insert_with(|| (Instant::now(), executor.commands.trace.counts()));
        }
        let members = || shares.iter().map(|&(place, share)| (&jobs.running[place], share));
        let runs = members().map(|(job, share)| {
            let logits = if job.computed + share == job.tokens.len() { Logits::Last } else { Logits::None };
            job.run(&job.tokens[job.computed..][..share], logits)
        });
        let summaries = executor.pass(&Vec::from_iter(runs), &mut |done| {
            for (job, share) in members() {
                let prompt_done = (job.computed as f32 + done * share as f32) / job.tokens.len() as f32;
                listener(
                    job.id,
                    Update::Event(if job.drawn > 0 { Event::Pass(done) } else { Event::Prompt(prompt_done) }),
                );
            }
        })?;

        let is_alone = jobs.running.len() == 1;
        let mut row = 0;
        for &(place, share) in &shares {
            let job = &mut jobs.running[place];
            job.computed = job.computed + share;
            job.passes = job.passes + usize::from(job.drawn > 0);
            job.sight.forget_before(job.computed);
            if job.snapshots().any(|length| length == job.computed) {
                let snapshot = executor.sequences.fork(job.sequence(), job.computed as u32, true);
                jobs.prefixes.keep(&mut executor.sequences, snapshot, &job.tokens[..job.computed], true);
            }
            if let Some(speculation) = speculation.as_mut().filter(|_| is_alone) {
                speculation.observe(executor, job, &Vec::from_iter(0..share as u32))?;
            }
            if job.computed == job.tokens.len() {
                job.draw(executor, row, &summaries)?;
                row += 1;
            }
        }
        Ok(())
    }

    /// The cache cannot grow. Kept prefixes go first; then the newest job waits to start again; a
    /// job that is alone ends.
    fn relieve(&mut self, error: Error, listener: Listener) {
        self.executor.expect_tokens(self.least_tokens);
        if self.jobs.prefixes.drop_oldest(&mut self.executor.sequences) {
            return;
        }
        let last = self.jobs.running.len() - 1;
        // A prefix that is reused can leave gaps among the pages, which a fresh start does not.
        if last > 0 || (self.jobs.running[0].drawn == 0 && self.jobs.running[0].reused > 0) {
            let job = self.retire(last, false);
            self.jobs.waiting.push_front(Job { reused: 0, ..job });
            self.jobs.changed = last == 0;
        } else if self.jobs.running[0].drawn > 0 {
            tracing::warn!("the answer ends here, because the cache cannot grow: {error}");
            if let Err(error) = self.jobs.running[0].answer.finish(FinishReason::Length) {
                listener(self.retire(0, false).id, Update::Finished(Err(error)));
            }
        } else {
            listener(self.retire(0, false).id, Update::Finished(Err(error)));
        }
    }

    /// Takes a job out of the running. Its sequence is kept for later requests if it `is_sound`.
    fn retire(&mut self, place: usize, is_sound: bool) -> Job {
        let mut job = self.jobs.running.remove(place);
        let sequences = &mut self.executor.sequences;
        let sequence = job.sequence.take().expect("it was running");
        let is_recurrent = self.executor.planner.program.is_recurrent();
        // Those that wait may start as it did, but hardly with all of its answer.
        let is_wanted = self.jobs.keeps_prefixes || !(is_recurrent || self.jobs.waiting.is_empty());
        if is_sound && is_wanted && job.computed > 0 {
            self.jobs.prefixes.keep(sequences, sequence, &job.tokens[..job.computed], is_recurrent);
        } else {
            sequences.close(sequence);
        }
        self.jobs.changed = true;
        while !self.jobs.keeps_prefixes && self.jobs.count() == 0 && self.jobs.prefixes.drop_oldest(sequences)
        {
        }
        job
    }
}
