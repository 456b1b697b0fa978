//! Which devices and processes a run spans, and its tensors' axis of replicas.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use stream_executor::program::{BufferSpec, Role};
use stream_executor::{
    Buffer, Job, Kind, Program, Progress, Registry, Replicas, Result, Tensor, Tensors,
};

use crate::options::{Target, seconds};
use crate::progress;

/// An initialize that ends within this time shows no progress.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Spread {
    /// A file on shared storage, through which the processes of torchrun, mpirun or srun meet
    #[arg(long, value_name = "FILE")]
    rendezvous: Option<PathBuf>,
    /// The longest that a replica waits for another [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

impl Spread {
    pub fn replicas(
        &self,
        registry: &Registry,
        target: &Target,
        kinds: &[Kind],
        job: Option<Job>,
    ) -> Result<Replicas> {
        let local_rank = job.as_ref().and_then(Job::local_rank);
        let devices = target.open_all(registry, kinds, local_rank)?;
        let start = Instant::now();
        let options =
            target.options().on_progress(move |Progress { stage, done, total, .. }| {
                if start.elapsed() > PROGRESS_DELAY {
                    progress::show(&format!("{stage}: {done} of {total}"));
                }
            });
        let devices = devices.iter().map(|device| device.with_options(options.clone()));
        let replicas =
            Replicas::new(devices).timeout(self.timeout.unwrap_or(Replicas::DEFAULT_TIMEOUT));
        Ok(match (job, &self.rendezvous) {
            (Some(job), Some(path)) => replicas.in_job(job.through_file(path)),
            (Some(job), None) => replicas.in_job(job),
            (None, _) => replicas,
        })
    }
}

/// The path with the process's rank in place of `{rank}`.
pub fn own_path(path: &Path, job: Option<&Job>) -> PathBuf {
    let rank = job.map_or(0, Job::rank).to_string();
    path.to_str().map_or_else(|| path.to_owned(), |text| text.replace("{rank}", &rank).into())
}

/// The shape of a buffer's tensor, which has a first axis for the replicas if there are several.
fn stacked_shape(spec: &BufferSpec, replicas: usize) -> Vec<usize> {
    let mut shape = spec.shape.clone();
    if replicas > 1 {
        shape.insert(0, replicas);
    }
    shape
}

/// The tensors that are one replica's own: its inputs, and any state that has an axis of replicas.
/// Their types and shapes are checked, and no data is read.
pub fn part_of(program: &Program, data: &Tensors, rank: usize, replicas: usize) -> Result<Tensors> {
    let mut part = Tensors::new();
    for spec in program.buffers() {
        let matching = |shape| data.matching(&spec.name, spec.dtype, shape);
        let is_own = match spec.role {
            Role::Input => true,
            Role::InOut => data.contains(&spec.name),
            Role::State => {
                replicas > 1 && data.contains(&spec.name) && matching(&spec.shape).is_err()
            }
            _ => false,
        };
        if is_own {
            let whole = data.matching(&spec.name, spec.dtype, &stacked_shape(spec, replicas))?;
            part.insert(&spec.name, if replicas > 1 { whole.index(rank)? } else { whole.clone() });
        }
    }
    Ok(part)
}

/// One tensor of each replica's buffer for `spec`. The buffers are read as it is saved.
pub fn stack(spec: &BufferSpec, parts: Vec<Buffer>) -> Tensor {
    let size = spec.dtype.size();
    let len = spec.elements();
    Tensor::from_reader(spec.dtype, stacked_shape(spec, parts.len()), move |start, mut bytes| {
        let mut position = start / size;
        while bytes.len() >= size {
            let first = position % len;
            let count = (len - first).min(bytes.len() / size);
            let (piece, rest) = bytes.split_at_mut(count * size);
            parts[position / len].slice(first..first + count)?.read_bytes(piece)?;
            position += count;
            bytes = rest;
        }
        Ok(())
    })
}
