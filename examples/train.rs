//! Trains a small network to take noise off a photo, with data parallelism.

mod support {
    pub mod upright;
}

use std::io::{self, Write};
use std::num::{NonZeroU64, NonZeroUsize};
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use stream_executor::{Job, Registry, Replicas};
use stream_executor_examples::command::exit_code;
use stream_executor_examples::denoiser::{self, Picture};

/// Trains a small network to take noise off a photo, on several devices or in several processes
#[derive(Parser)]
struct Options {
    /// A JPEG, PNG or WebP file
    photo: PathBuf,
    /// The devices of this process, with commas between them
    #[arg(long, default_value = "cpu:0,cpu:1")]
    device: String,
    /// The patches in a step, over all replicas
    #[arg(long, value_name = "N", default_value = "16")]
    batch: NonZeroUsize,
    /// The steps to train for
    #[arg(long, value_name = "N", default_value = "300")]
    steps: usize,
    /// Write the noisy photo above the denoised one to this PNG file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// A file on shared storage, through which the processes of torchrun, mpirun or srun meet
    #[arg(long, value_name = "FILE", default_value = "train.rendezvous")]
    rendezvous: PathBuf,
    /// The longest that a replica waits for another
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    timeout: NonZeroU64,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let photo = support::upright::open(&options.photo)
        .with_context(|| format!("cannot read the photo {}", options.photo.display()))?;
    let values = photo.iter().map(|&byte| f32::from(byte) / 255.0 - 0.5).collect();
    let photo = &Picture { values, width: photo.width() as usize };

    let job = Job::from_environment()?.map_or_else(|| Job::new(0, 1), Ok)?;
    let devices = Registry::discover()?.open_list(&options.device, &[], job.local_rank())?;
    let replicas = Replicas::new(devices)
        .in_job(job.through_file(&options.rendezvous))
        .timeout(Duration::from_secs(options.timeout.get()));
    let whole = options.batch.get();
    let size = replicas.size();
    ensure!(
        whole.is_multiple_of(size),
        "--batch {whole} does not split evenly over {size} replicas"
    );

    let step = denoiser::training_step(whole / size)?;
    let executables = step.initialize_replicas(&replicas, &denoiser::initial_weights()?)?;
    let mut weights = thread::scope(|scope| {
        let threads = executables.into_iter().map(|replica| {
            let is_first = replica.device().rank() == 0;
            let report = move |step: usize, loss| {
                if is_first && (step.is_power_of_two() || step == options.steps) {
                    writeln!(io::stdout(), "step {step:5}  loss {loss:.6}")?;
                }
                Ok(())
            };
            scope
                .spawn(move || denoiser::train(replica, photo, whole / size, options.steps, report))
        });
        let threads: Vec<_> = threads.collect();
        let joined =
            threads.into_iter().map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)));
        joined.collect::<Result<Vec<_>>>()
    })?;
    if replicas.ranks().start > 0 {
        return Ok(());
    }

    let noisy = photo.noisy(&mut fastrand::Rng::with_seed(u64::MAX));
    let denoised = denoiser::denoise(&replicas.devices()[0], weights.swap_remove(0), &noisy)?;
    let [before, after] = [&noisy, &denoised].map(|picture| peak_signal_to_noise(picture, photo));
    writeln!(io::stdout(), "{size} replicas took the photo from {before:.1} dB to {after:.1} dB")?;
    if let Some(path) = &options.out {
        let values = noisy.values.iter().chain(&denoised.values);
        let bytes: Vec<_> = values.map(|value| (255.0 * (value + 0.5)).round() as u8).collect();
        let width = photo.width as u32;
        let height = 2 * photo.height() as u32;
        image::save_buffer(path, &bytes, width, height, image::ColorType::Rgb8)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn peak_signal_to_noise(picture: &Picture, clean: &Picture) -> f64 {
    let errors = picture.values.iter().zip(&clean.values).map(|(a, b)| f64::from(a - b).powi(2));
    -10.0 * (errors.sum::<f64>() / clean.values.len() as f64).log10()
}
