//! Draws a sound as Whisper hears it.

mod support {
    pub mod heatmap;
    pub mod wav;
}

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use image::ImageFormat;
use stream_executor::{DType::F32, Registry, Tensors};
use stream_executor_examples::command::exit_code;
use stream_executor_examples::mel::{self, BANDS, HOP, SAMPLE_RATE};
use support::{heatmap, wav};

/// Draws Whisper's log-mel spectrogram of a sound: time runs to the right, and pitch upward
#[derive(Parser)]
struct Options {
    /// A WAV file, of any rate and number of channels
    wav: PathBuf,
    /// Where to write the picture
    #[arg(long, value_name = "PNG", default_value = "spectrogram.png")]
    out: PathBuf,
    /// Also write the numbers to this safetensors file, as the tensor `mel`
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// `auto`, a platform, or PLATFORM:INDEX
    #[arg(long, default_value = "auto")]
    device: String,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let sound = wav::load(&options.wav, SAMPLE_RATE).with_context(|| {
        format!("cannot read {} as a WAV of 8 to 32-bit PCM or float", options.wav.display())
    })?;
    let frames = sound.len() / HOP;
    let seconds = sound.len() as f64 / SAMPLE_RATE as f64;

    let program = mel::program(sound.len())?;
    let device = Registry::discover()?.open_for(&options.device, &program.kinds())?;
    eprintln!("{seconds:.2} s of sound on {device}");
    let mut analyze = program.initialize(&device, &mel::constants()?)?;

    let audio = device.upload(&sound)?;
    let mut mel = device.zeros(F32, BANDS * frames)?;
    analyze.execute(&device.stream()?, &[("audio", &audio)], &mut [("mel", &mut mel)])?;
    let mel = mel.to_tensor([BANDS, frames])?;

    let picture = heatmap::draw(&mel.to_vec()?, BANDS);
    let out = options.out.display();
    picture
        .save_with_format(&options.out, ImageFormat::Png)
        .with_context(|| format!("cannot write {out}"))?;
    if let Some(path) = &options.values {
        Tensors::from_iter([("mel", mel)]).save(path)?;
    }
    Ok(writeln!(io::stdout(), "wrote {out}: {BANDS} bands by {frames} frames")?)
}
