//! Gives an ONNX model and a program one way to be run.

use pyo3::prelude::*;
use stream_executor::program::{BufferSpec, Role};
use stream_executor::{Error, Executable, Kind, Result};
use stream_executor_onnx::{Dimension, Session, Signature};
use stream_executor_sdk::quoted;

use crate::array::Array;
use crate::queue::Queue;

/// What a device needs to run an ONNX model.
pub const MODEL_KINDS: [Kind; 3] = [Kind::BLAS, Kind::DNN, Kind::KERNELS];

/// The fields of the Python class `Port`.
#[derive(Clone, IntoPyObject)]
pub struct Port {
    pub name: String,
    dtype: Option<&'static str>,
    shape: Option<Vec<Axis>>,
}

#[derive(Clone, IntoPyObject)]
enum Axis {
    Fixed(usize),
    Open(Option<String>),
}

impl Port {
    pub fn of_model(port: &stream_executor_onnx::Port) -> Self {
        let axis = |dimension: &Dimension| match dimension {
            Dimension::Fixed(length) => Axis::Fixed(*length),
            Dimension::Named(name) => Axis::Open(Some(name.clone())),
            Dimension::Unknown => Axis::Open(None),
        };
        Self {
            name: port.name.clone(),
            dtype: port.dtype.as_ref().ok().map(|dtype| dtype.name()),
            shape: port.shape.as_ref().map(|shape| shape.iter().map(axis).collect()),
        }
    }

    pub fn of_program(spec: &BufferSpec) -> Self {
        let shape = spec.shape.iter().copied().map(Axis::Fixed).collect();
        Self { name: spec.name.clone(), dtype: Some(spec.dtype.name()), shape: Some(shape) }
    }
}

pub struct Input<'a> {
    pub name: &'a str,
    pub array: &'a Array,
}

pub enum Runner {
    Model(Box<Session>),
    Program { executable: Box<Executable>, outputs: Vec<String> },
}

/// An executable, and the name of its buffer for each output.
pub struct Ready<'a> {
    pub executable: &'a mut Executable,
    pub outputs: &'a [String],
}

impl Runner {
    pub fn of_program(executable: Executable) -> Self {
        let outputs = executable.outputs().map(|spec| spec.name.clone()).collect();
        Self::Program { executable: Box::new(executable), outputs }
    }

    pub fn inputs(&self) -> Vec<Port> {
        match self {
            Self::Model(session) => session.model().inputs().iter().map(Port::of_model).collect(),
            Self::Program { executable, .. } => {
                let updated = executable.outputs().filter(|spec| spec.role == Role::InOut);
                executable.inputs().chain(updated).map(Port::of_program).collect()
            }
        }
    }

    pub fn outputs(&self) -> Vec<Port> {
        match self {
            Self::Model(session) => session.model().outputs().iter().map(Port::of_model).collect(),
            Self::Program { executable, .. } => {
                executable.outputs().map(Port::of_program).collect()
            }
        }
    }

    /// The executable for these inputs, which is built if need be.
    pub fn ready(&mut self, inputs: &[Input<'_>], queue: &Queue) -> Result<Ready<'_>> {
        let ready = match self {
            Self::Model(session) => {
                let signature = signature(session, inputs, queue)?;
                let found = session.executable(&signature)?;
                Ready { executable: found.executable, outputs: found.outputs }
            }
            Self::Program { executable, outputs } => Ready { executable, outputs },
        };
        ready.check(inputs)?;
        Ok(ready)
    }
}

fn input_error(name: &str, reason: String) -> Error {
    Error::data(format!("the input {}", quoted(name)), reason)
}

fn signature(session: &Session, inputs: &[Input<'_>], queue: &Queue) -> Result<Signature> {
    let ports = session.model().inputs();
    if let Some(port) =
        ports.iter().find(|port| !port.has_default && inputs.iter().all(|it| it.name != port.name))
    {
        return Err(input_error(
            &port.name,
            format!("is missing; give it as {}", port.type_text()),
        ));
    }
    let mut signature = Signature::new();
    for Input { name, array } in inputs {
        signature = if ports.iter().any(|port| port.is_static && port.name == *name) {
            signature.value(name, array.to_tensor(queue)?)
        } else {
            signature.shape(name, &*array.layout.shape)
        };
    }
    Ok(signature)
}

impl Ready<'_> {
    /// Refuses inputs that lack a buffer which the executable reads, or that do not fit it.
    fn check(&self, inputs: &[Input<'_>]) -> Result<()> {
        let updated = self.executable.outputs().filter(|spec| spec.role == Role::InOut);
        for spec in self.executable.inputs().chain(updated) {
            let wanted = || format!("{}{:?}", spec.dtype, spec.shape);
            let reason = match inputs
                .iter()
                .find(|input| input.name == spec.name)
                .map(|it| &it.array.layout)
            {
                Some(layout) if layout.dtype == spec.dtype && layout.shape == spec.shape => {
                    continue;
                }
                Some(layout) => {
                    format!("is {}{:?}; give it as {}", layout.dtype, layout.shape, wanted())
                }
                None => format!("is missing; give it as {}", wanted()),
            };
            return Err(input_error(&spec.name, reason));
        }
        Ok(())
    }
}
