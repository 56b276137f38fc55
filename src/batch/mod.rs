//! Answers a file of prompts, many to a pass, into a file that a later run can continue.

mod input;
mod line;
mod output;

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

pub use input::Input;
pub use output::Output;
use serde::Serialize;

use self::{
    input::{Fields, Line},
    line::{Running, read_question},
};
use crate::{
    backend::DeviceInfo,
    draft::RequestId,
    engine::{Engine, Placement, Profile, Request, Update},
    error::{Error, Result},
    question::{Defaults, Form, Question},
    scheduler::Notice,
    system,
    text::Reply,
};

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    pub answered: usize,
    /// Lines that an earlier run had answered.
    pub skipped: usize,
    pub failed: usize,
    pub prompt_tokens: usize,
    pub reused_prompt_tokens: usize,
    pub generated_tokens: usize,
}

/// Under the names that a single run's report has.
#[derive(Serialize)]
pub struct Totals {
    #[serde(flatten)]
    pub tally: Tally,
    pub device: DeviceInfo,
    pub load_seconds: f64,
    pub first_token_seconds: f64,
    pub total_seconds: f64,
    /// Both are over all the time after loading, since prompts and answers share passes.
    pub prompt_tokens_per_second: f64,
    pub tokens_per_second: f64,
    pub passes: u64,
    pub tokens_per_pass: f64,
    pub peak_vram_bytes: u64,
    pub peak_rss_bytes: u64,
    pub placement: Option<Placement>,
    pub profile: Profile,
}

pub struct Batch<'a> {
    pub engine: &'a mut Engine,
    pub input: Input,
    pub output: Output,
    /// What a line does not set.
    pub usual: &'a Request,
    pub system: Option<&'a str>,
    /// A `prompt` gets no chat template.
    pub is_raw: bool,
    pub hides_thinking: bool,
    /// The fields that have been warned of.
    pub ignored: HashSet<String>,
    pub on_progress: &'a mut dyn FnMut(Tally),
}

impl Batch<'_> {
    pub fn run(mut self) -> Result<Totals> {
        // A budget too small for any line is the run's fault, not a line's.
        self.engine.prepare(1, 1)?;
        let (start, mut tally, mut lines, mut first_token_seconds) =
            (Instant::now(), Tally::default(), HashMap::<_, Running>::new(), 0.0);
        loop {
            self.fill_queue(&mut lines, &mut tally)?;
            if lines.is_empty() {
                break;
            }
            let mut finished = Vec::new();
            let stepped = self.engine.advance(&mut |id, update| match (update, lines.get_mut(&id)) {
                (Update::Finished(report), _) => finished.push((id, report)),
                (Update::Notice(Notice::Pieces(pieces)), Some(running)) => {
                    pieces.iter().for_each(|piece| running.reply.add(piece))
                }
                (Update::Notice(Notice::Choices(choices)), Some(running)) => running.choices.extend(choices),
                _ => (self.on_progress)(tally),
            });
            for (id, report) in finished {
                let running = lines.remove(&id).expect("every job is a line's");
                match report {
                    Ok(mut report) => {
                        if self.hides_thinking {
                            report.hide_thinking();
                        }
                        self.output
                            .write_answer(&running.line, running.answer(&self.engine.model, &report))?;
                        if tally.answered == 0 {
                            first_token_seconds = report.first_token_seconds;
                        }
                        tally.answered += 1;
                        tally.prompt_tokens += report.prompt_ids.len();
                        tally.reused_prompt_tokens += report.reused_prompt_tokens;
                        tally.generated_tokens += report.token_ids.len();
                    }
                    Err(error) => self.fail(&running.line, &error.to_string(), &mut tally)?,
                }
            }
            (self.on_progress)(tally);
            stepped?;
        }
        let engine = self.engine;
        let seconds = start.elapsed().as_secs_f64();
        let counts = engine.runtime().counts();
        Ok(Totals {
            tally,
            device: engine.device().clone(),
            load_seconds: engine.load_seconds,
            first_token_seconds,
            total_seconds: engine.load_seconds + seconds,
            prompt_tokens_per_second: (tally.prompt_tokens - tally.reused_prompt_tokens) as f64 / seconds,
            tokens_per_second: tally.generated_tokens as f64 / seconds,
            passes: counts.passes,
            tokens_per_pass: tally.generated_tokens as f64 / counts.passes.max(1) as f64,
            peak_vram_bytes: engine.runtime().peak_vram_bytes(),
            peak_rss_bytes: system::peak_rss(),
            placement: engine.placement(),
            profile: Profile::of(&counts, engine.runtime().upload()),
        })
    }

    /// Keeps a full pass of lines waiting, so that one can start whenever another ends.
    fn fill_queue(&mut self, lines: &mut HashMap<RequestId, Running>, tally: &mut Tally) -> Result<()> {
        while self.engine.scheduler.count() < 2 * self.engine.scheduler.policy.most_running {
            self.engine.runtime().monitor().check_interrupt()?;
            let Some((line, fields)) = self.input.next_line()? else { break };
            if fields.is_ok() && self.output.has_answer(&line)? {
                tally.skipped += 1;
                continue;
            }
            let submitted = fields.and_then(|fields| self.submit(&line, fields));
            match submitted {
                Ok((id, form)) => {
                    _ = lines.insert(id, Running { line, form, reply: Reply::default(), choices: Vec::new() })
                }
                Err(problem) => {
                    // A line that was interrupted has not failed.
                    self.engine.runtime().monitor().check_interrupt()?;
                    self.fail(&line, &problem, tally)?;
                }
            }
        }
        Ok(())
    }

    fn submit(&mut self, line: &Line, mut fields: Fields) -> Result<(RequestId, Form), String> {
        let model = self.engine.model.clone();
        let defaults = Defaults { model: &model, usual: self.usual, system: self.system, is_trusted: true };
        let has_several = fields.shift_remove("n").is_some_and(|count| !count.is_null() && count != 1);
        let Question { request, form, unsupported } =
            read_question(fields, defaults, self.is_raw || line.is_raw).map_err(|refusal| refusal.message)?;
        for name in unsupported.into_iter().map(|(name, _)| name).chain(has_several.then(|| "n".into())) {
            if self.ignored.insert(name.clone()) {
                tracing::warn!("`{name}`, first on line {}, is not supported and is ignored", line.number);
            }
        }
        let prompt = model.encode_text(&request).and_then(|text| self.engine.add_pictures(&request, text));
        let id = prompt.and_then(|prompt| self.engine.enqueue(&request, prompt));
        Ok((id.map_err(|error: Error| error.to_string())?, form))
    }

    fn fail(&mut self, line: &Line, problem: &str, tally: &mut Tally) -> Result<()> {
        tally.failed += 1;
        self.output.write_error(line, &format!("line {}: {problem}", line.number))
    }
}
