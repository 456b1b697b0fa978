//! Runs one program on a device, and judges what it left in its buffers.

use super::draft::Draft;
use super::interpret;
use super::{Outcome, Reproduction, Verdict, failed};
use crate::program::{BufferSpec, Role};
use crate::reference::Memory;
use crate::reference::array::Array;
use crate::reference::compare::{Tolerance, difference};
use crate::{Buffer, Device, Executable, Program, Result, Stream, Tensors};

/// A program, its data, and what the reference makes of them.
pub(super) struct Trial {
    program: Program,
    data: Tensors,
    expected: Memory,
    tolerance: Tolerance,
    executions: usize,
}

/// The device's copies of a trial's inputs, outputs and state, in the program's order.
pub(super) struct Bindings<'a> {
    trial: &'a Trial,
    buffers: Vec<Binding<'a>>,
}

struct Binding<'a> {
    /// The position of `spec` among the program's buffers.
    index: usize,
    spec: &'a BufferSpec,
    buffer: Buffer,
}

impl Trial {
    pub fn new(draft: &Draft) -> Result<Self> {
        let program = draft.program()?;
        let data = draft.data()?;
        let expected = interpret::run(&program, &data, draft.executions)?;
        Ok(Self {
            program,
            data,
            expected,
            tolerance: draft.tolerance,
            executions: draft.executions,
        })
    }

    pub fn initialize(&self, device: &Device) -> Result<(Executable, Bindings<'_>)> {
        let executable = self.program.initialize(device, &self.data)?;
        let mut buffers = Vec::new();
        for (index, spec) in self.program.buffers().iter().enumerate() {
            let buffer = match spec.role {
                Role::Input | Role::InOut => device.upload_tensor(self.data.get(&spec.name)?)?,
                Role::Output => device.zeros(spec.dtype, spec.elements())?,
                Role::State => executable.state(&spec.name)?,
                Role::Constant | Role::Temp => continue,
            };
            buffers.push(Binding { index, spec, buffer });
        }
        Ok((executable, Bindings { trial: self, buffers }))
    }

    /// The usual way to run a case. A failure comes with its reproduction.
    pub fn run(&self, device: &Device) -> Verdict {
        let mut verdict = self.run_twice(device);
        if let Err(Outcome::Failed(failure)) = &mut verdict {
            failure.reproduction = self.reproduction().ok();
        }
        verdict
    }

    /// Runs the program twice from the same state. Only the second run shows a plan that overwrites
    /// a constant, or that relies on a zeroed workspace.
    fn run_twice(&self, device: &Device) -> Verdict {
        let (mut executable, mut bindings) = self.initialize(device)?;
        let stream = device.stream()?;
        let mut run = |bindings: &mut Bindings<'_>| {
            for _ in 0..self.executions {
                bindings.execute(&mut executable, &stream)?;
            }
            stream.synchronize().map_err(failed)?;
            bindings.verify()
        };
        run(&mut bindings)?;
        bindings.reset(&stream, &bindings.initial_state(device)?)?;
        run(&mut bindings).map_err(|outcome| match outcome {
            Outcome::Failed(failure) => failed(format!("when run again, {}", failure.reason)),
            other => other,
        })
    }

    fn reproduction(&self) -> Result<Reproduction> {
        let mut expected = Tensors::new();
        for (spec, array) in self.program.buffers().iter().zip(&self.expected.arrays) {
            if matches!(spec.role, Role::Output | Role::State | Role::InOut) {
                expected.insert(&spec.name, array.to_tensor(spec.dtype, &spec.shape)?);
            }
        }
        Ok(Reproduction {
            program: self.program.clone(),
            data: self.data.clone(),
            executions: self.executions,
            expected,
        })
    }
}

impl Bindings<'_> {
    pub fn execute(&mut self, executable: &mut Executable, stream: &Stream) -> Verdict {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        for Binding { spec, buffer, .. } in &mut self.buffers {
            match spec.role {
                Role::Input => inputs.push((spec.name.as_str(), &*buffer)),
                Role::Output | Role::InOut => outputs.push((spec.name.as_str(), buffer)),
                Role::State | Role::Constant | Role::Temp => {}
            }
        }
        // A provider may decline only at initialize, so here even `Unsupported` is a failure.
        executable.execute(stream, &inputs, &mut outputs).map_err(failed)
    }

    /// A copy of each buffer that carries values between executions, as it was at initialize.
    pub fn initial_state(&self, device: &Device) -> Result<Vec<Buffer>> {
        let mut copies = Vec::new();
        for Binding { spec, .. } in &self.buffers {
            if matches!(spec.role, Role::State | Role::InOut) {
                copies.push(device.upload_tensor(self.trial.data.get(&spec.name)?)?);
            }
        }
        Ok(copies)
    }

    /// Enqueues putting the state back to `initial`, and the outputs to zeros.
    pub fn reset(&mut self, stream: &Stream, initial: &[Buffer]) -> Result<()> {
        let mut initial = initial.iter();
        for Binding { spec, buffer, .. } in &mut self.buffers {
            match spec.role {
                Role::State | Role::InOut => {
                    if let Some(initial) = initial.next() {
                        stream.copy(buffer, initial)?;
                    }
                }
                Role::Output => stream.zero(buffer)?,
                Role::Input | Role::Constant | Role::Temp => {}
            }
        }
        Ok(())
    }

    /// Compares the results, the guards around them and the inputs with the reference's.
    pub fn verify(&self) -> Verdict {
        let Trial { expected, tolerance, .. } = self.trial;
        for Binding { index, spec, buffer } in &self.buffers {
            let found = Array::of(&buffer.to_tensor(spec.shape.clone())?)?;
            let written = &expected.written[*index];
            if let Some(how) = difference(&found, &expected.arrays[*index], written, *tolerance)? {
                let place = if spec.role == Role::Input { "the input " } else { "" };
                return Err(failed(format!("in {place}`{}`, {how}", spec.name)));
            }
        }
        Ok(())
    }
}
