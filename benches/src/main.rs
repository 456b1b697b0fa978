//! Times stream-executor, and prints each result as one line of JSON.

mod bandwidth;
mod idle;
mod llama;
mod onnx;
mod overhead;
mod time;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use serde_json::Value;
use stream_executor::{DType, Registry};
use stream_executor_examples::command::{exit_code, float_type};
use tracing::Level;

/// Times stream-executor
#[derive(Parser)]
struct Options {
    #[command(subcommand)]
    command: Command,
    /// `auto`, a platform, or PLATFORM:INDEX
    #[arg(long, global = true, default_value = "auto")]
    device: String,
    /// Log the time of each algorithm that is tried
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// A program from submit to completion, with its inputs already on the device
    Time(time::Time),
    /// An ONNX model beside the program that we wrote for it by hand
    Imported(onnx::Imported),
    /// What an ONNX model costs to load, and to run at lengths that it has not seen
    Shapes(onnx::Shapes),
    /// The ops that only stream through memory, beside a copy
    Kernels,
    /// GPT-2's tokens a second, beside the bound that memory sets
    Decode {
        /// The type to compute in: f32, f16 or bf16
        #[arg(long, default_value = "f32", value_parser = float_type)]
        dtype: DType,
    },
    /// A checkpoint of Llama's architecture: reading a prompt, and decoding after it
    Llama(llama::Checkpoint),
    /// What the executor itself adds to a launch, on a platform that does nothing
    Overhead,
    /// How initializing, executing and the arena grow from 5,000 thunks to 50,000
    Scaling,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let level = if options.verbose { Level::DEBUG } else { Level::WARN };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        .with_target(false)
        .init();
    let open = || Registry::discover()?.open(&options.device);
    match &options.command {
        Command::Time(time) => time.run(&options.device),
        Command::Imported(imported) => imported.run(&open()?),
        Command::Shapes(shapes) => shapes.run(&open()?),
        Command::Kernels => bandwidth::kernels(&open()?),
        Command::Decode { dtype } => bandwidth::decode(&open()?, *dtype),
        Command::Llama(checkpoint) => checkpoint.run(&open()?),
        Command::Overhead => overhead::launch(),
        Command::Scaling => overhead::scaling(&open()?),
    }
}

fn print(result: Value) -> Result<()> {
    Ok(writeln!(io::stdout(), "{result}")?)
}

/// The seconds that `work` takes.
fn seconds<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<(T, f64), E> {
    let start = std::time::Instant::now();
    work().map(|result| (result, start.elapsed().as_secs_f64()))
}

/// The median seconds of `runs` runs.
fn median<E>(runs: usize, mut work: impl FnMut() -> Result<(), E>) -> Result<f64, E> {
    let times = (0..runs).map(|_| Ok(seconds(&mut work)?.1));
    Ok(quantile(&times.collect::<Result<Vec<_>, E>>()?, 0.5))
}

/// The value that `share` of `values` lie below. There is at least one.
fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((share * values.len() as f64) as usize).min(values.len() - 1)]
}
