//! One answer as it grows: its tokens, its text, and whether it has ended.

use super::{
    encoding::Encoded,
    model::Model,
    report::FinishReason,
    request::{Prompt, Request},
    sampling::{Sampler, keep_best},
};
use crate::{
    error::Result,
    executor::Executor,
    kernels::logits::Summary,
    text::{Ending, Piece, PieceStream, ReplyReader, StopScanner},
};

/// A token that was drawn and the most probable ones, each with its log-probability.
pub struct Choice {
    pub drawn: (u32, f32),
    pub alternatives: Vec<(u32, f32)>,
}

pub struct Answer {
    pub token_ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub text: String,
    pub finish_reason: Option<FinishReason>,
    pub max_tokens: usize,
    pub sampler: Sampler,
    /// Those that the caller asked for and has not heard yet.
    pub choices: Vec<Choice>,
    /// Likewise.
    pub pieces: Option<Vec<Piece>>,
    alternatives: Option<usize>,
    end_tokens: Vec<u32>,
    stream: PieceStream,
    shown_bytes: usize,
}

impl Answer {
    pub fn new(model: &Model, request: &Request, prompt: &Encoded) -> Result<Self> {
        let tokenizer = &model.tokenizer;
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let has_tools = !request.tools().is_empty();
        let format = tokenizer.reply_format(has_tools);
        let mut tags = Vec::new();
        if is_chat {
            tags.extend(format.thinking);
            tags.extend(format.call_tokens.iter().filter(|_| has_tools));
        }
        let context = if is_chat && !prompt.start.is_continued { &[] } else { &prompt.ids[..] };
        let stream = PieceStream {
            decoder: tokenizer.decoder(context, &tags),
            reader: (is_chat && request.parts_reply)
                .then(|| ReplyReader::new(format, prompt.start, request.tools().to_vec())),
            scanner: StopScanner::new(&request.stop),
        };
        let mut end_tokens =
            Vec::from_iter(request.stop.iter().filter_map(|stop| tokenizer.special_token(stop)));
        if !request.ignore_eos {
            end_tokens.extend(&model.end_tokens);
            end_tokens.extend(model.turn_end_tokens.iter().filter(|_| is_chat));
        }
        let max_tokens =
            request.max_tokens.unwrap_or(usize::MAX).min(model.context as usize - prompt.ids.len());
        Ok(Self {
            token_ids: Vec::new(),
            logprobs: Vec::new(),
            text: String::new(),
            finish_reason: (max_tokens == 0).then_some(FinishReason::Length),
            max_tokens,
            sampler: Sampler::new(&request.sampling, &model.sampling, &prompt.ids)?,
            choices: Vec::new(),
            alternatives: request.alternatives,
            pieces: request.parts_reply.then(Vec::new),
            end_tokens,
            stream,
            shown_bytes: 0,
        })
    }

    /// Draws the next token from the last pass's `row`th row of logits.
    pub fn advance(&mut self, executor: &mut Executor, row: usize, summary: &Summary) -> Result<u32> {
        let (token, logit, logits) = if self.sampler.is_plain_greedy() && self.alternatives.unwrap_or(0) == 0
        {
            (summary.best, summary.best_logit, Vec::new())
        } else {
            let logits = executor.logits(row, 0..executor.planner.program.vocabulary())?;
            let token = self.sampler.draw(&logits);
            (token, logits[token as usize], logits)
        };
        if self.end_tokens.contains(&token) {
            return self.finish(FinishReason::Stop).map(|()| token);
        }
        self.sampler.accept(token);
        self.token_ids.push(token);
        self.logprobs.push(summary.logprob(logit));
        if let Some(count) = self.alternatives {
            let mut alternatives = Vec::from_iter((0..).zip(logits.into_iter().map(|l| summary.logprob(l))));
            keep_best(&mut alternatives, count);
            self.choices.push(Choice { drawn: (token, summary.logprob(logit)), alternatives });
        }
        let pieces = self.stream.push(token)?;
        self.add(pieces);
        if self.stream.scanner.has_stopped() {
            self.finish_reason = Some(FinishReason::Stop);
        } else if self.token_ids.len() == self.max_tokens {
            self.finish(FinishReason::Length)?;
        }
        Ok(token)
    }

    fn add(&mut self, pieces: Vec<Piece>) {
        self.text.extend(pieces.iter().map(Piece::text));
        if let Some(unheard) = &mut self.pieces {
            unheard.extend(pieces);
        }
    }

    pub fn finish(&mut self, reason: FinishReason) -> Result<()> {
        if self.finish_reason.is_none() {
            let pieces =
                self.stream.finish(if reason == FinishReason::Stop { Ending::Whole } else { Ending::Cut })?;
            self.add(pieces);
            self.finish_reason =
                Some(if self.stream.scanner.has_stopped() { FinishReason::Stop } else { reason });
        }
        Ok(())
    }

    /// The text since the last call, if there is any.
    pub fn new_text(&mut self) -> Option<&str> {
        let start = std::mem::replace(&mut self.shown_bytes, self.text.len());
        (start < self.text.len()).then(|| &self.text[start..])
    }
}
