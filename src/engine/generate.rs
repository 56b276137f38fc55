//! Hands requests to the scheduler, and reports on those that end.

use std::time::Instant;

use super::{
    core::Engine,
    encoding::Encoded,
    model::Model,
    report::{Drafting, Placement, Profile, Report, ToolCall},
    request::{Prompt, Request},
};
use crate::{
    draft::RequestId,
    error::{Error, Result},
    model::unknown_token,
    sampling::Sampler,
    scheduler::{Answer, Event, FinishReason, Job, Notice, Pooler, Rules},
    system,
    text::{PieceStream, Reply, ReplyReader, StopScanner},
};

pub enum Update<'a> {
    Notice(Notice<'a>),
    /// The request is gone.
    Finished(Result<Box<Report>>),
}

impl Engine {
    /// Answers a request, telling `on_event` of the text as it comes.
    pub fn generate(&mut self, request: &Request, mut on_event: impl FnMut(Event)) -> Result<Report> {
        let prompt = self.add_pictures(request, self.model.encode_text(request)?)?;
        self.generate_updates(request, prompt, &mut |update| {
            if let Update::Notice(Notice::Event(event)) = update {
                on_event(event);
            }
        })
    }

    /// With the request's prompt already encoded. It tells of every update before the last.
    pub(crate) fn generate_updates(
        &mut self,
        request: &Request,
        prompt: Encoded,
        on_update: &mut dyn FnMut(Update),
    ) -> Result<Report> {
        let own = self.enqueue(request, prompt)?;
        let mut finished = None;
        loop {
            let mut others = Vec::new();
            let stepped = self.advance(&mut |id, update| match update {
                Update::Finished(report) if id != own => others.push((id, report.map(|report| *report))),
                _ if id != own => {}
                Update::Finished(report) => finished = Some(report),
                other => on_update(other),
            });
            self.unreported.extend(others);
            stepped.inspect_err(|_| self.scheduler.cancel(own))?;
            if let Some(report) = finished {
                return report.map(|report| *report);
            }
        }
    }

    /// Completes what `Model::encode_text` gave, unless it is interrupted.
    pub(crate) fn add_pictures(&self, request: &Request, text: Encoded) -> Result<Encoded> {
        let heed = || self.runtime().monitor().check_interrupt();
        // Ctrl-C ends ffmpeg too, which is no fault of the video's.
        self.model.add_pictures(request, text, &heed).or_else(|error| heed().and(Err(error)))
    }

    /// Queues a request whose prompt has been encoded, with its pictures.
    pub(crate) fn enqueue(&mut self, request: &Request, mut prompt: Encoded) -> Result<RequestId> {
        let vocabulary = self.runtime().planner.program.vocabulary();
        if let Some(&token) = prompt.ids.iter().find(|&&token| token >= vocabulary) {
            return Err(unknown_token(token, vocabulary.into()));
        }
        if let Some((token, _)) = request.logit_bias.iter().find(|(token, _)| *token >= vocabulary) {
            return Err(Error::InvalidInput(format!(
                "`logit_bias` names token {token}, but the model has only {vocabulary}"
            )));
        }
        let id = RequestId(self.submitted);
        let answer = Answer::new(answer_rules(&self.model, request, &mut prompt)?);
        let mut job = Job::new(id, prompt.ids, prompt.pictures, answer);
        let shape = &self.runtime().kv.shape;
        if self.scheduler.policy.keeps_prefixes && shape.is_recurrent() {
            job.turn_snapshot = self.model.kept_by_next_turn(request, job.prompt_tokens);
        }
        if self.scheduler.prompt_cache.is_some() {
            job.picture_digests = job.pictures.digests();
            if shape.is_recurrent() || shape.shortest_window().is_some() {
                job.shared_start = self.model.shared_by_others(request, &job.tokens);
            }
        }
        if request.embeds {
            job.pooler = Some(Pooler::new(self.model.embedder()?.pooling));
        }
        job.add_forced()?;
        self.scheduler.submit(job);
        self.submitted += 1;
        Ok(id)
    }

    /// Runs one pass for all the requests. An error is the engine's, not one request's.
    pub(crate) fn advance(&mut self, listener: &mut dyn FnMut(RequestId, Update)) -> Result<()> {
        let start = Instant::now();
        let is_loading = self.runtime().plan().is_none() && self.runtime().counts().passes == 0;
        let ended = self.scheduler.step(&mut |id, progress| listener(id, Update::Notice(progress)))?;
        if is_loading {
            let starts =
                ended.iter().filter_map(|(_, job)| job.as_ref().ok()?.started.map(|started| started.0));
            let first = starts.chain(self.scheduler.earliest_start()).min();
            self.load_seconds +=
                first.map_or(0.0, |first| first.saturating_duration_since(start).as_secs_f64());
        }
        for (id, job) in ended {
            listener(id, Update::Finished(job.and_then(|job| self.report(job)).map(Box::new)));
        }
        Ok(())
    }

    pub(crate) fn placement(&self) -> Option<Placement> {
        self.runtime().plan().map(|plan| Placement::of(&self.runtime().planner, plan))
    }

    /// Where requests shared passes, each one's figures count all of them.
    fn report(&mut self, mut job: Job) -> Result<Report> {
        let end = Instant::now();
        if self.runtime().plan().is_none() {
            self.prepare(1, 0)?;
        }
        let now = self.runtime().counts();
        let (start, before) = job.started.unwrap_or((end, now));
        let counts = now.since(&before);
        let first_token = job.first_token.unwrap_or(end);
        let per = |count: usize, whole: f64| if count == 0 { 0.0 } else { count as f64 / whole };
        let first_token_seconds = (first_token - start).as_secs_f64();
        let later = job.drawn.saturating_sub(1);
        let of_experts =
            |bytes: u64| (counts.expert_bytes > 0).then(|| bytes as f64 / counts.expert_bytes as f64);
        job.tokens.truncate(job.prompt_tokens);
        job.pictures.restore_placeholders(&mut job.tokens);
        let Reply { thinking, content, calls } = std::mem::take(&mut job.answer.reply);
        let tool_calls = calls.into_iter().enumerate().map(|(index, call)| ToolCall {
            id: format!("call_{}_{index}", job.id.0),
            name: call.name,
            arguments: call.arguments,
        });
        Ok(Report {
            content,
            reasoning_content: Some(thinking).filter(|thinking| !thinking.is_empty()),
            tool_calls: tool_calls.collect(),
            stop_string: job.answer.stop_string(),
            thinking_tokens: job.answer.thinking_tokens,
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
                drafter: self.scheduler.speculation.as_ref().map_or("none", |speculation| speculation.name),
                drafted_tokens: job.drafted,
                accepted_tokens: job.accepted,
            },
            expert_hit_rate: of_experts(counts.expert_vram_bytes + counts.expert_ram_bytes),
            expert_vram_hit_rate: of_experts(counts.expert_vram_bytes),
            peak_vram_bytes: self.runtime().peak_vram_bytes(),
            peak_rss_bytes: system::peak_rss(),
            placement: self.placement().expect("prepared"),
            profile: Profile::of(&counts, self.runtime().upload()),
        })
    }
}

fn answer_rules(model: &Model, request: &Request, prompt: &mut Encoded) -> Result<Rules> {
    let tokenizer = &model.tokenizer;
    let is_chat = matches!(request.prompt, Prompt::Chat(_));
    let has_tools = !request.tools().is_empty();
    let mut format = tokenizer.reply_format(has_tools);
    let mut tags = if is_chat { format.tags(has_tools) } else { Vec::new() };
    if prompt.grammar.is_some() {
        (format, tags) = (format.only_as_written(), model.grammar_tags());
    }
    let context = if is_chat && !prompt.start.is_continued { &[] } else { &prompt.ids[..] };
    let reader = is_chat.then(|| ReplyReader::new(format, prompt.start, request.tools().to_vec()));
    let (reader, follower) = if request.parts_reply { (reader, None) } else { (None, reader) };
    let stream = PieceStream {
        decoder: tokenizer.decoder(context, &tags),
        reader,
        scanner: StopScanner::new(&request.stop),
    };
    let mut end_tokens = Vec::from_iter(request.stop.iter().filter_map(|stop| tokenizer.special_token(stop)));
    if !request.ignore_eos || prompt.grammar.is_some() {
        end_tokens.extend(&model.end_tokens);
        end_tokens.extend(model.turn_end_tokens.iter().filter(|_| is_chat || prompt.grammar.is_some()));
    }
    let max_tokens = request.max_tokens.unwrap_or(usize::MAX).min(model.context as usize - prompt.ids.len());
    let mut sampler = Sampler::new(&request.sampling, &model.sampling, &prompt.ids)?;
    sampler.bias.clone_from(&request.logit_bias);
    Ok(Rules {
        sampler,
        grammar: prompt.grammar.take(),
        stream,
        end_tokens,
        max_tokens,
        alternatives: request.alternatives,
        follower,
    })
}
