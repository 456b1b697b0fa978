//! Gives an ONNX model and a program one way to be run.

use std::collections::HashMap;

use pyo3::prelude::*;
use stream_executor::program::BufferSpec;
use stream_executor::{Error, Executable, Layout, Result};
use stream_executor_onnx::{Dimension, Session, Signature};
use stream_executor_sdk::quoted;

use crate::array::Array;
use crate::queue::Queue;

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

/// The arrays of one run, by name. The Python half has checked that each is an input.
pub type Inputs<'a> = HashMap<&'a str, &'a Array>;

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
                executable.all_reads().map(Port::of_program).collect()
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
    pub fn ready(&mut self, inputs: &Inputs<'_>, queue: &Queue) -> Result<Ready<'_>> {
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

fn missing(name: &str, wanted: &str) -> Error {
    input_error(name, format!("is missing; give it as {wanted}"))
}

fn signature(session: &Session, inputs: &Inputs<'_>, queue: &Queue) -> Result<Signature> {
    let mut signature = Signature::new();
    for port in session.model().inputs() {
        signature = match inputs.get(&*port.name) {
            Some(array) if port.is_static => signature.value(&port.name, array.to_tensor(queue)?),
            Some(array) => signature.shape(&port.name, &*array.layout.shape),
            None if port.has_default => continue,
            None => return Err(missing(&port.name, &port.type_text())),
        };
    }
    Ok(signature)
}

impl Ready<'_> {
    /// Refuses inputs that lack a buffer which the executable reads, or that do not fit it.
    fn check(&self, inputs: &Inputs<'_>) -> Result<()> {
        for spec in self.executable.all_reads() {
            let wanted = || format!("{}{:?}", spec.dtype, spec.shape);
            let array = inputs.get(&*spec.name).ok_or_else(|| missing(&spec.name, &wanted()))?;
            let Layout { dtype, shape, .. } = &array.layout;
            if *dtype != spec.dtype || *shape != spec.shape {
                let reason = format!("is {dtype}{shape:?}; give it as {}", wanted());
                return Err(input_error(&spec.name, reason));
            }
        }
        Ok(())
    }
}
