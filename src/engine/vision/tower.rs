//! Streams the vision tower through memory that the model lends it.

use std::{path::Path, sync::Arc};

use super::{patches::Patches, preprocess::Preprocessor, sight::Picture};
use crate::{
    checkpoint::{Config, FileReader, Tensors},
    error::Result,
    executor::{Budget, Demand, Executor, Logits, Mode, Plan, Planner, Run, Settings, Weights},
    gpu::Commands,
    kernels::attention::PAGE_TOKENS,
    model::{self, MERGE},
};

const TOKEN_PATCHES: u32 = MERGE * MERGE;
/// Small pictures share a sweep up to this size. More would only push more weights out of VRAM.
const SHARED_PATCHES: u32 = 4096;
/// What one sweep can carry under any budget.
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

impl Tower {
    pub fn open(folder: &Path, config: &Config, tensors: &Tensors, main: &Planner) -> Result<Self> {
        let model::Tower { program, table_side, patch_side } =
            model::tower(config, main.program.embedding.cols())?;
        // Each weight is used once, so none is worth keeping.
        let settings = Settings {
            mode: Mode::Stream,
            ram_bytes: Some(0),
            layers_per_batch: None,
            ..main.settings.clone()
        };
        let weights = Arc::new(Weights::find(&program, tensors)?);
        // The model lends all but its commands' own memory.
        let budget =
            Budget { vram_bytes: main.budget.vram_bytes.saturating_sub(Commands::BYTES), ..main.budget };
        let planner = Planner { program: Arc::new(program), weights, settings, budget };
        let preprocessor = |kind| Preprocessor::read(folder, kind, patch_side);
        let preprocessors = [preprocessor("image")?, preprocessor("video")?];
        let mut tower = Self { planner, table_side, patch_side, most_tokens: 0, preprocessors };
        tower.plan(1)?;
        let sizes = Vec::from_iter((2 * PAGE_TOKENS..=MAX_PATCHES).step_by(PAGE_TOKENS as usize));
        let fitting = sizes
            .partition_point(|&patches| tower.plan(patches).is_ok_and(|plan| plan.capacity.rows >= patches));
        tower.most_tokens = sizes[fitting.saturating_sub(1)] / TOKEN_PATCHES;
        Ok(tower)
    }

    fn demand(patches: u32) -> Demand {
        Demand { rows: patches, ..Demand::decoding(patches) }
    }

    fn plan(&self, patches: u32) -> Result<Plan> {
        self.planner.plan(Self::demand(patches), None)
    }

    /// Gives these pictures their embeddings. `progress` hears what share is done.
    pub fn look(
        &self,
        model: &mut Executor,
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
        let mut planner = self.planner.clone();
        planner.budget.vram_bytes = model.planner.budget.vram_bytes.saturating_sub(Commands::BYTES);
        let current = planner.plan(Self::demand(rows), None).ok().filter(|plan| plan.capacity.rows >= rows);
        let mut executor = model.lend(planner, current.map_or_else(|| self.plan(rows), Ok)?)?;
        let table = self.position_table()?;
        let mut done = 0;
        let mut rest = &mut pictures[..];
        while !rest.is_empty() {
            let mut count = 0;
            let mut taken = 0;
            while let Some(more) = rest.get(count).map(room).filter(|more| taken + more <= rows) {
                count = count + 1;
                taken = taken + more;
            }
            let batch;
            (batch, rest) = rest.split_at_mut(count);
            self.sweep(&mut executor, batch, &table, &mut |share| {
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

    fn sweep(
        &self,
        executor: &mut Executor,
        pictures: &mut [&mut Picture],
        table: &[Vec<f32>],
        progress: &mut dyn FnMut(f32),
    ) -> Result<()> {
        let inputs = Vec::from_iter(pictures.iter().map(|picture| {
            let preprocessor = &self.preprocessors[usize::from(picture.is_video)];
            (executor.sequences.open(), Patches::of(picture, preprocessor, table, self.table_side))
        }));
        let tokens = vec![0; inputs.iter().map(|(_, patches)| patches.count()).sum()];
        let runs = inputs.iter().map(|(sequence, patches)| Run {
            hidden: &patches.pixels,
            overlay: Some(patches),
            ..Run::new(*sequence, &tokens[..patches.count()], Logits::None)
        });
        executor.pass(&Vec::from_iter(runs), progress)?;
        let mut first = 0;
        for (picture, (sequence, patches)) in pictures.iter_mut().zip(&inputs) {
            let rows = first..first + patches.count() as u32;
            first = rows.end;
            picture.embeddings = executor.kept_rows(self.planner.program.logits, rows)?;
            executor.sequences.close(*sequence);
        }
        Ok(())
    }
}
