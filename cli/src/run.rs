//! `stream-executor run`.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::{Map, json};
use stream_executor::program::{BufferSpec, Role};
use stream_executor::{
    Buffer, Error, Executable, Job, Program, Registry, Result, Stream, Tensors, is_written_in_place,
};
use stream_executor_onnx::{Imported, Model};

use crate::files::{Sources, Targets};
use crate::onnx::{self, ModelFlags};
use crate::options::Target;
use crate::replicas::{Spread, own_path, part_of, stack};
use crate::{Report, explain, progress};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    sources: Sources,
    /// Write the outputs and the state to this safetensors file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Execute the program this many times
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroUsize,
    /// List each thunk's provider, algorithm and workspace
    #[arg(long)]
    explain: bool,
    /// Time each thunk of the last execution on the device, and write a trace for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    spread: Spread,
    #[command(flatten)]
    model: ModelFlags,
}

/// A program with its data, from either kind of file.
struct Loaded {
    program: Program,
    data: Tensors,
    saved: Vec<Saved>,
    /// A model's inputs, with the shapes that it has been imported for.
    inputs: Vec<InputShape>,
    import_time: Duration,
}

/// A result, and the name that it is saved under.
struct Saved {
    name: String,
    spec: BufferSpec,
}

struct InputShape {
    name: String,
    shape: Vec<usize>,
}

type Named<'a> = HashMap<&'a str, Buffer>;

/// An initialized program with its inputs and outputs.
struct Replica<'a> {
    executable: Executable,
    stream: Stream,
    inputs: Named<'a>,
    outputs: Named<'a>,
    /// When each thunk ran in a traced execution.
    spans: Vec<Range<Duration>>,
}

impl Run {
    /// Checks where the results go, ahead of any work.
    pub fn targets(&self) -> Result<Targets> {
        let job = Job::from_environment()?;
        Targets::new(self.out.as_deref(), self.trace.as_deref(), &self.sources.program, job)
    }

    fn open_data(&self, targets: &mut Targets) -> Result<Tensors> {
        let mut data = Tensors::new();
        for path in &self.sources.data {
            let path = own_path(path, targets.job.as_ref());
            let tensors = Tensors::open(&path)?;
            targets.protect_data(&path, &tensors)?;
            data.merge(tensors);
        }
        Ok(data)
    }

    fn load_program(&self, targets: &mut Targets) -> Result<Loaded> {
        self.model.refuse()?;
        let program = Program::open(&self.sources.program)?;
        let roles = [Role::Output, Role::InOut, Role::State];
        let saved = roles.into_iter().flat_map(|role| with_role(&program, role));
        let saved =
            saved.map(|spec| Saved { name: spec.name.clone(), spec: spec.clone() }).collect();
        let data = self.open_data(targets)?;
        Ok(Loaded { program, data, saved, inputs: Vec::new(), import_time: Duration::ZERO })
    }

    fn load_model(&self, targets: &mut Targets) -> Result<Loaded> {
        let model = Model::open(&self.sources.program)?;
        targets.protect_model(&model)?;
        let replicas = self.target.device_count();
        let given = if self.sources.data.is_empty() {
            self.model.made_up_inputs(&model, replicas)
        } else {
            self.open_data(targets)
        }?;
        let start = Instant::now();
        let Imported { program, constants, outputs, .. } =
            self.model.import(&model, &given, replicas)?;
        let import_time = start.elapsed();

        // Only the model's inputs are taken, so that no other tensor stands in for a constant.
        let mut data = constants;
        let mut inputs = Vec::new();
        for port in model.inputs() {
            if let Ok(tensor) = given.get(&port.name) {
                data.insert(&port.name, tensor.clone());
                inputs.push(InputShape { name: port.name.clone(), shape: tensor.shape().to_vec() });
            }
        }
        let specs: HashMap<_, _> =
            with_role(&program, Role::Output).map(|spec| (&spec.name, spec)).collect();
        let saved = model.outputs().iter().zip(&outputs);
        let saved = saved
            .map(|(port, buffer)| Saved { name: port.name.clone(), spec: specs[buffer].clone() })
            .collect();
        Ok(Loaded { program, data, saved, inputs, import_time })
    }

    pub fn run(&self, registry: &Registry, mut targets: Targets) -> Result<Report> {
        self.sources.check_program()?;
        let is_shared = |path: &&PathBuf| {
            path.to_str().is_none_or(|it| !it.contains("{rank}")) && !is_written_in_place(path)
        };
        if targets.job.as_ref().is_some_and(|job| job.size() > 1) {
            for path in [&self.out, &self.trace].into_iter().flatten().filter(is_shared) {
                tracing::warn!(
                    "each process of the job replaces {}; put `{{rank}}` in its name",
                    path.display()
                );
            }
        }
        let load = if onnx::is_model(&self.sources.program) {
            Self::load_model
        } else {
            Self::load_program
        };
        let Loaded { program, mut data, saved, inputs: shapes, import_time } =
            load(self, &mut targets)?;
        let spread = self.spread.replicas(registry, &self.target, &program.kinds(), targets.job)?;
        let devices = spread.devices();
        let own_data = (0..devices.len()).map(|rank| part_of(&program, &data, rank, devices.len()));
        let own_data = own_data.collect::<Result<Vec<_>>>()?;

        // Every replica starts with the first one's state.
        data.merge(own_data[0].clone());
        let start = Instant::now();
        let executables = program.initialize_replicas(&spread, &data);
        let initialize = import_time + start.elapsed();
        progress::show("");

        let executables = executables?;
        for (executable, data) in executables.iter().zip(&own_data).skip(1) {
            write_own_state(&program, executable, data)?;
        }
        let mut replicas = (executables.into_iter().zip(&own_data))
            .map(|(executable, data)| Replica::new(&program, executable, data))
            .collect::<Result<Vec<_>>>()?;
        let mut times = execute_all(&mut replicas, self.repeat.get(), self.trace.is_some())?;

        if let Some(path) = &targets.out {
            let mut results = targets.kept;
            for Saved { name, spec } in &saved {
                let parts = replicas.iter().map(|replica| replica.result(spec));
                results.insert(name, stack(spec, parts.collect::<Result<_>>()?));
            }
            results.save(path)?;
        }

        if let Some(path) = &targets.trace {
            let traced = replicas.iter().map(|replica| (&replica.executable, &*replica.spans));
            explain::save_trace(path, traced)?;
        }

        let first = times[0];
        times.sort_unstable();
        let median = (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2;
        let [initialize, first, median] = [initialize, first, median].map(milliseconds);
        let executable = &replicas[0].executable;
        let providers: Map<_, _> =
            executable.providers().map(|(kind, name)| (kind.to_string(), json!(name))).collect();
        let mut listed: String =
            devices.iter().map(|device| format!("device      {device}\n")).collect();
        for InputShape { name, shape } in &shapes {
            listed += &format!("input       {} {shape:?}\n", name.escape_debug());
        }
        let mut report = Report {
            text: format!(
                "{listed}initialize  {initialize:.3} ms\nfirst       {first:.3} ms\n\
                 median      {median:.3} ms of {}\narena       {} bytes\n",
                self.repeat,
                executable.arena_bytes()
            ),
            json: json!({
                "device": devices.iter().map(|device| device.name()).collect::<Vec<_>>().join(","),
                "replicas": spread.size(),
                "providers": providers,
                "initialize_ms": initialize,
                "first_ms": first,
                "median_ms": median,
                "arena_bytes": executable.arena_bytes(),
            }),
            failed: false,
        };
        if !shapes.is_empty() {
            report.json["inputs"] =
                shapes.into_iter().map(|input| (input.name, json!(input.shape))).collect();
        }
        if self.explain {
            report.text = format!("{}\n{}", explain::table(executable.thunks()), report.text);
            report.json["thunks"] = explain::json(executable.thunks());
        }
        Ok(report)
    }
}

fn with_role(program: &Program, role: Role) -> impl Iterator<Item = &BufferSpec> {
    program.buffers().iter().filter(move |buffer| buffer.role == role)
}

/// Replaces the state that a replica has started with by that in its [own part](part_of) of the data.
fn write_own_state(program: &Program, executable: &Executable, data: &Tensors) -> Result<()> {
    for spec in with_role(program, Role::State).filter(|spec| data.contains(&spec.name)) {
        executable.state(&spec.name)?.write_from(data, &spec.name, &spec.shape)?;
    }
    Ok(())
}

/// The time that the slowest replica took for each execution.
fn execute_all(replicas: &mut [Replica<'_>], count: usize, traces: bool) -> Result<Vec<Duration>> {
    if let [alone] = replicas {
        return alone.execute(count, traces);
    }
    thread::scope(|scope| {
        let threads: Vec<_> = (replicas.iter_mut())
            .map(|replica| {
                thread::Builder::new().spawn_scoped(scope, move || replica.execute(count, traces))
            })
            .collect();
        threads.into_iter().try_fold(Vec::new(), |mut slowest, thread| {
            let thread = thread.map_err(|error| {
                Error::host(format!("cannot start a thread: {error}; raise the limit on processes"))
            })?;
            let times = thread.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            slowest.resize(times.len(), Duration::ZERO);
            Ok(slowest.into_iter().zip(times).map(|(a, b)| a.max(b)).collect())
        })
    })
}

impl<'a> Replica<'a> {
    /// `data` is the replica's [own part](part_of). An `inout` buffer that it lacks starts as zeros.
    fn new(program: &'a Program, executable: Executable, data: &Tensors) -> Result<Self> {
        let device = executable.device();
        let mut inputs = Named::new();
        let mut outputs = Named::new();
        for spec in program.buffers() {
            let name = spec.name.as_str();
            let upload = || {
                let mut buffer = device.allocate(spec.dtype, spec.elements())?;
                buffer.write_from(data, name, &spec.shape).map(|()| buffer)
            };
            match spec.role {
                Role::Input => _ = inputs.insert(name, upload()?),
                Role::InOut if data.contains(name) => _ = outputs.insert(name, upload()?),
                Role::Output | Role::InOut => {
                    _ = outputs.insert(name, device.zeros(spec.dtype, spec.elements())?)
                }
                _ => {}
            }
        }
        Ok(Self { stream: device.stream()?, executable, inputs, outputs, spans: Vec::new() })
    }

    fn execute(&mut self, count: usize, traces: bool) -> Result<Vec<Duration>> {
        let reads: Vec<_> = self.inputs.iter().map(|(name, buffer)| (*name, buffer)).collect();
        let mut writes: Vec<_> =
            self.outputs.iter_mut().map(|(name, buffer)| (*name, buffer)).collect();
        let time = |number| {
            if traces && number + 1 == count {
                self.spans = self.executable.profile(&self.stream, &reads, &mut writes)?;
                return Ok(self.spans.last().map_or(Duration::ZERO, |span| span.end));
            }
            let start = Instant::now();
            self.executable.execute(&self.stream, &reads, &mut writes)?;
            self.stream.synchronize().map(|()| start.elapsed())
        };
        (0..count).map(time).collect()
    }

    /// An output, or a state.
    fn result(&self, spec: &BufferSpec) -> Result<Buffer> {
        match self.outputs.get(&*spec.name) {
            Some(output) => output.slice(..),
            None => self.executable.state(&spec.name),
        }
    }
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}
