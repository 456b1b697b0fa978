//! Prepares a photo as timm does for its `a1_in1k` ResNets.

use std::path::Path;

use anyhow::Result;
use image::RgbImage;
use image::imageops::{self, FilterType};
use stream_executor::Tensor;
use stream_executor_examples::resnet::IMAGE_SIZE;

/// The share of the shorter side that the model sees.
const CROP: f64 = 0.95;
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// The middle of a photo, upright and normalized, as `[1, IMAGE_SIZE, IMAGE_SIZE, 3]`.
pub fn load(path: &Path) -> Result<Tensor> {
    let photo = super::upright::open(path)?;

    // Scaling up all of a thin strip could take gigabytes.
    let shorter = photo.width().min(photo.height());
    let photo = middle(&photo, shorter.saturating_mul(4));

    let target = (IMAGE_SIZE as f64 / CROP) as u64;
    let scaled = |side| (u64::from(side) * target / u64::from(shorter.max(1))) as u32;
    let width = scaled(photo.width());
    let height = scaled(photo.height());
    let photo = imageops::resize(&photo, width, height, FilterType::CatmullRom);

    let photo = middle(&photo, IMAGE_SIZE as u32);
    let normalize =
        |(i, &byte): (usize, &u8)| (f32::from(byte) / 255.0 - MEAN[i % 3]) / DEVIATION[i % 3];
    let values: Vec<f32> = photo.iter().enumerate().map(normalize).collect();
    Ok(Tensor::new([1, IMAGE_SIZE, IMAGE_SIZE, 3], &values)?)
}

/// At most `size` by `size` pixels.
fn middle(photo: &RgbImage, size: u32) -> RgbImage {
    let margin = |side: u32| (f64::from(side.saturating_sub(size)) / 2.0).round_ties_even() as u32;
    imageops::crop_imm(photo, margin(photo.width()), margin(photo.height()), size, size).to_image()
}
