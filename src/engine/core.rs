//! Opens a model on a device.

use std::{sync::Arc, time::Instant};

use super::{drafter::DraftPlan, identity::Identity, model::Model, options::Options, report::Report};
use crate::{
    backend::{self, Device, DeviceInfo},
    checkpoint::{Source, Tensors},
    draft::RequestId,
    error::Result,
    kv::disk::{Digest, Folder, digest_of},
    model::Adapter,
    plan::Planner,
    runtime::{PassSize, Runtime},
    scheduler::{Policy, PromptCache, Scheduler},
    trace::{Monitor, Trace},
    tune::tune_if_new,
    vision::Vision,
};

pub const DEFAULT_PARALLEL: usize = 64;

/// A model, ready to run on one device. Its plan, pipelines and buffers serve every request.
pub struct Engine {
    pub(crate) model: Arc<Model>,
    pub(crate) scheduler: Scheduler,
    pub(crate) load_seconds: f64,
    pub(super) submitted: u64,
    /// Requests that have ended, until `step` gives them out.
    pub(super) unreported: Vec<(RequestId, Result<Report>)>,
}

impl Engine {
    /// Opens a folder, a GGUF file or a Hugging Face id (with `:QUANT` for GGUF), downloading what is missing.
    ///
    /// This reads only headers. The first request loads the weights while it computes.
    pub fn open(model: &str, options: &Options) -> Result<Self> {
        let start = Instant::now();
        let model = Model::locate(model, options)?;
        let mut engine = Self::load(model, &backend::open(&options.device_choice())?, options, start)?;
        engine.prepare(1, 1)?;
        Ok(engine)
    }

    /// Plans and allocates nothing yet.
    pub(crate) fn load(
        mut model: Model,
        device: &Arc<dyn Device>,
        options: &Options,
        start: Instant,
    ) -> Result<Self> {
        // An earlier engine on this device may have left its own.
        device.ledger().set_budget(u64::MAX);
        let mut tensors = model.download()?;
        let mut planner = model.planner(&tensors, &**device, options)?;
        let budget = planner.machine.vram_bytes;
        let draft_plan = DraftPlan::new(&model, &tensors, &mut planner, options, true)?;
        let matrices = planner.weights.matrices.iter().chain(&planner.weights.experts);
        tune_if_new(&**device, matrices, budget, &options.interrupt)?;
        let helper = model.recruit_helper(&mut planner, device, options, true)?;
        let speculation = draft_plan.start(&planner, device, options)?;
        let adapter_tensors = model.adapter.as_ref().map_or(&[][..], Adapter::tensors);
        model.identity = Identity::of(tensors.iter()).and(Identity::of(adapter_tensors.iter()));
        tensors.add(model.companions.tower_tensors(&model.repository)?)?;
        model.vision =
            Vision::find(model.repository.folder(), &model.config, &tensors, &planner, options.max_pixels)?
                .map(Arc::new);
        let prompt_cache = options.prompt_cache.as_ref().map(|(folder, most_bytes)| {
            let model = cache_key(&model, &tensors, &planner, options)?;
            Ok(PromptCache { folder: Folder::open(folder, *most_bytes)?, model })
        });
        let prompt_cache = prompt_cache.map_or(Ok(None), |cache: Result<_>| cache.map(Some))?;
        let trace = Arc::new(if options.timeline { Trace::with_timeline() } else { Trace::default() });
        let mut runtime =
            Runtime::new(device, Monitor { trace, interrupt: options.interrupt.clone() }, planner)?;
        if let Some(cpu) = helper {
            runtime = runtime.with_helper(cpu)?;
        }
        device.ledger().set_budget(budget);
        let policy = Policy {
            most_running: options.parallel.unwrap_or(DEFAULT_PARALLEL),
            keeps_prefixes: options.reuse_prefixes,
            paces_prefill: options.paces_prefill,
            least_tokens: options.context.unwrap_or(0),
        };
        let mut scheduler = Scheduler::new(runtime, policy, speculation, model.vision.clone());
        scheduler.prompt_cache = prompt_cache;
        Ok(Self {
            scheduler,
            model: Arc::new(model),
            load_seconds: start.elapsed().as_secs_f64(),
            submitted: 0,
            unreported: Vec::new(),
        })
    }

    /// Plans for a prompt and the start of its answer, so that a budget too small fails at once.
    pub(crate) fn prepare(&mut self, prompt_tokens: usize, max_tokens: usize) -> Result<()> {
        let start = Instant::now();
        let Scheduler { runtime, policy, .. } = &mut self.scheduler;
        let is_first = runtime.plan().is_none();
        let sequence = runtime.kv.open(&[], self.model.tokens_to_expect(prompt_tokens, max_tokens));
        let reserved = runtime.reserve(&[], PassSize::new(prompt_tokens, 1), policy.retention()).map(drop);
        runtime.kv.close(sequence);
        if is_first {
            self.load_seconds += start.elapsed().as_secs_f64();
        }
        reserved
    }

    /// The adapter that does the work.
    pub fn device(&self) -> &DeviceInfo {
        self.runtime().device.info()
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.scheduler.runtime
    }
}

/// All that decides the keys and values of some tokens. The weights' digest only samples them, so each file's
/// length and time count too.
fn cache_key(model: &Model, tensors: &Tensors, planner: &Planner, options: &Options) -> Result<Digest> {
    let adapter = model.adapter.as_ref();
    let all = tensors.iter().chain(adapter.map_or(&[][..], Adapter::tensors));
    let files =
        std::collections::BTreeSet::from_iter(all.filter_map(
            |tensor| match &**tensor.span.source.stored() {
                Source::File { path, bytes, modified } => Some((path.file_name(), bytes, modified)),
                _ => None,
            },
        ));
    let configs = (&model.config.fields, adapter.map(Adapter::settings));
    let arithmetic = format!("{:?} {:?} {:?}", options.precision, options.cache_type, planner.cache.pools);
    Ok(digest_of(&(env!("CARGO_PKG_VERSION"), model.identity.digest()?, files, configs, arithmetic)))
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Engine").field("device", self.device()).finish_non_exhaustive()
    }
}
