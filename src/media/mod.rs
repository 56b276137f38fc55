//! Images and videos as people have them, decoded to plain RGB.

mod limits;
mod resize;
mod still;
#[cfg(test)]
mod tests;
mod video;

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use image::RgbImage;
pub use limits::MAX_PIXELS;
pub use resize::resize;
pub use still::Still;
pub use video::Video;

use self::limits::refusal;
use crate::{
    error::{Error, Result},
    size::{MIB, Size},
};

const MAX_FILE_BYTES: u64 = 256 * MIB;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Media {
    Image(Still),
    Video(PathBuf),
}

impl Media {
    /// Reads the file and checks its header.
    pub fn image_file(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(Error::io("read", path))?;
        let name = path.display().to_string();
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(refusal(&name, format_args!("is larger than the limit of {}", Size(MAX_FILE_BYTES))));
        }
        let still = Still { name, bytes: Arc::new(bytes) };
        still.size()?;
        Ok(Self::Image(still))
    }

    /// Checks that the file is there, and that ffmpeg can read it.
    pub fn video_file(path: &Path) -> Result<Self> {
        Video::open(path).map(|_| Self::Video(path.to_owned()))
    }

    /// As chat templates name it.
    pub fn kind(&self) -> &'static str {
        if matches!(self, Self::Image(_)) { "image" } else { "video" }
    }
}
