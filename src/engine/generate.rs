//! Answers one request, and reports on a finished one.

use std::time::Instant;

use super::{
    Engine,
    encoding::Encoded,
    job::Job,
    report::{Drafting, FinishReason, Placement, Profile, Report},
    request::Request,
    scheduler::Update,
};
use crate::{error::Result, system};

/// What a caller hears while an answer is computed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// More of the answer. It never ends inside a character or a possible stop string.
    Text(&'a str),
    /// The share of the images and video frames that has been through the vision tower, from 0 to 1.
    Pictures(f32),
    /// The share of the prompt that is computed, from 0 to 1.
    Prompt(f32),
    /// The share of a decoding pass that is done, from 0 to 1.
    Pass(f32),
}

impl Engine {
    /// Answers a request, telling `on_event` of the text as it comes.
    pub fn generate(&mut self, request: &Request, mut on_event: impl FnMut(Event)) -> Result<Report> {
        let prompt = self.add_pictures(request, self.model.encode_text(request)?)?;
        self.generate_after(request, prompt, &mut on_event)
    }

    /// With the request's prompt already encoded.
    pub(crate) fn generate_after(
        &mut self,
        request: &Request,
        prompt: Encoded,
        on_event: &mut dyn FnMut(Event),
    ) -> Result<Report> {
        self.generate_updates(request, prompt, &mut |update| {
            if let Update::Event(event) = update {
                on_event(event);
            }
        })
    }

    /// Likewise, but tells of every update before the last.
    pub(crate) fn generate_updates(
        &mut self,
        request: &Request,
        prompt: Encoded,
        on_update: &mut dyn FnMut(Update),
    ) -> Result<Report> {
        let own = self.submit(request, prompt)?;
        let mut finished = None;
        loop {
            let stepped = self.step(&mut |id, update| match update {
                _ if id != own => {}
                Update::Finished(report) => finished = Some(report),
                other => on_update(other),
            });
            stepped.inspect_err(|_| self.cancel(own))?;
            if let Some(report) = finished {
                return report.map(|report| *report);
            }
        }
    }

    pub(crate) fn placement(&self) -> Option<Placement> {
        self.executor.plan().map(|plan| Placement::of(&self.executor.planner, plan))
    }

    /// Where requests shared passes, each one's figures count all of them.
    pub(super) fn report(&mut self, mut job: Job) -> Result<Report> {
        let end = Instant::now();
        if self.executor.plan().is_none() {
            self.prepare(1, 0)?;
        }
        self.executor.commands.collect_timings()?;
        let now = self.executor.commands.trace.counts();
        let (start, before) = job.started.unwrap_or((end, now));
        let counts = now.since(&before);
        let first_token = job.first_token.unwrap_or(end);
        let per = |count: usize, whole: f64| if count == 0 { 0.0 } else { count as f64 / whole };
        let first_token_seconds = (first_token - start).as_secs_f64();
        let later = job.drawn.saturating_sub(1);
        let of_experts =
            |bytes: u64| (counts.expert_bytes > 0).then(|| bytes as f64 / counts.expert_bytes as f64);
        job.tokens.truncate(job.prompt_tokens);
        job.sight.reveal(&mut job.tokens);
        Ok(Report {
            text: job.answer.text,
            finish_reason: job.answer.finish_reason.unwrap_or(FinishReason::Length),
            prompt_ids: job.tokens,
            token_ids: job.answer.token_ids,
            logprobs: job.answer.logprobs,
            device: self.device().clone(),
            load_seconds: self.load_seconds,
            first_token_seconds,
            total_seconds: self.load_seconds + (end - start).as_secs_f64(),
            reused_prompt_tokens: job.reused,
            prompt_tokens_per_second: per(
                job.first_token.map_or(0, |_| job.prompt_tokens - job.reused),
                first_token_seconds,
            ),
            tokens_per_second: per(later, (end - first_token).as_secs_f64()),
            passes: counts.passes,
            tokens_per_pass: per(later, job.passes as f64),
            acceptance_rate: per(job.accepted, job.drafted as f64),
            draft: Drafting {
                drafter: self.speculation.as_ref().map_or("none", |speculation| speculation.name),
                drafted_tokens: job.drafted,
                accepted_tokens: job.accepted,
            },
            expert_hit_rate: of_experts(counts.expert_vram_bytes + counts.expert_ram_bytes),
            expert_vram_hit_rate: of_experts(counts.expert_vram_bytes),
            peak_vram_bytes: self.gpu().ledger.peak_bytes(),
            peak_rss_bytes: system::peak_rss(),
            placement: self.placement().expect("prepared"),
            profile: Profile::of(&counts, self.executor.upload()),
        })
    }
}
