//! Runs any program on fixed inputs, for tests and benchmarks.

use stream_executor::program::{BufferSpec, Role};
use stream_executor::{Buffer, Device, Executable, Program, Result, Stream, Tensors};

/// An initialized program, with its inputs and outputs on the device.
#[derive(Debug)]
pub struct Harness {
    executable: Executable,
    stream: Stream,
    inputs: Vec<(BufferSpec, Buffer)>,
    outputs: Vec<(BufferSpec, Buffer)>,
}

impl Harness {
    /// Takes the constants, the inputs and the first values of each `inout` buffer from `data`.
    pub fn new(program: &Program, device: &Device, data: &Tensors) -> Result<Self> {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        for spec in program.buffers() {
            let upload =
                || device.upload_tensor(&data.get_as(&spec.name, spec.dtype, &spec.shape)?);
            if spec.role == Role::Input {
                inputs.push((spec.clone(), upload()?));
            } else if spec.role == Role::InOut {
                outputs.push((spec.clone(), upload()?));
            } else if spec.role == Role::Output {
                outputs.push((spec.clone(), device.zeros(spec.dtype, spec.elements())?));
            }
        }
        let executable = program.initialize(device, data)?;
        Ok(Self { executable, stream: device.stream()?, inputs, outputs })
    }

    /// Executes the program once, and waits for it.
    pub fn run(&mut self) -> Result<()> {
        self.with_buffers(|executable, stream, inputs, outputs| {
            executable.execute(stream, inputs, outputs)?;
            stream.synchronize()
        })
    }

    /// Lends the executable with its stream, inputs and outputs.
    pub fn with_buffers<T>(
        &mut self,
        call: impl FnOnce(&mut Executable, &Stream, &[(&str, &Buffer)], &mut [(&str, &mut Buffer)]) -> T,
    ) -> T {
        let inputs: Vec<_> = self.inputs.iter().map(|(spec, b)| (&*spec.name, b)).collect();
        let mut outputs: Vec<_> =
            self.outputs.iter_mut().map(|(spec, b)| (&*spec.name, b)).collect();
        call(&mut self.executable, &self.stream, &inputs, &mut outputs)
    }

    /// The initialized program.
    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// The outputs of the last run.
    pub fn outputs(&self) -> Result<Tensors> {
        let outputs = self.outputs.iter();
        outputs.map(|(spec, buffer)| Ok((&spec.name, buffer.to_tensor(&*spec.shape)?))).collect()
    }
}
