//! Times a model on a device, and prints the result as one line of JSON.

mod workload;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use serde_json::json;
use stream_executor::Registry;
use stream_executor_examples::{Harness, command::exit_code};
use workload::Workload;

/// Times a model from submit to completion, with its inputs already on the device
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    workload: Workload,
    /// Write the outputs to this safetensors file
    #[arg(long, value_name = "FILE")]
    outputs: Option<PathBuf>,
    /// The runs to make, after the first, before any is timed
    #[arg(long, value_name = "N", default_value = "10")]
    warmup: usize,
    /// The runs to take the median of
    #[arg(long, value_name = "N", default_value = "50")]
    runs: NonZeroUsize,
    /// `auto`, a platform, or PLATFORM:INDEX
    #[arg(long, default_value = "auto")]
    device: String,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let (name, program, data) = options.workload.build()?;
    let device = Registry::discover()?.open_for(&options.device, &program.kinds())?;

    let start = Instant::now();
    let mut harness = Harness::new(&program, &device, &data)?;
    let initialize = milliseconds_since(start);

    let mut time = || {
        let start = Instant::now();
        harness.run().map(|()| milliseconds_since(start))
    };
    let first = time()?;
    for _ in 0..options.warmup {
        time()?;
    }
    let mut times = (0..options.runs.get()).map(|_| time()).collect::<Result<Vec<_>, _>>()?;
    times.sort_by(f64::total_cmp);

    if let Some(path) = &options.outputs {
        harness.outputs()?.save(path)?;
    }
    let report = json!({
        "work": name,
        "device": device.to_string(),
        "initialize_ms": initialize,
        "first_ms": first,
        "fastest_ms": times[0],
        "median_ms": times[times.len() / 2],
    });
    Ok(writeln!(io::stdout(), "{report}")?)
}

fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_nanos() as f64 / 1e6
}
