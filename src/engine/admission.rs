//! Lets waiting jobs start as the cache has room, each from the longest prefix that is computed.

use super::{
    Engine,
    job::Job,
    prefixes::{common_length, usable_length},
};
use crate::{
    executor::{Demand, SequenceId},
    kernels::attention::PAGE_TOKENS,
};

/// A shorter shared prefix is not worth waiting a pass for.
const WORTH_SHARING: usize = 16;

impl Engine {
    pub(super) fn admit(&mut self) {
        if !std::mem::take(&mut self.jobs.changed) {
            return;
        }
        let mut place = 0;
        while place < self.jobs.waiting.len() && self.jobs.running.len() < self.jobs.most_running {
            if self.awaits_prefix(place) {
                place = place + 1;
                self.jobs.changed = true;
            } else if self.make_room_for(place) {
                let job = self.jobs.waiting.remove(place).expect("in range");
                self.start(job);
            } else {
                break;
            }
        }
    }

    /// The kept or running sequence that gives most of these tokens, and how many.
    fn best_source(&self, tokens: &[u32]) -> Option<(SequenceId, usize)> {
        let is_recurrent = self.executor.planner.program.is_recurrent();
        let sources =
            self.sources().map(|(sequence, held)| (sequence, usable_length(held, tokens, is_recurrent)));
        sources.filter(|source| source.1 > 0).max_by_key(|source| source.1)
    }

    fn sources(&self) -> impl Iterator<Item = (SequenceId, &[u32])> {
        self.jobs
            .prefixes
            .iter()
            .chain(self.jobs.running.iter().map(|job| (job.sequence(), &job.tokens[..job.computed])))
    }

    /// Whether a running job is about to compute a prefix of this waiting one.
    fn awaits_prefix(&mut self, place: usize) -> bool {
        let tokens = &self.jobs.waiting[place].tokens;
        let enough = self.best_source(tokens).map_or(0, |source| source.1) + WORTH_SHARING;
        let shared = |job: &Job| common_length(&job.tokens[..job.prompt_tokens], &tokens[..tokens.len() - 1]);
        let leaders =
            self.jobs.running.iter_mut().filter(|job| shared(job) >= enough && shared(job) > job.computed);
        let Some(leader) = leaders.max_by_key(|job| shared(job)) else { return false };
        if self.executor.planner.program.is_recurrent() {
            // Each snapshot costs a pass, so many followers settle for the prefix that all share.
            let coming = leader.shared_snapshot.filter(|&length| length > leader.computed);
            leader.shared_snapshot = Some(shared(leader).min(coming.unwrap_or(usize::MAX)));
        }
        true
    }

    /// A job that would run alone always starts. Kept prefixes give way to one that would not fit.
    fn make_room_for(&mut self, place: usize) -> bool {
        loop {
            let job = &self.jobs.waiting[place];
            let expected = |job: &Job| {
                self.model
                    .tokens_to_expect(job.tokens.len(), job.answer.max_tokens - job.answer.token_ids.len())
            };
            let reused = self.best_source(&job.tokens).map_or(0, |source| source.1 as u32);
            let growth: Vec<_> = self
                .jobs
                .running
                .iter()
                .map(|job| (job.sequence(), expected(job) - job.computed as u32))
                .collect();
            let (pages, sequences) = self.executor.sequences.units_after(&growth);
            let pages = pages + expected(job).div_ceil(PAGE_TOKENS) - reused / PAGE_TOKENS;
            let rows = growth.len() as u32 + 1;
            let demand = Demand { rows, logit_rows: rows, branch_rows: 0, pages, sequences: sequences + 1 };
            let is_alone = growth.is_empty()
                && self.jobs.prefixes.iter().count() <= usize::from(reused as usize >= WORTH_SHARING);
            if is_alone || self.executor.could_meet(demand) {
                self.executor.expect_tokens((pages * PAGE_TOKENS).max(self.least_tokens));
                return true;
            }
            let source = self.best_source(&job.tokens);
            source.inspect(|source| self.jobs.prefixes.touch(source.0));
            if !self.jobs.prefixes.drop_oldest(&mut self.executor.sequences) {
                return false;
            }
        }
    }

    fn start(&mut self, mut job: Job) {
        let is_recurrent = self.executor.planner.program.is_recurrent();
        let source = self.best_source(&job.tokens);
        job.computed = source.map_or(0, |source| source.1);
        if is_recurrent {
            // A prefix that has come twice without a state at its end will likely come again.
            let seen = self
                .sources()
                .map(|(_, held)| common_length(held, &job.tokens[..job.tokens.len() - 1]))
                .max();
            job.shared_snapshot = seen.filter(|&seen| seen >= job.computed + WORTH_SHARING);
        }
        job.sequence = Some(match source {
            Some((source, length)) => {
                self.jobs.prefixes.touch(source);
                self.executor.sequences.fork(source, length as u32, is_recurrent)
            }
            None => self.executor.sequences.open(),
        });
        if job.started.is_none() {
            job.reused = job.computed;
        }
        self.jobs.running.push(job);
    }
}
