//! Times ONNX models: beside the programs that we wrote by hand, and at many shapes.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use serde_json::json;
use stream_executor::{Device, Tensor, Tensors};
use stream_executor_examples::Harness;
use stream_executor_onnx::{Dimension, Model, Port, Session, SessionOptions};

use crate::workload::Workload;
use crate::{median, print, quantile, seconds};

#[derive(Args)]
pub struct Imported {
    #[command(flatten)]
    workload: Workload,
    /// The same model, as an exporter wrote it in f32
    file: PathBuf,
    /// How often to time each of the two, in turn
    #[arg(long, value_name = "N", default_value = "41")]
    rounds: NonZeroUsize,
}

impl Imported {
    pub fn run(&self, device: &Device) -> Result<()> {
        const RUNS_IN_ROUND: usize = 5;
        let (name, program, data) = self.workload.build()?;
        let mut by_hand = Harness::new(&program, device, &data)?;

        let model = Model::open(&self.file)?;
        let inputs = ones(&model, self.workload.batch.get(), self.workload.tokens.get())?;
        let (program, data) = self.workload.import(&model, inputs)?;
        let mut imported = Harness::new(&program, device, &data)?;

        let mut hand_times = Vec::new();
        let mut imported_times = Vec::new();
        for _ in 0..self.rounds.get() {
            hand_times.push(median(RUNS_IN_ROUND, || by_hand.run())?);
            imported_times.push(median(RUNS_IN_ROUND, || imported.run())?);
        }
        let ratios: Vec<_> = imported_times.iter().zip(&hand_times).map(|(a, b)| a / b).collect();
        let launches = |harness: &Harness| {
            harness.executable().thunks().iter().filter(|thunk| thunk.is_launched()).count()
        };
        print(json!({
            "work": name,
            "device": device.to_string(),
            "by_hand_ms": 1e3 * quantile(&hand_times, 0.5),
            "imported_ms": 1e3 * quantile(&imported_times, 0.5),
            "ratio_quartiles": ([0.25, 0.5, 0.75].map(|share| quantile(&ratios, share))),
            "by_hand_thunks": launches(&by_hand),
            "imported_thunks": launches(&imported),
        }))
    }
}

#[derive(Args)]
pub struct Shapes {
    /// A model whose inputs have an open axis after the batch
    file: PathBuf,
    /// The length that is run first, and tuned
    #[arg(long, value_name = "N", default_value = "128")]
    first: NonZeroUsize,
    /// How many other lengths to run: those from 1 up, in a random order
    #[arg(long, value_name = "N", default_value = "200")]
    count: NonZeroUsize,
}

impl Shapes {
    pub fn run(&self, device: &Device) -> Result<()> {
        const REPORTS: usize = 4;
        let idle_bytes = process_bytes("VmRSS")?;
        let model = Model::open(&self.file)?;
        let mut session = Session::new(&model, device, SessionOptions::default())?;
        let mut run_at = |length| -> Result<f64> {
            let inputs = ones(&model, 1, length)?;
            Ok(seconds(|| session.run(&inputs))?.1)
        };
        let first = run_at(self.first.get())?;
        let weights = model.weight_bytes() as f64;
        print(json!({
            "device": device.to_string(),
            "first_ms": 1e3 * first,
            "weight_bytes": model.weight_bytes(),
            "idle_bytes": idle_bytes,
            "process_peak_over_weights": process_bytes("VmHWM")? as f64 / weights,
            "device_peak_over_weights": device.memory_stats().peak as f64 / weights,
        }))?;

        let others = (1..).filter(|&length| length != self.first.get());
        let mut lengths: Vec<_> = others.take(self.count.get()).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut lengths);
        for part in lengths.chunks(lengths.len().div_ceil(REPORTS)) {
            // A second run at the same length shows how much of the first was running.
            let wait = |&length: &usize| Ok(run_at(length)? - run_at(length)?);
            let waits = part.iter().map(wait).collect::<Result<Vec<_>>>()?;
            let memory = device.memory_stats();
            print(json!({
                "lengths": part.len(),
                "median_ready_ms": 1e3 * quantile(&waits, 0.5),
                "worst_ready_ms": 1e3 * quantile(&waits, 1.0),
                "process_bytes": process_bytes("VmRSS")?,
                "device_bytes": memory.in_use + memory.pooled,
            }))?;
        }
        Ok(())
    }
}

/// Inputs of ones, which are valid as ids and as masks. An open first axis is the batch, and any
/// other open axis has `length`.
fn ones(model: &Model, batch: usize, length: usize) -> Result<Tensors> {
    let size = |(axis, dimension): (usize, &Dimension)| match dimension {
        Dimension::Fixed(size) => *size,
        _ if axis == 0 => batch,
        _ => length,
    };
    let input = |port: &Port| {
        let dtype = port.dtype.clone().map_err(|reason| anyhow!(reason))?;
        let shape: Vec<_> = port.shape.iter().flatten().enumerate().map(size).collect();
        let one = match dtype.is_float() {
            true => Tensor::new([], &[1.0_f32])?.convert(dtype)?.bytes()?.into_owned(),
            false => 1_u64.to_le_bytes()[..dtype.size()].to_vec(),
        };
        let bytes = one.repeat(shape.iter().product());
        Ok((port.name.clone(), Tensor::from_bytes(dtype, shape, bytes)?))
    };
    model.inputs().iter().filter(|port| !port.has_default).map(input).collect()
}

/// A figure of this process's memory, by its name in `/proc/self/status`.
fn process_bytes(name: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    let kibibytes = line.and_then(|line| line.split_whitespace().nth(1));
    Ok(1024 * kibibytes.with_context(|| format!("the system reports no {name}"))?.parse::<u64>()?)
}
