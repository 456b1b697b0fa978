//! A model on a device, which threads share.

use std::collections::HashMap;
use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::PyCapsule;
use stream_executor::{Buffer, Device, Error, Kind, Options, Program, Result, Tensors, dlpack};
use stream_executor_onnx::{Session, SessionOptions};

use crate::array::{Array, layout_of};
use crate::interpreter::{DropDetached, Failure, Interrupt, detached, interruptible};
use crate::queue::Queue;
use crate::registry;
use crate::runner::{Inputs, Port, Ready, Runner};

/// How many of the callers' streams a model keeps adopted.
const MAX_STREAMS: usize = 64;

type Named = (PyBackedStr, Py<Array>);

#[derive(FromPyObject)]
enum Source {
    Bytes(PyBackedBytes),
    File(PathBuf),
}

/// The keyword arguments of `load`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    is_program: bool,
    weight_files: Vec<PathBuf>,
    weights: Vec<Named>,
    device: String,
    precision: String,
    tuning_budget: f64,
    deterministic: bool,
    winograd: bool,
    max_shapes: usize,
}

impl Settings {
    fn open_device(&self, kinds: &[Kind], interrupt: Arc<Interrupt>) -> Result<Device> {
        let budget = Duration::try_from_secs_f64(self.tuning_budget);
        let budget = budget.map_err(|_| {
            Error::argument("`tuning_budget`", "is negative or not finite; give seconds")
        })?;
        let options = Options::default()
            .tuning_budget(budget)
            .deterministic(self.deterministic)
            .winograd(self.winograd)
            .cancel_when(move || interrupt.is_raised());
        Ok(registry()?.open_for(&self.device, kinds)?.with_options(options))
    }

    fn read_weights(&self, queue: &Queue) -> Result<Tensors> {
        let mut weights = Tensors::new();
        for file in &self.weight_files {
            weights.merge(Tensors::open(file)?);
        }
        for (name, array) in &self.weights {
            weights.insert(&**name, array.get().to_tensor(queue)?);
        }
        Ok(weights)
    }

    fn load(&self, source: &Source, interrupt: &Arc<Interrupt>) -> Result<Loaded> {
        if self.is_program {
            let program = match source {
                Source::Bytes(bytes) => Program::from_json(bytes),
                Source::File(path) => Program::open(path),
            }?;
            let queue =
                Queue::new(self.open_device(&program.kinds(), interrupt.clone())?.stream()?);
            let executable =
                program.initialize(queue.stream.device(), &self.read_weights(&queue)?)?;
            return Ok(Loaded::new(Runner::of_program(executable), queue));
        }
        let queue = Queue::new(self.open_device(Session::KINDS, interrupt.clone())?.stream()?);
        let model = match source {
            Source::Bytes(bytes) => {
                stream_executor_onnx::Model::from_parts(bytes, &self.read_weights(&queue)?)
            }
            Source::File(path) => stream_executor_onnx::Model::open(path),
        }?;
        let options = SessionOptions::default()
            .precision(self.precision.parse()?)
            .max_shapes(self.max_shapes);
        let session = Session::new(&model, queue.stream.device(), options)?;
        Ok(Loaded::new(Runner::Model(Box::new(session)), queue))
    }
}

struct Loaded {
    /// Threads take turns at enqueueing. They wait for their results side by side.
    runner: Mutex<Runner>,
    queue: Arc<Queue>,
    /// The callers' streams, by their handles.
    adopted: Mutex<HashMap<usize, Arc<Queue>>>,
}

/// A framework's stream: the vendor's handle, and the object that keeps that valid.
#[derive(FromPyObject)]
struct CallersStream(usize, Py<PyAny>);

impl Loaded {
    fn new(runner: Runner, queue: Queue) -> Self {
        Self { runner: Mutex::new(runner), queue: Arc::new(queue), adopted: Mutex::default() }
    }

    fn queue(&self, callers: Option<CallersStream>) -> Result<Arc<Queue>> {
        let Some(CallersStream(handle, owner)) = callers else { return Ok(self.queue.clone()) };
        let mut adopted = self.adopted.lock();
        if let Some(queue) = adopted.get(&handle) {
            return Ok(queue.clone());
        }
        if adopted.len() == MAX_STREAMS {
            adopted.clear();
        }
        let raw: *mut c_void = ptr::with_exposed_provenance_mut(handle);
        // SAFETY: the Python half gives the current stream of the device that the inputs are on, which
        // DLPack has shown to be ours. It has refused one that is being captured.
        let stream = unsafe { self.queue.stream.device().adopt_stream(raw, owner) }?;
        let queue = Arc::new(Queue::new(stream));
        adopted.insert(handle, queue.clone());
        Ok(queue)
    }
}

#[pyclass(frozen, module = "stream_executor._native")]
pub struct Model {
    loaded: DropDetached<Loaded>,
    interrupt: Arc<Interrupt>,
    #[pyo3(get)]
    inputs: Vec<Port>,
    #[pyo3(get)]
    outputs: Vec<Port>,
}

impl Model {
    fn own_device(&self) -> &Device {
        self.loaded.queue.stream.device()
    }

    /// Calls `body` with the executable for `inputs`, while no other thread has it.
    fn with_ready<T>(
        &self,
        inputs: &Inputs<'_>,
        queue: &Queue,
        body: impl FnOnce(Ready<'_>) -> Result<T>,
    ) -> Result<T, Failure> {
        Interrupt::refuse_handler()?;
        let mut runner = self.loaded.runner.lock();
        self.interrupt.watch(|| body(runner.ready(inputs, queue)?))
    }
}

fn inputs_of(named: &[Named]) -> Inputs<'_> {
    named.iter().map(|(name, array)| (&**name, array.get())).collect()
}

/// Enqueues one execution. Gives the buffer that it writes for each of `outputs`.
fn enqueue(
    Ready { executable, outputs: names }: Ready<'_>,
    queue: &Queue,
    inputs: &Inputs<'_>,
    outputs: &[Py<Array>],
) -> Result<Vec<Buffer>> {
    let mut read = Vec::new();
    let mut host_names = Vec::new();
    let mut host_arrays = Vec::new();
    for (&name, array) in inputs.iter().filter(|(name, _)| executable.reads(name).is_some()) {
        if let Some(bytes) = array.host_bytes() {
            host_names.push(name);
            host_arrays.push((array.layout.dtype, bytes));
        } else {
            read.push((name, array.to_dense(queue)?));
        }
    }
    read.extend(host_names.into_iter().zip(queue.stream.upload_all(&host_arrays)?));
    let mut targets =
        outputs.iter().map(|it| it.get().target(&queue.stream)).collect::<Result<Vec<_>>>()?;
    let reads: Vec<_> = read.iter().map(|(name, buffer)| (*name, buffer)).collect();
    let mut writes: Vec<_> = names.iter().map(String::as_str).zip(&mut targets).collect();
    executable.execute_staged(&queue.stream, &reads, &mut writes)?;
    Ok(targets)
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, source: Source, settings: Settings) -> PyResult<Self> {
        let interrupt = Arc::<Interrupt>::default();
        interruptible(py, || {
            Interrupt::refuse_handler()?;
            interrupt.watch(|| {
                let loaded = settings.load(&source, &interrupt)?;
                let inputs = loaded.runner.lock().inputs();
                let outputs = loaded.runner.lock().outputs();
                Ok(Self {
                    loaded: DropDetached::new(loaded),
                    interrupt: interrupt.clone(),
                    inputs,
                    outputs,
                })
            })
        })
    }

    #[getter]
    fn device(&self) -> &str {
        self.own_device().name()
    }

    /// DLPack's type and number of its device, if that has any.
    #[getter]
    fn dlpack_device(&self) -> Option<(i32, i32)> {
        dlpack::place_of(self.own_device()).ok()
    }

    /// The vendor's handle of its own stream.
    fn stream_handle(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || Ok(self.loaded.queue.stream.as_raw()?.expose_provenance()))
    }

    fn adopt(&self, capsule: &Bound<'_, PyCapsule>) -> PyResult<Array> {
        Array::from_capsule(self.own_device(), capsule)
    }

    fn upload(&self, py: Python<'_>, array: &Array) -> PyResult<Array> {
        detached(py, || {
            Ok(Array::on_device(array.to_dense(&self.loaded.queue)?, array.layout.clone()))
        })
    }

    fn empty(&self, py: Python<'_>, dtype: &str, shape: Vec<usize>) -> PyResult<Array> {
        detached(py, || {
            let layout = layout_of(dtype, shape)?;
            Ok(Array::on_device(
                self.loaded.queue.stream.allocate(layout.dtype, layout.len())?,
                layout,
            ))
        })
    }

    /// Builds the executable for `inputs`, if there is none. Gives the type and shape of each output.
    fn plan(
        &self,
        py: Python<'_>,
        inputs: Vec<Named>,
        stream: Option<CallersStream>,
    ) -> PyResult<Vec<(&'static str, Vec<usize>)>> {
        interruptible(py, || {
            self.with_ready(&inputs_of(&inputs), &*self.loaded.queue(stream)?, |ready| {
                let describe = |name: &String| {
                    let spec = ready.executable.output(name)?;
                    Ok((spec.dtype.name(), spec.shape.clone()))
                };
                ready.outputs.iter().map(describe).collect()
            })
        })
    }

    /// Enqueues one execution into dense `outputs`, and waits for those of them that are on the host.
    fn execute(
        &self,
        py: Python<'_>,
        inputs: Vec<Named>,
        outputs: Vec<Py<Array>>,
        stream: Option<CallersStream>,
    ) -> PyResult<()> {
        interruptible(py, || {
            let queue = self.loaded.queue(stream)?;
            let inputs = inputs_of(&inputs);
            let targets = self
                .with_ready(&inputs, &queue, |ready| enqueue(ready, &queue, &inputs, &outputs))?;
            let mut for_host = Vec::new();
            for (output, target) in outputs.iter().zip(&targets) {
                // SAFETY: the Python half has just made each output, and gives it once.
                if let Some(bytes) = unsafe { output.get().host_bytes_mut() }? {
                    for_host.push((target, bytes));
                }
            }
            if !for_host.is_empty() {
                queue.stream.download_all(&mut for_host)?;
            }
            Ok(())
        })
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.loaded.queue.stream.synchronize())
    }
}
