//! Times one workload.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use stream_executor::{Executable, Kind, Registry};
use stream_executor_examples::Harness;

use crate::workload::Workload;
use crate::{median, print, seconds};

#[derive(Args)]
pub struct Time {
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
    /// Use our own kernels in place of the vendor's products, convolutions and attention
    #[arg(long)]
    portable: bool,
    /// Also list the device time of each thunk
    #[arg(long)]
    profile: bool,
}

impl Time {
    pub fn run(&self, device: &str) -> Result<()> {
        let (name, program, data) = self.workload.build()?;
        let mut device = Registry::discover()?.open(device)?;
        if self.portable {
            device = device.with_provider(&Kind::BLAS, "portable")?;
            device = device.with_provider(&Kind::DNN, "portable")?;
        }
        // This takes in loading the vendor's libraries, and the weights.
        let (mut harness, initialize) = seconds(|| Harness::new(&program, &device, &data))?;
        let ((), first) = seconds(|| harness.run())?;
        (0..self.warmup).try_for_each(|_| harness.run())?;
        let median = median(self.runs.get(), || harness.run())?;

        if let Some(path) = &self.outputs {
            harness.outputs()?.save(path)?;
        }
        let mut report = json!({
            "work": name,
            "device": device.to_string(),
            "initialize_ms": 1e3 * initialize,
            "first_ms": 1e3 * first,
            "median_ms": 1e3 * median,
            "arena_bytes": harness.executable().arena_bytes(),
        });
        if self.profile {
            let spans = harness.with_buffers(Executable::profile)?;
            let thunks = harness.executable().thunks().iter().zip(spans).map(|(thunk, span)| {
                let microseconds = 1e6 * (span.end - span.start).as_secs_f64();
                json!({"name": thunk.name, "op": thunk.planned_op, "algorithm": thunk.algorithm, "us": microseconds})
            });
            report["thunks"] = thunks.collect::<Value>();
        }
        print(report)
    }
}
