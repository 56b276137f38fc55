//! The pictures in one prompt: where their tokens lie, and what they stand for.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
    sync::LazyLock,
};

use crate::{
    kv::disk::{Digest, digest_of},
    media::RgbImage,
    model::PATCH_FRAMES,
    runtime::{FIRST_PICTURE_HASH, Multimodal},
};

/// Secret, so that no client can make a picture that passes for another's.
static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// An image, or a pair of a video's frames.
#[derive(Clone)]
pub struct Picture {
    /// Scaled already. If there are fewer than a patch holds, the last repeats.
    pub frames: Vec<RgbImage>,
    pub is_video: bool,
    /// In tokens, across and down.
    pub grid: [u32; 2],
    /// Its first token's place in the prompt.
    pub start: u32,
    /// The tower's output, while some of it has not been through the model.
    pub embeddings: Vec<f32>,
}

impl Picture {
    pub fn tokens(&self) -> Range<u32> {
        self.start..self.start + self.grid[0] * self.grid[1]
    }

    pub fn frame(&self, time: u32) -> &RgbImage {
        debug_assert!(time < PATCH_FRAMES);
        &self.frames[(time as usize).min(self.frames.len() - 1)]
    }
}

#[derive(Clone, Default)]
pub struct Pictures {
    /// In the prompt's order.
    pub pictures: Vec<Picture>,
    /// The id that all the tokens of an image have, and that of a video's.
    pub placeholders: [u32; 2],
}

impl Pictures {
    /// Gives each picture's tokens ids that follow from its pixels, so that a prefix is reused
    /// only if its pictures are the same too.
    pub fn hash_placeholders(&self, prompt: &mut [u32]) {
        for picture in &self.pictures {
            let digest = KEY.hash_one((&picture.frames, picture.is_video));
            for index in picture.tokens() {
                prompt[index as usize] = FIRST_PICTURE_HASH | KEY.hash_one((digest, index)) as u32;
            }
        }
    }

    /// Each one's tokens, with a digest that is the same in every process.
    pub fn digests(&self) -> Vec<(Range<u32>, Digest)> {
        self.pictures
            .iter()
            .map(|picture| (picture.tokens(), digest_of(&(&picture.frames, picture.is_video))))
            .collect()
    }

    pub fn restore_placeholders(&self, prompt: &mut [u32]) {
        for picture in &self.pictures {
            let Range { start, end } = picture.tokens();
            prompt[start as usize..end as usize].fill(self.placeholders[usize::from(picture.is_video)]);
        }
    }

    /// The pictures that lack embeddings, and that are not among the first tokens.
    pub fn unseen_after(&mut self, computed: usize) -> Vec<&mut Picture> {
        let pictures = self.pictures.iter_mut();
        pictures
            .filter(|picture| picture.embeddings.is_empty() && picture.tokens().end as usize > computed)
            .collect()
    }

    /// Frees the embeddings of the pictures among the first tokens.
    pub fn forget_before(&mut self, computed: usize) {
        let done = self.pictures.iter_mut().take_while(|picture| picture.tokens().end as usize <= computed);
        done.for_each(|picture| picture.embeddings = Vec::new());
    }
}

impl Multimodal for Pictures {
    /// A picture takes up only as many positions as its longer side has tokens.
    fn position(&self, index: u32) -> [u32; 3] {
        let mut lag = 0;
        for picture in self.pictures.iter().take_while(|picture| picture.start <= index) {
            let [across, down] = picture.grid;
            let offset = index - picture.start;
            let start = picture.start - lag;
            if offset < across * down {
                return [start, start + offset / across, start + offset % across];
            }
            lag += across * down - across.max(down);
        }
        [index - lag; 3]
    }

    fn embedding(&self, index: u32) -> Option<&[f32]> {
        let picture = self.pictures.iter().find(|picture| picture.tokens().contains(&index))?;
        let width = picture.embeddings.len() / picture.tokens().len();
        Some(&picture.embeddings[(index - picture.start) as usize * width..][..width])
    }
}
