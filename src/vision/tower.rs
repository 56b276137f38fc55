//! Streams the vision tower through memory that the model gives up for the while.

use std::path::Path;

use super::{patches::Patches, pictures::Picture, preprocess::Preprocessor};
use crate::{
    backend::tables::PAGE_TOKENS,
    checkpoint::{Config, FileReader, Tensors},
    error::{Error, Result},
    model::{self, MERGE, Weights},
    plan::{Demand, Mode, Plan, Planner, Settings},
    runtime::{Forward, Logits, Run, Runtime},
};

const TOKEN_PATCHES: u32 = MERGE * MERGE;
/// Small pictures share a pass up to this size. More would only push more weights out of VRAM.
const SHARED_PATCHES: u32 = 4096;
/// What one pass can carry under any budget.
const MAX_PATCHES: u32 = 1 << 16;

pub struct Tower {
    planner: Planner,
    table_side: u32,
    pub patch_side: u32,
    /// Of the largest picture that the budget holds.
    pub most_tokens: u32,
    /// For images and for videos.
    pub preprocessors: [Preprocessor; 2],
}

/// The model can give up all but its back end's own memory.
fn budget_beside(main: &Planner) -> u64 {
    main.machine.vram_bytes.saturating_sub(main.machine.backend_bytes)
}

impl Tower {
    pub fn open(folder: &Path, config: &Config, tensors: &Tensors, main: &Planner) -> Result<Self> {
        let model::Tower { program, table_side, patch_side } =
            model::tower(config, main.program.embedding.cols())?;
        // Each weight is used once, so none is worth keeping.
        let settings = Settings {
            mode: Mode::Stream,
            ram_bytes: Some(0),
            layers_per_batch: None,
            cache_type: Default::default(),
            ..main.settings.clone()
        };
        let weights = Weights::find(&program, tensors)?;
        let planner = Planner::new(program, weights, settings, main.machine).with_vram(budget_beside(main));
        let preprocessor = |kind| Preprocessor::read(folder, config, kind, patch_side);
        let preprocessors = [preprocessor("image")?, preprocessor("video")?];
        let mut tower = Self { planner, table_side, patch_side, most_tokens: 0, preprocessors };
        tower.plan(1)?;
        let sizes = Vec::from_iter((2 * PAGE_TOKENS..=MAX_PATCHES).step_by(PAGE_TOKENS as usize));
        let fitting = sizes
            .partition_point(|&patches| tower.plan(patches).is_ok_and(|plan| plan.capacity.rows >= patches));
        tower.most_tokens = sizes[fitting.saturating_sub(1)] / TOKEN_PATCHES;
        Ok(tower)
    }

    fn demand(&self, patches: u32) -> Demand {
        Demand { rows: patches, ..Demand::decoding(&self.planner.cache, patches) }
    }

    fn plan(&self, patches: u32) -> Result<Plan> {
        self.planner.plan(&self.demand(patches), None)
    }

    /// Gives these pictures their embeddings. `progress` hears what share is done.
    pub fn encode(
        &self,
        model: &mut Runtime,
        mut pictures: Vec<&mut Picture>,
        progress: &mut dyn FnMut(f32),
    ) -> Result<()> {
        let room = |picture: &&mut Picture| {
            (picture.tokens().len() as u32 * TOKEN_PATCHES).next_multiple_of(PAGE_TOKENS)
        };
        let total: u32 = pictures.iter().map(room).sum();
        let shared = total.min(SHARED_PATCHES).min(self.most_tokens * TOKEN_PATCHES);
        let rows = pictures.iter().map(room).fold(shared, u32::max);
        // The model's budget may have moved since the pictures were sized.
        let planner = self.planner.with_vram(budget_beside(&model.planner));
        let plan = match planner.plan(&self.demand(rows), None) {
            Ok(plan) if plan.capacity.rows >= rows => plan,
            _ => {
                let needed_bytes = self.plan(rows)?.vram_bytes;
                return Err(Error::BudgetTooSmall {
                    purpose: "a picture of this size".into(),
                    budget_bytes: model.planner.machine.vram_bytes,
                    minimum_bytes: needed_bytes
                        + planner.machine.backend_bytes
                        + planner.machine.drafter_bytes,
                });
            }
        };
        let mut runtime = model.make_room_for(planner, plan.vram_bytes)?;
        let mut forward = runtime.load(plan)?;
        let table = self.position_table()?;
        let mut done = 0;
        let mut rest = &mut pictures[..];
        while !rest.is_empty() {
            let mut count = 0;
            let mut taken = 0;
            while let Some(more) = rest.get(count).map(room).filter(|more| taken + more <= rows) {
                count += 1;
                taken += more;
            }
            let batch;
            (batch, rest) = rest.split_at_mut(count);
            self.pass(&mut forward, batch, &table, &mut |share| {
                progress((done as f32 + share * taken as f32) / total as f32)
            })?;
            done += taken;
        }
        Ok(())
    }

    fn position_table(&self) -> Result<Vec<Vec<f32>>> {
        let mut files = FileReader::default();
        let row = |point| {
            let mut values = Vec::new();
            self.planner.weights.embed(point, &mut files, &mut values).map(|()| values)
        };
        (0..self.table_side * self.table_side).map(row).collect()
    }

    fn pass(
        &self,
        forward: &mut Forward,
        pictures: &mut [&mut Picture],
        table: &[Vec<f32>],
        progress: &mut dyn FnMut(f32),
    ) -> Result<()> {
        let inputs = Vec::from_iter(pictures.iter().map(|picture| {
            let preprocessor = &self.preprocessors[usize::from(picture.is_video)];
            (forward.kv.open(&[], 0), Patches::of(picture, preprocessor, table, self.table_side))
        }));
        let tokens = vec![0; inputs.iter().map(|(_, patches)| patches.count()).sum()];
        let runs = inputs.iter().map(|(sequence, patches)| Run {
            extra_input: &patches.pixels,
            hidden_rows: patches.count(),
            multimodal: Some(patches),
            ..Run::new(*sequence, &tokens[..patches.count()], Logits::None)
        });
        let outputs = forward.pass(&Vec::from_iter(runs), progress)?;
        for ((picture, (sequence, _)), output) in pictures.iter_mut().zip(&inputs).zip(outputs) {
            picture.embeddings = output.hidden;
            forward.kv.close(*sequence);
        }
        Ok(())
    }
}
