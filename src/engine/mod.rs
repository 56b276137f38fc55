//! The public face: open a model, generate.

mod admission;
mod answer;
mod draft;
mod encoding;
mod generate;
mod identity;
mod job;
mod model;
mod options;
mod perplexity;
mod prefixes;
mod report;
mod request;
mod sampling;
mod scheduler;
#[cfg(test)]
mod tests;
mod vision;

use std::{sync::Arc, time::Instant};

pub use answer::Choice;
pub use draft::{Draft, DraftPlan};
pub use encoding::Encoded;
pub use generate::Event;
pub use job::JobId;
pub use model::Model;
pub use options::Options;
pub use report::{Drafting, FinishReason, Placement, Profile, Report};
pub use request::{Prompt, Request};
pub use sampling::{Sampler, Sampling};
pub use scheduler::{DEFAULT_PARALLEL, Update};

use self::{draft::Speculation, identity::Identity, scheduler::Jobs, vision::Vision};
use crate::{
    error::Result,
    executor::Executor,
    gpu::{Commands, DeviceInfo, Gpu},
    trace::Trace,
    tune::tune_if_new,
};

/// A model, ready to run on one GPU. Its plan, pipelines and buffers serve every request.
pub struct Engine {
    pub(crate) model: Arc<Model>,
    pub(crate) executor: Executor,
    pub(crate) jobs: Jobs,
    speculation: Option<Speculation>,
    /// With `--context`, the cache holds that much from the start.
    least_tokens: u32,
    pub(crate) load_seconds: f64,
}

impl Engine {
    /// Opens a folder or a Hugging Face id, downloading what is missing.
    ///
    /// This reads only headers. The first request loads the weights while it computes.
    pub fn open(model: &str, options: &Options) -> Result<Self> {
        let start = Instant::now();
        let model = Model::locate(model, options)?;
        let mut engine = Self::load(model, &Gpu::open(&options.device_choice())?, options, start)?;
        engine.prepare(1, 1)?;
        Ok(engine)
    }

    /// Plans and allocates nothing yet.
    pub(crate) fn load(mut model: Model, gpu: &Arc<Gpu>, options: &Options, start: Instant) -> Result<Self> {
        // An earlier engine on this device may have left its own.
        gpu.ledger.set_budget(u64::MAX);
        let tensors = model.download()?;
        let mut planner = model.planner(&tensors, gpu, options)?;
        let budget = planner.budget.vram_bytes;
        let draft_plan = DraftPlan::new(&model, &tensors, &mut planner, options, true)?;
        let matrices = planner.weights.matrices.iter().chain(&planner.weights.experts);
        let tuning = Arc::new(tune_if_new(gpu, matrices, budget, &options.interrupt)?);
        let speculation = draft_plan.start(&planner, gpu, &tuning, options)?;
        model.identity = Identity::of(&tensors);
        model.vision = Vision::find(&model, &tensors, &planner, options)?;
        let trace = Arc::new(if options.timeline { Trace::with_timeline() } else { Trace::default() });
        let commands = Commands::new(gpu, trace, options.interrupt.clone())?;
        gpu.ledger.set_budget(budget);
        Ok(Self {
            least_tokens: options.context.unwrap_or(0),
            executor: Executor::new(commands, planner, tuning),
            jobs: Jobs::new(options.reuse_prefixes, options.parallel.unwrap_or(DEFAULT_PARALLEL)),
            speculation,
            model: Arc::new(model),
            load_seconds: start.elapsed().as_secs_f64(),
        })
    }

    /// Plans for a prompt and the start of its answer, so that a budget too small fails at once.
    pub(crate) fn prepare(&mut self, prompt_tokens: usize, max_tokens: usize) -> Result<()> {
        let start = Instant::now();
        let is_first = self.executor.plan().is_none();
        self.executor
            .expect_tokens(self.model.tokens_to_expect(prompt_tokens, max_tokens).max(self.least_tokens));
        let sequence = self.executor.sequences.open();
        let reserved = self.executor.reserve(&[(sequence, prompt_tokens as u32)], 1);
        self.executor.sequences.close(sequence);
        if is_first {
            self.load_seconds += start.elapsed().as_secs_f64();
        }
        reserved.map(drop)
    }

    /// The adapter that does the work.
    pub fn device(&self) -> &DeviceInfo {
        &self.gpu().info
    }

    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.executor.commands.gpu
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Engine").field("device", self.device()).finish_non_exhaustive()
    }
}
