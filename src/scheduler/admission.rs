//! Lets waiting jobs start as the cache has room, each from the longest prefix that is cached.

use super::{
    job::{Job, Running},
    queue::Scheduler,
};
use crate::kv::common_length;

/// A shorter shared prefix is not worth waiting a pass for.
const WORTH_SHARING: usize = 16;

impl Scheduler {
    pub(super) fn admit(&mut self) {
        if !std::mem::take(&mut self.may_admit) {
            return;
        }
        let mut place = 0;
        while place < self.waiting.len() && self.running.len() < self.policy.most_running {
            if self.awaits_prefix(place) {
                place += 1;
                self.may_admit = true;
            } else if !self.start(place) {
                break;
            }
        }
    }

    /// Whether a prefix of a prompt is of use only if the prefill pauses at its end.
    fn needs_snapshot(&self, job: &Job) -> bool {
        let shape = &self.runtime.kv.shape;
        shape.is_recurrent()
            || shape.shortest_window().is_some_and(|window| job.prompt_tokens > window as usize)
    }

    /// Whether a running job is about to compute a prefix of this waiting one.
    fn awaits_prefix(&mut self, place: usize) -> bool {
        let tokens = self.waiting[place].reusable_tokens();
        let enough = self.runtime.kv.find(tokens).length + WORTH_SHARING;
        let shared =
            |running: &Running| common_length(&running.job.tokens[..running.job.prompt_tokens], tokens);
        let leaders = self.running.iter().enumerate().map(|(place, running)| (shared(running), place));
        let leaders =
            leaders.filter(|&(shared, place)| shared >= enough && shared > self.running[place].computed);
        let Some((shared, leader)) = leaders.max() else { return false };
        if self.needs_snapshot(&self.running[leader].job) {
            // Each snapshot costs a pass, so many followers settle for the prefix that all share.
            let leader = &mut self.running[leader];
            let coming = leader.shared_snapshot.filter(|&length| length > leader.computed);
            leader.shared_snapshot = Some(shared.min(coming.unwrap_or(usize::MAX)));
        }
        true
    }

    /// Says whether there was room. A job that would run alone always starts.
    fn start(&mut self, place: usize) -> bool {
        let job = &self.waiting[place];
        let seen = self.runtime.kv.find(job.reusable_tokens()).seen;
        let mut sequence = self.runtime.kv.open(job.reusable_tokens(), job.expected_length());
        let has_room = self.running.is_empty()
            || self.runtime.has_room_for(self.running.len() + 1, self.policy.retention());
        let Some(mut job) = has_room.then(|| self.waiting.remove(place)).flatten() else {
            self.runtime.kv.close(sequence);
            return false;
        };
        let is_new = job.started.is_none();
        let mut pauses = Vec::new();
        if let Some(cache) = self.prompt_cache.as_ref().filter(|_| job.pooler.is_none()) {
            pauses = cache.restore(&mut self.runtime, &mut job, &mut sequence, self.policy.retention());
        }
        let computed = self.runtime.kv.get(sequence).length as usize;
        // A prefix that has come twice without being usable will likely come again.
        let shared_snapshot =
            Some(seen).filter(|&seen| seen >= computed + WORTH_SHARING && self.needs_snapshot(&job));
        if is_new {
            job.reused = computed.min(job.prompt_tokens);
        }
        self.running.push(Running { job, sequence, computed, shared_snapshot, pauses });
        true
    }
}
