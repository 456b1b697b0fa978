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

/// The buffers of a trial that the host can see on a device, in the program's order.
pub(super) struct Bindings<'a> {
    trial: &'a Trial,
    buffers: Vec<(usize, &'a BufferSpec, Buffer)>,
}

impl Trial {
    pub fn new(draft: &Draft) -> Result<Self> {
        let (program, data) = (draft.program()?, draft.data()?);
        let expected = interpret::run(&program, &data, draft.executions)?;
        let (tolerance, executions) = (draft.tolerance, draft.executions);
        Ok(Self { program, data, expected, tolerance, executions })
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
            buffers.push((index, spec, buffer));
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

    /// Only a second run shows a plan that spoils a constant, or counts on a clean workspace.
    fn run_twice(&self, device: &Device) -> Verdict {
        let (mut executable, mut bindings) = self.initialize(device)?;
        let stream = device.stream()?;
        let mut run = |bindings: &mut Bindings<'_>| {
            (0..self.executions).try_for_each(|_| bindings.execute(&mut executable, &stream))?;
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
        let expected = (self.program.buffers().iter().zip(&self.expected.arrays))
            .filter(|(spec, _)| matches!(spec.role, Role::Output | Role::State))
            .map(|(spec, array)| Ok((&*spec.name, array.to_tensor(spec.dtype, &spec.shape)?)));
        Ok(Reproduction {
            program: self.program.clone(),
            data: self.data.clone(),
            executions: self.executions,
            expected: expected.collect::<Result<_>>()?,
        })
    }
}

impl Bindings<'_> {
    pub fn execute(&mut self, executable: &mut Executable, stream: &Stream) -> Verdict {
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for (_, spec, buffer) in &mut self.buffers {
            match spec.role {
                Role::Input => inputs.push((spec.name.as_str(), &*buffer)),
                Role::Output => outputs.push((spec.name.as_str(), buffer)),
                _ => {}
            }
        }
        // Initialize was the time to decline, so now even `Unsupported` is a failure.
        executable.execute(stream, &inputs, &mut outputs).map_err(failed)
    }

    /// A copy of each state buffer as it was at initialize.
    pub fn initial_state(&self, device: &Device) -> Result<Vec<Buffer>> {
        let state = self.buffers.iter().filter(|(_, spec, _)| spec.role == Role::State);
        state.map(|(_, spec, _)| device.upload_tensor(self.trial.data.get(&spec.name)?)).collect()
    }

    /// Enqueues putting the state back to `initial`, and the outputs to zeros.
    pub fn reset(&mut self, stream: &Stream, initial: &[Buffer]) -> Result<()> {
        let mut initial = initial.iter();
        self.buffers.iter_mut().try_for_each(|(_, spec, buffer)| match spec.role {
            Role::State => initial.next().map_or(Ok(()), |initial| stream.copy(buffer, initial)),
            Role::Output => stream.zero(buffer),
            _ => Ok(()),
        })
    }

    /// Compares the results, the guards around them and the inputs with the reference's.
    pub fn verify(&self) -> Verdict {
        let Trial { expected: Memory { arrays, written }, tolerance, .. } = self.trial;
        self.buffers.iter().try_for_each(|&(index, spec, ref buffer)| {
            let found = Array::of(&buffer.to_tensor(spec.shape.clone())?)?;
            let place = if spec.role == Role::Input { "the input " } else { "" };
            match difference(&found, &arrays[index], &written[index], *tolerance) {
                Some(difference) => Err(failed(format!("in {place}`{}`, {difference}", spec.name))),
                None => Ok(()),
            }
        })
    }
}
