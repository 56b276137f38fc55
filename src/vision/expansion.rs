//! Turns each placeholder in a prompt into its picture's tokens.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
};

use super::{
    pictures::{Picture, Pictures},
    preprocess::Preprocessor,
    tower::Tower,
};
use crate::{
    checkpoint::{Config, Tensors},
    error::{Error, Result},
    media::{Media, RgbImage, Video, resize},
    model::{self, MERGE, PATCH_FRAMES, TOWER_PREFIX},
    plan::Planner,
    text::Tokenizer,
};

/// The model that is shown the pictures.
pub struct TextModel<'a> {
    pub config: &'a Config,
    pub tokenizer: &'a Tokenizer,
    /// Refuses a prompt of so many tokens if it is too long.
    pub check_length: &'a dyn Fn(usize) -> Result<()>,
}

pub struct Vision {
    folder: PathBuf,
    config: Config,
    tensors: Tensors,
    main: Planner,
    max_pixels: u64,
    tower: OnceLock<Tower>,
}

pub fn no_tower() -> Error {
    Error::Unsupported(
        "this model has no vision tower that Sluice can run, so it takes no image or video; use a Qwen3.5 or \
         Qwen3.8-27B that has kept its tower, which for GGUF is an mmproj file beside the model"
            .into(),
    )
}

impl Vision {
    pub fn find(
        folder: &Path,
        config: &Config,
        tensors: &Tensors,
        main: &Planner,
        max_pixels: Option<u64>,
    ) -> Result<Option<Self>> {
        let has_weights = tensors.iter().any(|tensor| tensor.name.starts_with(TOWER_PREFIX));
        Ok(model::tower_config(config)?.filter(|_| has_weights).map(|config| Self {
            folder: folder.to_owned(),
            config,
            tensors: tensors.clone(),
            main: main.clone(),
            max_pixels: max_pixels.unwrap_or(u64::MAX),
            tower: OnceLock::new(),
        }))
    }

    pub fn tower(&self) -> Result<&Tower> {
        if let Some(tower) = self.tower.get() {
            return Ok(tower);
        }
        let tower = Tower::open(&self.folder, &self.config, &self.tensors, &self.main)?;
        Ok(self.tower.get_or_init(|| tower))
    }

    /// The template wrote one placeholder for each of `media`. Each becomes its picture's tokens.
    pub fn expand(
        &self,
        model: &TextModel,
        ids: &[u32],
        media: &[&Media],
        heed: &dyn Fn() -> Result<()>,
    ) -> Result<(Vec<u32>, Pictures)> {
        let id = |name: &str| model.config.require::<u32>(&format!("{name}_token_id"));
        let placeholders = [id("image")?, id("video")?];
        let expected = media.iter().map(|one| &placeholders[usize::from(matches!(one, Media::Video(_)))]);
        if !ids.iter().filter(|id| placeholders.contains(id)).eq(expected) {
            let problem = "it does not give each picture one place; use the model's own template";
            return Err(Error::Template(problem.into()));
        }
        let mut prompt = Expansion {
            vision: self,
            tower: self.tower()?,
            model,
            heed,
            ids: Vec::new(),
            pictures: Pictures { pictures: Vec::new(), placeholders },
        };
        let mut media = media.iter();
        let mut ids = ids.iter().copied().peekable();
        while let Some(token) = ids.next() {
            match placeholders.contains(&token).then(|| media.next()).flatten() {
                None => prompt.ids.push(token),
                Some(Media::Image(still)) => {
                    heed()?;
                    let size = prompt.size(&still.name, still.size()?, 1)?;
                    prompt.add(vec![resize(&still.decode()?, size)], false)?;
                }
                Some(Media::Video(path)) => {
                    // The frames' own marks take the place of those around the whole.
                    let marks = [id("vision_start")?, id("vision_end")?];
                    prompt.ids.pop_if(|last| *last == marks[0] && ids.next_if_eq(&marks[1]).is_some());
                    prompt.add_video(&Video::open(path)?, marks)?;
                }
            }
        }
        Ok((prompt.ids, prompt.pictures))
    }
}

/// A prompt, as it gets its pictures.
struct Expansion<'a> {
    vision: &'a Vision,
    tower: &'a Tower,
    model: &'a TextModel<'a>,
    heed: &'a dyn Fn() -> Result<()>,
    ids: Vec<u32>,
    pictures: Pictures,
}

impl Expansion<'_> {
    fn token_side(&self) -> u32 {
        self.tower.patch_side * MERGE
    }

    fn preprocessor(&self, is_video: bool) -> &Preprocessor {
        &self.tower.preprocessors[usize::from(is_video)]
    }

    fn size(&self, name: &str, original: [u32; 2], frames: u32) -> Result<[u32; 2]> {
        let within = |cap| self.preprocessor(frames > 1).size(name, original, frames, cap);
        let affordable = u64::from(self.tower.most_tokens) * u64::from(self.token_side().pow(2));
        let wanted @ [width, height] = within(self.vision.max_pixels)?;
        if u64::from(width) * u64::from(height) <= affordable {
            return Ok(wanted);
        }
        let fitting @ [across, down] = within(affordable)?;
        tracing::warn!(
            "{name} is scaled down to {across} x {down} pixels, because {width} x {height} would not fit the VRAM budget"
        );
        Ok(fitting)
    }

    fn add(&mut self, frames: Vec<RgbImage>, is_video: bool) -> Result<()> {
        (self.heed)()?;
        let grid = [frames[0].width(), frames[0].height()].map(|side| side / self.token_side());
        let picture =
            Picture { frames, is_video, grid, start: self.ids.len() as u32, embeddings: Vec::new() };
        self.ids.resize(picture.tokens().end as usize, self.pictures.placeholders[usize::from(is_video)]);
        self.pictures.pictures.push(picture);
        (self.model.check_length)(self.ids.len())
    }

    /// Each pair of frames is a picture between `marks`, after its time.
    fn add_video(&mut self, video: &Video, marks: [u32; 2]) -> Result<()> {
        let numbers = self.preprocessor(true).sample(video);
        let mut pairs = numbers.chunks(PATCH_FRAMES as usize).peekable();
        let mut frames = Vec::new();
        let mut size = None;
        video.decode(&numbers, |frame| {
            let count = (numbers.len() as u32).next_multiple_of(PATCH_FRAMES);
            let fixed = size.map_or_else(|| self.size(&video.name, frame.dimensions().into(), count), Ok)?;
            frames.push(resize(&frame, *size.insert(fixed)));
            let Some(pair) = pairs.next_if(|pair| pair.len() == frames.len()) else { return Ok(()) };
            let [first, last] =
                [pair[0], pair[pair.len() - 1]].map(|number| f64::from(number) / video.frames_per_second);
            self.ids.extend(
                self.model.tokenizer.encode_piece(&format!("<{:.1} seconds>", (first + last) / 2.0))?,
            );
            self.ids.push(marks[0]);
            self.add(std::mem::take(&mut frames), true)?;
            self.ids.push(marks[1]);
            Ok(())
        })
    }
}
