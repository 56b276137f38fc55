//! The requests that wait and those that run.

use std::{collections::VecDeque, sync::Arc};

use super::{
    job::{Job, Running},
    prefill::PrefillBudget,
    prompt_cache::PromptCache,
};
use crate::{
    draft::{RequestId, Speculation},
    runtime::{Retention, Runtime},
    vision::Vision,
};

#[derive(Clone, Copy)]
pub struct Policy {
    pub most_running: usize,
    /// Prefixes stay cached after their requests, and not just while others wait.
    pub keeps_prefixes: bool,
    /// Prefill is shared out so that the other answers keep their pace. That costs some throughput.
    pub paces_prefill: bool,
    /// The cache always has room for so many tokens.
    pub least_tokens: u32,
}

impl Policy {
    pub fn retention(&self) -> Retention {
        Retention { least_tokens: self.least_tokens, fills_spare_memory: self.keeps_prefixes }
    }
}

pub struct Scheduler {
    pub runtime: Runtime,
    pub policy: Policy,
    pub speculation: Option<Speculation>,
    pub prompt_cache: Option<PromptCache>,
    pub(super) vision: Option<Arc<Vision>>,
    pub(super) waiting: VecDeque<Job>,
    /// The oldest first.
    pub(super) running: Vec<Running>,
    pub(super) prefill: PrefillBudget,
    /// Something happened that may let a waiting job start.
    pub(super) may_admit: bool,
}

impl Scheduler {
    pub fn new(
        runtime: Runtime,
        policy: Policy,
        speculation: Option<Speculation>,
        vision: Option<Arc<Vision>>,
    ) -> Self {
        Self {
            runtime,
            policy,
            speculation,
            prompt_cache: None,
            vision,
            waiting: VecDeque::new(),
            running: Vec::new(),
            prefill: PrefillBudget::default(),
            may_admit: false,
        }
    }

    pub fn contains(&self, id: RequestId) -> bool {
        self.ids().any(|own| own == id)
    }

    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.running.iter().map(|running| &running.job).chain(&self.waiting).map(|job| job.id)
    }

    /// Those that run and those that wait.
    pub fn count(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    /// When the first pass of any running job began.
    pub fn earliest_start(&self) -> Option<std::time::Instant> {
        self.running.iter().filter_map(|running| Some(running.job.started?.0)).min()
    }

    pub fn submit(&mut self, job: Job) {
        self.waiting.push_back(job);
        self.may_admit = true;
    }

    /// Frees a job's place. Nothing more is heard of it.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|job| job.id != id);
        self.may_admit = true;
        if let Some(place) = self.running.iter().position(|running| running.job.id == id) {
            self.retire(place, true);
        }
        self.tidy();
    }

    /// Takes a job out of the running. What it computed is cached for later ones if it `is_sound`.
    pub(super) fn retire(&mut self, place: usize, is_sound: bool) -> Job {
        if is_sound {
            self.save(place, false);
        }
        let Running { job, sequence, computed, .. } = self.running.remove(place);
        // Those that wait may start as it did, which is cached already, but hardly with its answer.
        if is_sound && self.policy.keeps_prefixes && computed > 0 {
            self.runtime.kv.close_and_keep(sequence, &job.tokens[..computed]);
        } else {
            self.runtime.kv.close(sequence);
        }
        if let Some(speculation) = &mut self.speculation {
            speculation.drafter.forget(job.id);
            speculation.most_nodes = usize::MAX;
        }
        self.may_admit = true;
        self.tidy();
        job
    }

    /// A failure costs only the entry.
    pub(super) fn save(&mut self, place: usize, with_state: bool) {
        let running = &self.running[place];
        if let Some(cache) = self
            .prompt_cache
            .as_ref()
            .filter(|_| running.job.pooler.is_none() && self.runtime.plan().is_some())
            && let Err(error) = cache.save(&mut self.runtime, running, with_state)
        {
            tracing::debug!("the prompt is not cached: {error}");
        }
    }

    fn tidy(&mut self) {
        if !self.policy.keeps_prefixes && self.count() == 0 {
            self.runtime.kv.clear_prefixes();
        }
    }
}
