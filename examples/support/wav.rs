//! Reads a WAV file as one channel at a chosen rate.

use std::path::Path;

use anyhow::{Result, ensure};
use hound::{SampleFormat, WavReader};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{
    Async, FixedAsync, Resampler, SincInterpolationParameters, SincInterpolationType,
    WindowFunction,
};

/// The mean of the file's channels, between -1 and 1, at `rate` samples a second.
pub fn load(path: &Path, rate: usize) -> Result<Vec<f32>> {
    let mut reader = WavReader::open(path)?;
    let spec = reader.spec();
    let full_scale = 2f32.powi(i32::from(spec.bits_per_sample) - 1);
    let decoded: Box<dyn Iterator<Item = hound::Result<f32>>> = match spec.sample_format {
        SampleFormat::Float => Box::new(reader.samples()),
        SampleFormat::Int => Box::new(reader.samples::<i32>().map(|s| Ok(s? as f32 / full_scale))),
    };
    let mut samples = Vec::new();
    for sample in decoded {
        match sample {
            Ok(sample) => samples.push(sample),
            // A program that writes to a pipe cannot go back to put the true length in the header.
            Err(hound::Error::IoError(error)) if !samples.is_empty() => {
                eprintln!("note: {} ends before its header says: {error}", path.display());
                break;
            }
            Err(error) => return Err(error.into()),
        }
    }
    ensure!(samples.iter().all(|sample| sample.is_finite()), "a sample is infinite or NaN");

    let frames = samples.chunks_exact(spec.channels.into());
    let mono = frames.map(|frame| frame.iter().sum::<f32>() / f32::from(spec.channels)).collect();
    resample(mono, spec.sample_rate as usize, rate)
}

fn resample(sound: Vec<f32>, from: usize, to: usize) -> Result<Vec<f32>> {
    if from == to || sound.is_empty() {
        return Ok(sound);
    }
    ensure!((1_000..=1_000_000).contains(&from), "{from} Hz is no rate for sound");
    // A long filter has a steep cutoff, so it does not attenuate the highest mel band.
    let filter = SincInterpolationParameters {
        interpolation: SincInterpolationType::Linear,
        ..SincInterpolationParameters::new(from / 10, WindowFunction::BlackmanHarris2)
    };
    let ratio = to as f64 / from as f64;
    let mut resampler = Async::new_sinc(ratio, 1.0, &filter, from, 1, FixedAsync::Input)?;
    let input = InterleavedSlice::new(&sound, 1, sound.len())?;
    Ok(resampler.process_all(&input, sound.len(), None)?.take_data())
}
