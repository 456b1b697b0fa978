//! Draws a matrix as a picture.

use image::imageops::{self, FilterType};
use image::{ImageBuffer, Luma, Rgb, RgbImage};

/// Evenly spaced colors that grow steadily lighter, from night through purple and orange to cream.
const COLORS: [[u8; 3]; 6] =
    [[4, 4, 16], [56, 20, 108], [140, 42, 128], [220, 76, 100], [252, 160, 108], [252, 248, 196]];

/// The pixels that a value gets along each axis, unless the picture would be too wide.
const ZOOM: u32 = 5;
const WIDEST: u32 = 2400;

/// Draws row-major `values` with the first row at the bottom, and the largest value lightest.
pub fn draw(values: &[f32], rows: usize) -> RgbImage {
    let low = values.iter().copied().fold(f32::INFINITY, f32::min);
    let range = values.iter().map(|value| value - low).fold(f32::MIN_POSITIVE, f32::max);
    let columns = values.len() / rows;
    let levels = ImageBuffer::from_fn(columns as u32, rows as u32, |x, y| {
        Luma([(values[(rows - 1 - y as usize) * columns + x as usize] - low) / range])
    });
    // Scaling before coloring keeps every pixel on the color scale.
    let width = levels.width().saturating_mul(ZOOM).min(WIDEST);
    let height = levels.height() * ZOOM;
    let levels = imageops::resize(&levels, width, height, FilterType::CatmullRom);
    RgbImage::from_fn(width, height, |x, y| color(levels[(x, y)][0]))
}

fn color(level: f32) -> Rgb<u8> {
    let place = level.clamp(0.0, 1.0) * (COLORS.len() - 1) as f32;
    let [below, above] = [place.floor(), place.ceil()].map(|i| COLORS[i as usize].map(f32::from));
    Rgb([0, 1, 2].map(|i| (below[i] + (above[i] - below[i]) * place.fract()).round() as u8))
}
