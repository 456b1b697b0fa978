//! Whisper's log-mel spectrogram.

use std::f64::consts::{LOG10_E, TAU};

use anyhow::{Result, ensure};
use stream_executor::DType::{F32, I32};
use stream_executor::{Program, ProgramBuilder, Tensor, Tensors};

/// Samples a second.
pub const SAMPLE_RATE: usize = 16_000;
/// The samples from one frame to the next.
pub const HOP: usize = 160;
/// The number of mel bands.
pub const BANDS: usize = 80;

const FRAME: usize = 400;
const BINS: usize = FRAME / 2 + 1;

/// A program from the input `audio`, `[samples]`, to the output `mel`, `[BANDS, samples / HOP]`.
/// The values span at most 2, which is 80 dB.
pub fn program(samples: usize) -> Result<Program> {
    let margin = FRAME / 2;
    ensure!(samples > margin, "the sound has {samples} samples, and needs more than {margin}");
    let p = ProgramBuilder::new();

    // Mirroring both ends centers each frame on its time.
    let last = samples - 1;
    let mirror = format!("{last} - abs({last} - abs(index(0) - {margin}))");
    let padded = p.input("audio", F32, [samples]).gather(p.fill(I32, [samples + FRAME], &mirror));
    // Whisper drops the last frame.
    let frames = padded.frames(0, FRAME, HOP).slice(0, 0..samples / HOP);

    let spectrum = (frames * p.constant("window", F32, [FRAME])).rfft(1).as_real();
    let parts = [("re", spectrum.at(2, 0)), ("im", spectrum.at(2, 1))];
    let power = p.map("re * re + im * im", &parts).emit();
    let mel = p.constant("filters", F32, [BANDS, BINS]).matmul(power.transpose()).emit();

    let level = mel.map(&format!("log(max(x, 1e-10)) * {LOG10_E}"));
    let inputs = [("x", level), ("peak", level.max([0, 1]))];
    p.output("mel", p.map("(max(x, peak - 8) + 4) / 4", &inputs).emit());
    Ok(p.build()?)
}

/// The constants of [`program`]: a periodic Hann window, and triangular filters of equal area.
pub fn constants() -> Result<Tensors> {
    let window: Vec<_> =
        (0..FRAME).map(|i| 0.5 - 0.5 * (TAU * i as f64 / FRAME as f64).cos()).collect();

    let step = to_mel(SAMPLE_RATE as f64 / 2.0) / (BANDS + 1) as f64;
    let mut filters = Vec::new();
    for band in 0..BANDS {
        let [low, center, high] = [0, 1, 2].map(|i| to_hertz((band + i) as f64 * step));
        filters.extend((0..BINS).map(|bin| {
            let hertz = (bin * SAMPLE_RATE) as f64 / FRAME as f64;
            let (rising, falling) =
                ((hertz - low) / (center - low), (high - hertz) / (high - center));
            rising.min(falling).max(0.0) * 2.0 / (high - low)
        }));
    }
    let window = Tensor::new([FRAME], &window)?;
    let filters = Tensor::new([BANDS, BINS], &filters)?;
    Ok(Tensors::from_iter([("window", window), ("filters", filters)]))
}

/// Slaney's scale: linear up to 15 at 1 kHz, then 27 more for each factor of 6.4.
fn to_mel(hertz: f64) -> f64 {
    if hertz < 1000.0 { hertz * 0.015 } else { 15.0 + 27.0 * (hertz / 1000.0).log(6.4) }
}

fn to_hertz(mel: f64) -> f64 {
    if mel < 15.0 { mel / 0.015 } else { 1000.0 * 6.4f64.powf((mel - 15.0) / 27.0) }
}
