//! Which devices and processes a run spans, and its tensors' axis of replicas.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use stream_executor::program::BufferSpec;
use stream_executor::{Job, Kind, Progress, Registry, Replicas, Result, Tensor, Tensors};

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

/// Each replica's part of the tensor for `spec`.
pub fn split(data: &Tensors, spec: &BufferSpec, replicas: usize) -> Result<Vec<Tensor>> {
    let whole = data.get_as(&spec.name, spec.dtype, &stacked_shape(spec, replicas))?;
    if replicas == 1 {
        return Ok(vec![whole]);
    }
    let bytes = whole.bytes()?;
    let size = spec.elements() * spec.dtype.size();
    let part = |rank: usize| bytes[rank * size..][..size].to_vec();
    (0..replicas).map(|rank| Tensor::from_bytes(spec.dtype, &*spec.shape, part(rank))).collect()
}

/// The reverse of [`split`].
pub fn stack(spec: &BufferSpec, parts: &[Tensor]) -> Result<Tensor> {
    if let [whole] = parts {
        return Ok(whole.clone());
    }
    let bytes = parts.iter().map(Tensor::bytes).collect::<Result<Vec<_>>>()?.concat();
    Tensor::from_bytes(spec.dtype, stacked_shape(spec, parts.len()), bytes)
}
