//! Sizes, samples and normalizes pictures as transformers' processors for Qwen3.5 do.

use std::path::Path;

use crate::{
    checkpoint::Config,
    error::{Error, Result},
    media::{MAX_PIXELS, Video},
    model::{MERGE, PATCH_FRAMES},
};

const MAX_ASPECT: u32 = 200;
/// Keeps ffmpeg's command line within what Windows allows.
const MAX_FRAMES: u32 = 2048;

pub struct Preprocessor {
    /// A token's side in pixels. Both sides of a picture become multiples of it.
    unit: u32,
    /// Of an image, or of all a video's frames together.
    least_pixels: f64,
    most_pixels: f64,
    /// For each channel and byte.
    pub values: [[f32; 256]; 3],
    frames_per_second: f64,
    frames: [u32; 2],
}

impl Preprocessor {
    /// `kind` is `image` or `video`. A tower from a GGUF file has the processors' configs in its own.
    pub fn read(folder: &Path, tower: &Config, kind: &str, patch_side: u32) -> Result<Self> {
        let config =
            tower.section(&format!("{kind}_processor"))?.map_or_else(|| stored_config(folder, kind), Ok)?;
        for (name, implemented) in [
            ("patch_size", patch_side),
            ("merge_size", MERGE),
            ("temporal_patch_size", PATCH_FRAMES),
            ("resample", 3),
        ] {
            config.only(name, &[implemented.into()])?;
        }
        config.only("do_resize", &[true.into()])?;
        config.only("cap_pixels_per_frame", &[false.into()])?;
        let size = config.section("size")?.unwrap_or_else(|| config.clone());
        // Despite their names, the edges are areas.
        let area = |name, edge| config.get::<u64>(name)?.map_or_else(|| size.require(edge), Ok);
        let least = area("min_pixels", "shortest_edge")?;
        let most = area("max_pixels", "longest_edge")?;
        let frames = [config.size_or("min_frames", 4)?, config.size_or("max_frames", 768)?];
        if least > MAX_PIXELS.min(most) || most == 0 || frames[1] < frames[0].max(2) || frames[1] > MAX_FRAMES
        {
            return Err(config.wrong("the limits on pixels or frames are impossible".into()));
        }
        Ok(Self {
            unit: patch_side * MERGE,
            least_pixels: least as f64,
            most_pixels: most as f64,
            values: values(&config)?,
            frames_per_second: config.get("fps")?.unwrap_or(2.0),
            frames,
        })
    }

    /// The size to which each of so many frames is scaled, with at most `cap` pixels. An image is one frame.
    pub fn size(&self, name: &str, [width, height]: [u32; 2], frames: u32, cap: u64) -> Result<[u32; 2]> {
        if width.max(height) > MAX_ASPECT * width.min(height) {
            return Err(Error::InvalidInput(format!(
                "{name} is {width} x {height}, but one side may be at most {MAX_ASPECT} times the other; crop it"
            )));
        }
        let unit = f64::from(self.unit);
        let mut sides = [width, height].map(f64::from);
        if frames > 1 && width.min(height) < self.unit {
            sides = sides.map(|side| (side * (unit / f64::from(width.min(height)))).floor());
        }
        let frames = f64::from(frames);
        let most = self.most_pixels.min(cap as f64 * frames);
        let least = self.least_pixels.min(most);
        let pixels = frames * sides[0] * sides[1];
        let shrunk = sides.map(|side| (side / (pixels / most).sqrt() / unit).floor().max(1.0));
        let mut units = sides.map(|side| (side / unit).round_ties_even());
        let area = |units: [f64; 2]| units[0] * units[1] * unit * unit;
        if frames * area(units) > most {
            units = shrunk;
        } else if frames * area(units) < least {
            units = sides.map(|side| (side * (least / pixels).sqrt() / unit).ceil());
        }
        // Rounding up, or a side that can shrink no further, can pass transformers' limit but not ours.
        if area(units) > cap as f64 {
            units = shrunk.map(|side| side.min((cap as f64 / unit / unit).floor()));
        }
        Ok(units.map(|units| (units as u32).max(1) * self.unit))
    }

    /// The numbers of the frames to show, spread evenly.
    pub fn sample(&self, video: &Video) -> Vec<u32> {
        let wanted = f64::from(video.frames) / video.frames_per_second * self.frames_per_second;
        let count = (wanted as u32).clamp(self.frames[0], self.frames[1]).clamp(2, video.frames);
        let step = f64::from(video.frames - 1) / f64::from(count - 1);
        (0..count).map(|index| (f64::from(index) * step).round_ties_even() as u32).collect()
    }
}

fn stored_config(folder: &Path, kind: &str) -> Result<Config> {
    let read = |name| Config::read(&folder.join(name));
    let own =
        read(if kind == "video" { "video_preprocessor_config.json" } else { "preprocessor_config.json" })?;
    let config = match read("processor_config.json")?.section(&format!("{kind}_processor"))? {
        Some(config) => config,
        None if own.fields.is_empty() => read("preprocessor_config.json")?,
        None => own,
    };
    if config.fields.is_empty() {
        let problem = "this file is missing, and pictures need it; copy it from the original model";
        return Err(Error::checkpoint(&folder.join("preprocessor_config.json"), problem));
    }
    Ok(config)
}

fn values(config: &Config) -> Result<[[f32; 256]; 3]> {
    let scale = if config.flag("do_rescale", true)? {
        config.get("rescale_factor")?.unwrap_or(1.0 / 255.0)
    } else {
        1.0
    };
    let (mean, deviation): ([f32; 3], [f32; 3]) = match config.flag("do_normalize", true)? {
        true => (config.require("image_mean")?, config.require("image_std")?),
        false => ([0.0; 3], [1.0; 3]),
    };
    Ok([0, 1, 2].map(|channel| {
        std::array::from_fn(|byte| (byte as f32 * scale - mean[channel]) / deviation[channel])
    }))
}
