//! PNG, JPEG and WebP files.

use std::{io::Cursor, sync::Arc};

use image::{
    DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage, Rgba, metadata::Orientation,
};

use super::limits::{MAX_PIXELS, refusal};
use crate::error::{Error, Result};

/// An image file's bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct Still {
    /// What messages call it.
    pub name: String,
    pub bytes: Arc<Vec<u8>>,
}

impl std::fmt::Debug for Still {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} ({} bytes)", self.name, self.bytes.len())
    }
}

impl Still {
    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        refusal(&self.name, format_args!("is damaged ({cause}); save or download it again"))
    }

    fn decoder(&self) -> Result<(impl ImageDecoder, Orientation)> {
        let format = image::guess_format(&self.bytes).ok().filter(ImageFormat::reading_enabled);
        let format =
            format.ok_or_else(|| refusal(&self.name, "is no PNG, JPEG or WebP image; convert it to one"))?;
        let reader = ImageReader::with_format(Cursor::new(&self.bytes[..]), format);
        let mut decoder = reader.into_decoder().map_err(|cause| self.damaged(cause))?;
        let (width, height) = decoder.dimensions();
        if u64::from(width) * u64::from(height) > MAX_PIXELS {
            let problem =
                format!("has {width} x {height} pixels, more than the limit of {MAX_PIXELS}; scale it down");
            return Err(refusal(&self.name, problem));
        }
        if format == ImageFormat::Jpeg && !is_whole_jpeg(&self.bytes) {
            return Err(self.damaged("it ends too early"));
        }
        // Broken metadata is no reason to refuse a picture.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        Ok((decoder, orientation))
    }

    /// The width and height of the upright picture, from its header.
    pub fn size(&self) -> Result<[u32; 2]> {
        use Orientation::*;
        let (decoder, orientation) = self.decoder()?;
        let (width, height) = decoder.dimensions();
        let is_turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if is_turned { [height, width] } else { [width, height] })
    }

    /// Upright, and on white where it is transparent, as transformers has it.
    pub fn decode(&self) -> Result<RgbImage> {
        let (decoder, orientation) = self.decoder()?;
        let mut picture = DynamicImage::from_decoder(decoder).map_err(|cause| self.damaged(cause))?;
        picture.apply_orientation(orientation);
        if !picture.color().has_alpha() {
            return Ok(picture.into_rgb8());
        }
        let picture = picture.into_rgba8();
        Ok(RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
            let Rgba([colour @ .., alpha]) = *picture.get_pixel(x, y);
            Rgb(colour.map(|value| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8))
        }))
    }
}

/// The decoder paints what a cut file lacks grey, and says nothing. Thumbnails in the header have
/// end marks of their own, so the search starts at the first scan.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const SCAN: u8 = 0xda;
    let mut rest = &bytes[2..];
    loop {
        rest = match rest {
            [0xff, SCAN, scans @ ..] => return scans.windows(2).any(|mark| mark == [0xff, 0xd9]),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, padded @ ..] => padded,
            [] => return false,
        };
    }
}
