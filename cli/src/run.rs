//! `stream-executor run`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::{Map, json};
use stream_executor::program::Role;
use stream_executor::{Program, Registry, Result, Tensors};

use crate::Report;
use crate::options::Target;

#[derive(Args)]
pub struct Run {
    /// The program, as JSON
    program: PathBuf,
    /// A safetensors file with inputs, constants or initial state; later files win
    #[arg(long, value_name = "FILE")]
    data: Vec<PathBuf>,
    /// Write the outputs and the state to this safetensors file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Execute the program this many times
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroUsize,
    #[command(flatten)]
    target: Target,
}

impl Run {
    pub fn run(&self, registry: &Registry) -> Result<Report> {
        let program = Program::open(&self.program)?;
        let mut data = Tensors::new();
        for file in &self.data {
            data.merge(Tensors::open(file)?);
        }
        let device = self.target.open(registry, &program.kinds())?;
        let with_role = |role| program.buffers().iter().filter(move |buffer| buffer.role == role);
        let inputs = with_role(Role::Input)
            .map(|spec| {
                Ok((
                    spec.name.as_str(),
                    device.upload_tensor(&data.get_as(&spec.name, spec.dtype, &spec.shape)?)?,
                ))
            })
            .collect::<Result<Vec<_>>>()?;

        let start = Instant::now();
        let mut executable = program.initialize(&device, &data)?;
        let initialize = start.elapsed();

        let mut outputs = with_role(Role::Output)
            .map(|spec| Ok((spec.name.as_str(), device.zeros(spec.dtype, spec.elements())?)))
            .collect::<Result<Vec<_>>>()?;
        let reads: Vec<_> = inputs.iter().map(|(name, buffer)| (*name, buffer)).collect();
        let mut writes: Vec<_> = outputs.iter_mut().map(|(name, buffer)| (*name, buffer)).collect();
        let (stream, mut times) = (device.stream()?, Vec::new());
        for _ in 0..self.repeat.get() {
            let start = Instant::now();
            executable.execute(&stream, &reads, &mut writes)?;
            stream.synchronize()?;
            times.push(start.elapsed());
        }

        if let Some(path) = &self.out {
            let mut results = Tensors::new();
            for (spec, (name, buffer)) in with_role(Role::Output).zip(&outputs) {
                results.insert(*name, buffer.to_tensor(spec.shape.clone())?);
            }
            for spec in with_role(Role::State) {
                results.insert(
                    &spec.name,
                    executable.state(&spec.name)?.to_tensor(spec.shape.clone())?,
                );
            }
            results.save(path)?;
        }

        let first = times[0];
        times.sort_unstable();
        let median = (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2;
        let [initialize, first, median] = [initialize, first, median].map(milliseconds);
        let providers: Map<_, _> =
            executable.providers().map(|(kind, name)| (kind.to_string(), json!(name))).collect();
        Ok(Report {
            text: format!(
                "device      {device}\ninitialize  {initialize:.3} ms\nfirst       {first:.3} ms\n\
                 median      {median:.3} ms of {}\narena       {} bytes\n",
                self.repeat,
                executable.arena_bytes()
            ),
            json: json!({
                "device": device.name(),
                "providers": providers,
                "initialize_ms": initialize,
                "first_ms": first,
                "median_ms": median,
                "arena_bytes": executable.arena_bytes(),
            }),
            failed: false,
        })
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}
