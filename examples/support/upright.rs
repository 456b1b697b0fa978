//! Reads a photo the way up that its camera says.

use std::path::Path;

use anyhow::Result;
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};

pub fn open(path: &Path) -> Result<RgbImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut photo = DynamicImage::from_decoder(decoder)?;
    photo.apply_orientation(orientation);
    Ok(photo.into_rgb8())
}
