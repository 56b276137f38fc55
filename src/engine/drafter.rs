//! Finds the drafter that the options ask for, and gives it its share of the budget.

use std::sync::Arc;

use super::{
    model::Model,
    options::{Draft, Options},
};
use crate::{
    backend::{Device, tables::MAX_DRAFT_ROWS},
    checkpoint::{Tensors, hub::Repository},
    draft::{DraftPolicy, Drafter, Neural, Ngram, ROUND_ROWS, Speculation},
    error::{Error, Result},
    model::{self, Weights},
    plan::{Demand, Mode, Planner, Settings},
    runtime::Runtime,
    size::{MIB, Size},
    trace::Monitor,
};

/// An MTP head gets only the first rows of the output head: tokenizers number the common tokens
/// first, and a token that it cannot draft is merely not drafted.
const DRAFT_HEAD_BYTES: u64 = 320 * MIB;
/// A drafter's share holds so many tokens. Beyond them, some of its weights stream.
const DRAFT_CONTEXT: u32 = 2048;

/// A drafter that is chosen and budgeted, but not loaded.
pub struct DraftPlan {
    pub name: &'static str,
    planner: Option<Planner>,
}

impl DraftPlan {
    /// Takes the drafter's share out of `main`'s budget. Unless it may `download`, it asks the hub
    /// for headers only.
    pub fn new(
        model: &Model,
        tensors: &Tensors,
        main: &mut Planner,
        options: &Options,
        download: bool,
    ) -> Result<Self> {
        let plain = |name| Ok(Self { name, planner: None });
        let is_automatic = options.draft == Draft::Auto && options.mtp_from.is_none();
        let least = Demand::decoding(&main.cache, options.context.unwrap_or(512));
        let (name, mut planner) = match &options.draft {
            _ if options.draft_tokens == Some(0) => return plain("none"),
            Draft::None => return plain("none"),
            Draft::Ngram => return plain("ngram"),
            Draft::Model(name) => ("model", small_model(name, model, main, options, download)?),
            Draft::Mtp | Draft::Auto => match mtp_head(model, tensors, main, options, download) {
                Err(Error::Unsupported(_) | Error::Checkpoint { .. }) if is_automatic => {
                    return plain("ngram");
                }
                head => ("mtp", head?),
            },
        };
        let budget = main.machine.vram_bytes;
        let demand = Demand {
            rows: MAX_DRAFT_ROWS,
            logit_rows: ROUND_ROWS,
            draft_rows: MAX_DRAFT_ROWS,
            ..Demand::decoding(&planner.cache, DRAFT_CONTEXT.min(model.context))
        };
        let whole = planner.resident_bytes(&demand);
        // A head that does not fit streams: it is still a small part of a pass. A model must fit.
        let share = if name == "mtp" { whole.min(budget / 5 * 2) } else { whole };
        let needed = main.minimum_bytes(&least);
        let head_minimum = planner.minimum_bytes(&demand);
        if name == "mtp"
            && is_automatic
            && (share < head_minimum
                || needed > budget / 2
                || options.mode == Mode::Resident && needed + share > budget)
        {
            return plain("ngram");
        }
        let share = share.max(head_minimum);
        if share >= budget {
            let purpose = format!("this model and its drafter of {}", Size(share));
            return Err(Error::BudgetTooSmall {
                purpose,
                budget_bytes: budget,
                minimum_bytes: needed + whole,
            });
        }
        main.machine.vram_bytes = budget - share;
        main.machine.drafter_bytes = share;
        planner.machine.vram_bytes = share;
        if main.machine.is_cpu {
            // The drafter runs most often, so it has the first claim on --ram.
            planner.settings.ram_bytes = main.settings.ram_bytes;
            main.settings.ram_bytes =
                main.settings.ram_bytes.map(|cap| cap.saturating_sub(planner.weights.stored_bytes));
        }
        Ok(Self { name, planner: Some(planner) })
    }

    pub fn start(
        self,
        main: &Planner,
        device: &Arc<dyn Device>,
        options: &Options,
    ) -> Result<Option<Speculation>> {
        let name = self.name;
        let drafter: Box<dyn Drafter> = match self.neural(main, device, options)? {
            Some(neural) => Box::new(neural),
            None if name == "ngram" => Box::new(Ngram::default()),
            None => return Ok(None),
        };
        Ok(Some(Speculation::new(
            name,
            drafter,
            options.draft_tokens,
            DraftPolicy::new(device.info().software, main.program.expert_share()),
        )))
    }

    pub(super) fn neural(
        self,
        main: &Planner,
        device: &Arc<dyn Device>,
        options: &Options,
    ) -> Result<Option<Neural>> {
        let Some(planner) = self.planner else { return Ok(None) };
        // Its passes and bytes are no part of the model's figures.
        let runtime = Runtime::new(device, Monitor::new(&options.interrupt), planner)?;
        Ok(Some(Neural::new(runtime, self.name == "mtp", main.program.vocabulary(), options.reuse_prefixes)))
    }
}

fn drafting_planner(program: crate::program::Program, weights: Weights, main: &Planner) -> Planner {
    // Its share is fixed, and the RAM tier is the model's.
    let settings = Settings {
        vram_bytes: Some(0),
        ram_bytes: Some(0),
        upload: main.settings.upload,
        ..Settings::default()
    };
    Planner::new(program, weights, settings, main.machine)
}

/// The revision, the context and the compression are the main model's alone.
fn hub_options(options: &Options) -> Options {
    let Options { offline, cache_dir, progress, interrupt, .. } = options.clone();
    Options { offline, cache_dir, progress, interrupt, ..Options::default() }
}

fn small_model(
    name: &str,
    model: &Model,
    main: &Planner,
    options: &Options,
    download: bool,
) -> Result<Planner> {
    let small =
        Model::locate(name, &Options { text_only: true, draft: Draft::None, ..hub_options(options) })?;
    if let Some(difference) = model.tokenizer.difference_from(&small.tokenizer) {
        return Err(Error::InvalidInput(format!(
            "{name} cannot draft for this model, because its tokenizer differs: {difference}; choose a smaller model of the same family"
        )));
    }
    let tensors = if download { small.download()? } else { Tensors::survey(&small.repository)? };
    let (program, weights) = small.program(&tensors)?;
    Ok(drafting_planner(program, weights, main))
}

fn mtp_head(
    model: &Model,
    tensors: &Tensors,
    main: &Planner,
    options: &Options,
    download: bool,
) -> Result<Planner> {
    let head = main.weights.matrices.last().expect("a program ends with its head");
    let head_rows = (u64::from(head.rows) * DRAFT_HEAD_BYTES / head.tile(0..head.rows).bytes)
        .min(head.rows.into()) as u32;
    // A family that has no head is refused before anything is downloaded for one.
    model::mtp_program(&model.config, &main.program, head_rows, &|_| false)?;
    let mut tensors = tensors.clone();
    let elsewhere = match (&options.mtp_from, &model.companions.mtp_head) {
        (Some(name), _) => {
            let repository = Repository::locate(name, &hub_options(options).hub())?;
            if download {
                repository.download_tensors(model::MTP_PREFIX)?;
            }
            Some(Tensors::survey_part(&repository, model::MTP_PREFIX)?)
        }
        (None, Some(file)) => Some(Tensors::in_gguf(&model.repository, std::slice::from_ref(file))?),
        (None, None) => None,
    };
    let mut config = model.config.clone();
    if let Some(head) = elsewhere {
        // Its norms are stored in its own container's way.
        config.is_gguf = head.is_gguf();
        tensors.replace(model::MTP_PREFIX, head);
    }
    if !tensors.iter().any(|tensor| tensor.name.starts_with(model::MTP_PREFIX)) {
        return Err(Error::Unsupported(format!(
            "{} has no MTP head, which many conversions drop; name the original model with --mtp-from, or use --draft ngram",
            options.mtp_from.as_deref().unwrap_or("this checkpoint")
        )));
    }
    let has = |name: &str| tensors.find(name).is_some();
    let program = model::mtp_program(&config, &main.program, head_rows, &has)?;
    let weights = Weights::find(&program, &tensors)?;
    Ok(drafting_planner(program, weights, main))
}
