//! Runs one partition on the tensors that ONNX Runtime has for it.

use std::ptr;

use parking_lot::Mutex;
use stream_executor::{Buffer, Error, Executable, Result, Stream};
use stream_executor_onnx::{Dimension, Model, Port, Session, SessionExecutable, Signature};

use crate::api::{self, ComputeTable, Handle, Status, api};
use crate::log::Log;
use crate::value::Value;

#[repr(C)]
pub(crate) struct Compiled {
    table: ComputeTable,
    /// Its inputs and outputs are those of the fused node, in order.
    model: Model,
    /// Runs take turns at enqueueing. They wait for their results side by side.
    session: Mutex<Session>,
    stream: Stream,
    log: Log,
}

/// The `OrtKernelContext` of one run.
struct Context(Handle);

impl Context {
    fn input(&self, index: usize) -> Result<Value<'_>> {
        // SAFETY: the context is alive, and has this tensor until the run ends.
        unsafe { Value::new(api::get(|out| api().KernelContext_GetInput(self.0, index, out))?) }
    }

    fn output(&self, index: usize, shape: &[usize]) -> Result<Value<'_>> {
        let sizes: Vec<_> = shape.iter().map(|&size| size as i64).collect();
        // SAFETY: the context is alive, and has this tensor until the run ends.
        unsafe {
            Value::new(api::get(|out| {
                api().KernelContext_GetOutput(self.0, index, sizes.as_ptr(), sizes.len(), out)
            })?)
        }
    }
}

/// One of a run's outputs.
struct Output<'a> {
    value: Value<'a>,
    buffer: Buffer,
    /// Whether the buffer is the value's own memory.
    is_direct: bool,
}

/// Waits for the stream when it is dropped, so that not even a failed run leaves work on ONNX Runtime's
/// memory.
struct Drain<'a>(&'a Stream);

impl Drop for Drain<'_> {
    fn drop(&mut self) {
        // The run already has an error to report.
        _ = self.0.synchronize();
    }
}

fn is_fixed(port: &Port) -> bool {
    let has_sizes = |shape: &Vec<_>| shape.iter().all(|it| matches!(it, Dimension::Fixed(_)));
    !port.is_static && port.shape.as_ref().is_some_and(has_sizes)
}

impl Compiled {
    /// If the model fixes its shapes, this builds every plan.
    pub fn new(mut session: Session, log: Log) -> Result<Self> {
        let table = ComputeTable {
            version: api::VERSION,
            CreateState: Some(create_state),
            Compute: Some(compute),
            ReleaseState: Some(release_state),
        };
        let model = session.model().clone();
        if model.inputs().iter().all(is_fixed) {
            session.prepare(&Signature::new())?;
        }
        let stream = session.device().stream()?;
        Ok(Self { table, model, session: Mutex::new(session), stream, log })
    }

    fn signature(&self, inputs: &[Value<'_>]) -> Result<Signature> {
        let mut signature = Signature::new();
        for (port, value) in self.model.inputs().iter().zip(inputs) {
            let Some(dtype) = value.dtype().filter(|&dtype| port.dtype == Ok(dtype)) else {
                let reason = format!(
                    "has another type than the {} that the model declares; correct that",
                    port.type_text()
                );
                return Err(Error::data(format!("the value {:?}", port.name), reason));
            };
            signature = if port.is_static {
                signature.value(&port.name, value.to_tensor(dtype, &value.shape)?)
            } else {
                signature.shape(&port.name, &*value.shape)
            };
        }
        Ok(signature)
    }

    /// A buffer for each input that `executable` reads: the input's own memory, or a copy.
    ///
    /// # Safety
    /// All work that uses the buffers ends while `inputs` live.
    unsafe fn on_device(
        &self,
        inputs: &[Value<'_>],
        executable: &Executable,
    ) -> Result<Vec<(&str, Buffer)>> {
        let mut buffers = Vec::new();
        let mut names = Vec::new();
        let mut elsewhere = Vec::new();
        for (port, value) in self.model.inputs().iter().zip(inputs) {
            let name = port.name.as_str();
            let Some(spec) = executable.reads(name) else { continue };
            // SAFETY: the caller waits for the work.
            if let Some(buffer) = unsafe { value.adopt_on(self.stream.device(), spec.dtype) }? {
                buffers.push((name, buffer));
            } else {
                names.push(name);
                elsewhere.push((spec.dtype, value.bytes()?));
            }
        }
        let arrays: Vec<_> = elsewhere.iter().map(|(dtype, bytes)| (*dtype, &**bytes)).collect();
        buffers.extend(names.into_iter().zip(self.stream.upload_all(&arrays)?));
        Ok(buffers)
    }

    /// # Safety
    /// The work that this enqueues ends while `inputs` and the results live.
    unsafe fn enqueue<'c>(
        &self,
        context: &'c Context,
        inputs: &[Value<'c>],
    ) -> Result<Vec<Output<'c>>> {
        let signature = self.signature(inputs)?;
        let device = self.stream.device();
        let mut session = self.session.lock();
        let SessionExecutable { executable, outputs: names, .. } =
            session.executable(&signature)?;

        // SAFETY: the caller waits for the work.
        let read = unsafe { self.on_device(inputs, executable) }?;
        let mut outputs = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let spec = executable.output(name)?;
            let value = context.output(index, &spec.shape)?;
            // SAFETY: the caller waits for the work.
            outputs.push(match unsafe { value.adopt_on(device, spec.dtype) }? {
                Some(buffer) => Output { value, buffer, is_direct: true },
                None => Output {
                    value,
                    buffer: self.stream.allocate(spec.dtype, spec.elements())?,
                    is_direct: false,
                },
            });
        }

        let reads: Vec<_> = read.iter().map(|(name, buffer)| (*name, buffer)).collect();
        let buffers = outputs.iter_mut().map(|output| &mut output.buffer);
        let mut writes: Vec<_> = names.iter().map(String::as_str).zip(buffers).collect();
        executable.execute_staged(&self.stream, &reads, &mut writes)?;
        Ok(outputs)
    }

    fn run(&self, context: &Context) -> Result<()> {
        let inputs = (0..self.model.inputs().len()).map(|index| context.input(index));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let drain = Drain(&self.stream);
        // SAFETY: the tensors outlive this call, which waits for the work: below, or else in `drain`.
        let mut outputs = unsafe { self.enqueue(context, &inputs) }?;
        let for_host = outputs
            .iter_mut()
            .filter_map(|output| Some((&output.buffer, output.value.host_bytes_mut()?)));
        // This is the wait for the work, even if no output is on the host.
        self.stream.download_all(&mut for_host.collect::<Vec<_>>())?;
        std::mem::forget(drain);
        for Output { mut value, buffer, is_direct } in outputs {
            let is_on_another_gpu = !is_direct && !value.is_on_host();
            if is_on_another_gpu {
                value.fill_from(&buffer)?;
            }
        }
        Ok(())
    }
}

/// All that a partition needs is in its `Compiled`.
unsafe extern "C" fn create_state(this: Handle, _context: Handle, state: *mut Handle) -> Status {
    // SAFETY: ONNX Runtime passes a place for the result.
    unsafe { *state = this };
    ptr::null_mut()
}

extern "C" fn release_state(_: Handle, _: Handle) {}

unsafe extern "C" fn compute(this: Handle, _state: Handle, context: Handle) -> Status {
    // SAFETY: ONNX Runtime passes the partition whose table it has called.
    let this = unsafe { &*this.cast::<Compiled>() };
    this.log.callback(|| this.run(&Context(context)))
}
