//! Runs a model at whatever shapes it is given.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::time::Instant;

use indexmap::IndexMap;
use stream_executor::program::Store;
use stream_executor::{Buffer, Device, Error, Executable, Kind, Registry, Result, Stream, Tensors};

use crate::error::quoted;
use crate::import::{Carried, ImportOptions, Precision};
use crate::model::{Model, Port};
use crate::signature::{Bindings, Shapes, Signature, no_such_port};

/// How a [`Session`] builds and keeps its executables.
#[derive(Clone, Debug)]
pub struct SessionOptions {
    precision: Precision,
    max_shapes: usize,
    allows_new_shapes: bool,
    updates_in_place: bool,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            precision: Precision::Model,
            max_shapes: 16,
            allows_new_shapes: true,
            updates_in_place: false,
        }
    }
}

impl SessionOptions {
    /// The type that an `f32` model is computed in. Its inputs and outputs keep their types.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// How many executables it keeps beside the [prepared](Session::prepare) ones, 16 by default.
    /// The one that has been unused for longest goes first. It always keeps the latest.
    #[must_use]
    pub fn max_shapes(self, max_shapes: usize) -> Self {
        Self { max_shapes, ..self }
    }

    /// Makes a run at a shape that has not been [prepared](Session::prepare) an error, so that no
    /// run ever initializes.
    #[must_use]
    pub fn only_prepared_shapes(self) -> Self {
        Self { allows_new_shapes: false, ..self }
    }

    /// Where an output is an input with a part replaced, as a cache of a fixed length is, makes the two
    /// one buffer of the [executable](Session::executable). A host that gives the same memory for both
    /// then saves a copy.
    #[must_use]
    pub fn update_in_place(self) -> Self {
        Self { updates_in_place: true, ..self }
    }
}

/// A model on a device, with an executable for each recent shape over one copy of the weights.
///
/// A run at a shape that it has not seen initializes a program, and logs that. Only the first such
/// run tunes. Later ones take the choices of a neighbouring shape, so that they are ready quickly.
pub struct Session {
    model: Model,
    stream: Stream,
    store: Store<'static>,
    options: SessionOptions,
    import_options: ImportOptions,
    /// From the one that has been unused for longest.
    entries: IndexMap<Bindings, Entry>,
    /// The value of each carried input for the next run, by the input's name.
    carried: HashMap<String, DeviceTensor>,
}

/// A session's executable for one signature.
#[derive(Debug)]
#[non_exhaustive]
pub struct SessionExecutable<'s> {
    /// Its inputs have the model's names. It lacks those whose elements it does not read.
    pub executable: &'s mut Executable,
    /// For each of the model's outputs, the name of the buffer that holds it.
    pub outputs: &'s [String],
}

struct Entry {
    executable: Executable,
    /// The buffer behind each of the model's outputs.
    outputs: Vec<String>,
    is_prepared: bool,
}

struct DeviceTensor {
    buffer: Buffer,
    shape: Vec<usize>,
}

impl Session {
    /// The kinds of library that a device needs to run any model, as [`Registry::open_for`] takes them.
    pub const KINDS: &[Kind] = &[Kind::BLAS, Kind::DNN, Kind::KERNELS];

    /// Opens a model's file on the best device of this machine.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let model = Model::open(path)?;
        let device = Registry::discover()?.open_for("auto", Self::KINDS)?;
        Self::new(&model, &device, SessionOptions::default())
    }

    /// A session on `device`, whose [options](Device::with_options) it initializes with.
    pub fn new(model: &Model, device: &Device, options: SessionOptions) -> Result<Self> {
        Ok(Self {
            model: model.clone(),
            stream: device.stream()?,
            store: Store::owning(device, Tensors::new()),
            import_options: ImportOptions {
                precision: options.precision,
                carried: Vec::new(),
                updates_in_place: options.updates_in_place,
            },
            options,
            entries: IndexMap::new(),
            carried: HashMap::new(),
        })
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// The number of executables that it holds.
    pub fn shape_count(&self) -> usize {
        self.entries.len()
    }

    /// Builds and tunes the executable for `signature` now, and keeps it for good.
    pub fn prepare(&mut self, signature: &Signature) -> Result<()> {
        let bindings = self.model.0.bind(signature)?;
        if !self.entries.get(&bindings).is_some_and(|entry| entry.is_prepared) {
            let entry = self.initialize(&bindings, true)?;
            self.entries.insert(bindings, entry);
        }
        Ok(())
    }

    /// The executable that a run with `signature` would use, for a host that has its own streams and
    /// buffers. It is built if need be.
    pub fn executable(&mut self, signature: &Signature) -> Result<SessionExecutable<'_>> {
        self.make_latest(self.model.0.bind(signature)?)?;
        let (_, entry) = self.entries.last_mut().expect("the latest executable is kept");
        Ok(SessionExecutable { executable: &mut entry.executable, outputs: &entry.outputs })
    }

    /// Makes `output` the value of `input` in the next run, without leaving the device. That is how
    /// a decoder's cache passes from step to step.
    ///
    /// A run no longer returns the output. It needs the input only the first time, and starts anew
    /// from it whenever it is given.
    pub fn carry(&mut self, output: &str, input: &str) -> Result<()> {
        let find = |name: &str, kind, ports: &[Port]| {
            let found = ports.iter().position(|port| port.name == name);
            found.ok_or_else(|| no_such_port(name, kind, ports))
        };
        let pair = Carried {
            output: find(output, "output", self.model.outputs())?,
            input: find(input, "input", self.model.inputs())?,
        };
        let port = &self.model.inputs()[pair.input];
        let carried = &mut self.import_options.carried;
        let problem = if port.is_static {
            "decides a shape or a branch, so the host has to give it"
        } else if port.dtype != self.model.outputs()[pair.output].dtype {
            "has another type than that output"
        } else if carried.iter().any(|it| it.input == pair.input || it.output == pair.output) {
            "or that output is carried already"
        } else {
            carried.push(pair);
            return Ok(());
        };
        Err(Error::argument(format!("the input {}", quoted(input)), problem))
    }

    /// [Carries](Self::carry) each output whose name starts with `present` to the input that has
    /// `past_key_values` or `past` there, as exporters name a cache. Gives the number of pairs.
    pub fn carry_cache(&mut self) -> Result<usize> {
        let model = self.model.clone();
        let mut count = 0;
        for output in model.outputs() {
            let Some(rest) = output.name.strip_prefix("present") else { continue };
            let is_its_past = |input: &&Port| {
                matches!(input.name.strip_suffix(rest), Some("past_key_values" | "past"))
            };
            if let Some(input) = model.inputs().iter().find(is_its_past) {
                self.carry(&output.name, &input.name)?;
                count += 1;
            }
        }
        Ok(count)
    }

    /// Runs the model once, and waits for its outputs. Tensors that it has no input for are ignored.
    pub fn run(&mut self, inputs: &Tensors) -> Result<Tensors> {
        let model = self.model.clone();
        let mut signature =
            model.0.signature_without(inputs, |name| self.carried.contains_key(name))?;
        for (name, tensor) in self.carried.iter().filter(|(name, _)| !inputs.contains(name)) {
            signature = signature.shape(name, &*tensor.shape);
        }
        self.make_latest(model.0.bind(&signature)?)?;
        let mut results = self.execute(inputs)?;

        let (_, entry) = self.entries.last().expect("the latest executable is kept");
        let mut outputs = Tensors::new();
        for (place, (port, buffer)) in model.outputs().iter().zip(&entry.outputs).enumerate() {
            let is_carried = self.import_options.carried.iter().any(|it| it.output == place);
            if let Some(result) = results.get(buffer).filter(|_| !is_carried) {
                outputs.insert(&port.name, result.buffer.to_tensor(&*result.shape)?);
            }
        }
        for pair in &self.import_options.carried {
            if let Some(result) = results.remove(&entry.outputs[pair.output]) {
                self.carried.insert(model.inputs()[pair.input].name.clone(), result);
            }
        }
        Ok(outputs)
    }

    /// Makes the executable for `bindings` the last of the entries, and builds it if need be.
    fn make_latest(&mut self, bindings: Bindings) -> Result<()> {
        if let Some(index) = self.entries.get_index_of(&bindings) {
            self.entries.move_index(index, self.entries.len() - 1);
            return Ok(());
        }
        if !self.options.allows_new_shapes {
            let reason =
                "have not been prepared; prepare them, or pad the inputs to a shape that is";
            return Err(Error::data(Shapes(&self.model.0, &bindings).to_string(), reason));
        }
        // The weights last as long as some executable does, so the old ones go only afterwards.
        let entry = self.initialize(&bindings, false)?;
        self.entries.insert(bindings, entry);
        let unprepared = self.entries.values().filter(|entry| !entry.is_prepared).count();
        if unprepared > self.options.max_shapes.max(1)
            && let Some(oldest) = self.entries.values().position(|entry| !entry.is_prepared)
        {
            self.entries.shift_remove_index(oldest);
            // The pool would otherwise keep buffers of every size that has come by.
            self.device().trim_memory()?;
        }
        Ok(())
    }

    fn initialize(&mut self, bindings: &Bindings, is_prepared: bool) -> Result<Entry> {
        let start = Instant::now();
        let imported = self.model.0.import(bindings, &self.import_options)?;
        let imported_after = start.elapsed();
        let tunes = is_prepared || self.entries.is_empty();
        self.store.set_options(self.stream.device().options().clone().borrow_tuning(!tunes));
        self.store.set_data(imported.constants);
        let executable = imported.program.initialize_in(&mut self.store)?;
        tracing::info!(
            "initialized {} for {} in {:.1?}, of which importing took {imported_after:.1?}",
            self.model.0.name,
            Shapes(&self.model.0, bindings),
            start.elapsed()
        );
        Ok(Entry { executable, outputs: imported.outputs, is_prepared })
    }

    /// Enqueues the latest executable, and gives the buffers that it writes, by name.
    fn execute(&mut self, inputs: &Tensors) -> Result<HashMap<String, DeviceTensor>> {
        let (_, Entry { executable, .. }) = self.entries.last_mut().expect("there is a latest one");
        let device = self.stream.device();
        let mut uploaded = HashMap::new();
        for spec in executable.all_reads() {
            if inputs.contains(&spec.name) {
                let mut buffer = device.allocate(spec.dtype, spec.elements())?;
                buffer.write_from(inputs, &spec.name, &spec.shape)?;
                uploaded.insert(spec.name.clone(), buffer);
            }
        }
        let mut results = HashMap::new();
        for spec in executable.outputs() {
            let buffer = match (uploaded.remove(&spec.name), self.carried.get_mut(&spec.name)) {
                (Some(given), _) => given,
                // The session keeps its own handle, so that a run which fails loses no cache.
                (None, Some(kept)) => kept.buffer.slice_mut(..)?,
                (None, None) => self.stream.allocate(spec.dtype, spec.elements())?,
            };
            results.insert(spec.name.clone(), DeviceTensor { buffer, shape: spec.shape.clone() });
        }

        let mut reads: Vec<_> =
            uploaded.iter().map(|(name, buffer)| (name.as_str(), buffer)).collect();
        for (name, tensor) in &self.carried {
            if !uploaded.contains_key(name) && executable.inputs().any(|spec| spec.name == *name) {
                reads.push((name, &tensor.buffer));
            }
        }
        let mut writes: Vec<_> =
            results.iter_mut().map(|(name, it)| (name.as_str(), &mut it.buffer)).collect();
        executable.execute(&self.stream, &reads, &mut writes)?;
        Ok(results)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({} on {})", self.model.0.name, self.device().name())
    }
}
