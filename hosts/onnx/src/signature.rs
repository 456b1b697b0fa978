//! What an executable is built for.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use stream_executor::{Error, Layout, Result, Tensor, Tensors};

use crate::error::quoted;
use crate::limits::{MAX_AXIS, MAX_STATIC_INPUT};
use crate::model::{Contents, Dimension, Model, Port};

/// The shapes of a model's inputs, and the values of its [static](Port::is_static) ones.
///
/// An input may be left out if the model fixes its shape, or has a default for it.
///
/// ```
/// # use stream_executor_onnx::Signature;
/// let signature = Signature::new().shape("input_ids", [1, 128]).shape("attention_mask", [1, 128]);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Signature {
    shapes: HashMap<String, Vec<usize>>,
    values: Tensors,
}

impl Signature {
    /// A signature that names no input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the shape of an input.
    #[must_use]
    pub fn shape(mut self, name: &str, shape: impl Into<Vec<usize>>) -> Self {
        self.shapes.insert(name.to_owned(), shape.into());
        self
    }

    /// Gives the value of an input. Only its shape counts, unless the input is static.
    #[must_use]
    pub fn value(mut self, name: &str, value: Tensor) -> Self {
        let shape = value.shape().to_vec();
        self.values.insert(name, value);
        self.shape(name, shape)
    }
}

/// How one input is given.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Binding {
    pub layout: Layout,
    /// The bytes of a static input.
    pub value: Option<Vec<u8>>,
}

/// A signature that has been checked against a model. It has an entry for each of the model's
/// inputs, which is `None` for one that is not given.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bindings(pub Vec<Option<Binding>>);

fn invalid(name: &str, reason: String) -> Error {
    Error::data(format!("the input {}", quoted(name)), reason)
}

/// The error for a name that none of `ports` has. `kind` is `input` or `output`.
pub(crate) fn no_such_port(name: &str, kind: &str, ports: &[Port]) -> Error {
    let required = ports.iter().filter(|port| !port.has_default);
    let known: Vec<_> = required.take(16).map(|port| quoted(&port.name)).collect();
    Error::argument(
        quoted(name),
        format!("is no {kind} of the model, which has [{}]", known.join(", ")),
    )
}

impl Model {
    /// The signature of `inputs`. Tensors that are no input of the model are ignored.
    pub fn signature(&self, inputs: &Tensors) -> Result<Signature> {
        self.0.signature_without(inputs, |_| false)
    }
}

impl Contents {
    /// As [`Model::signature`], except that an input need not be given if it `is_elsewhere`.
    pub fn signature_without(
        &self,
        inputs: &Tensors,
        is_elsewhere: impl Fn(&str) -> bool,
    ) -> Result<Signature> {
        let mut signature = Signature::new();
        for Port { name, dtype, has_default, .. } in &self.inputs {
            let Ok(dtype) = *dtype else { continue };
            if !inputs.contains(name) && (*has_default || is_elsewhere(name)) {
                continue;
            }
            let tensor = inputs.get(name)?;
            let converts = tensor.dtype().is_float() && dtype.is_float();
            if tensor.dtype() != dtype && !converts {
                return Err(invalid(
                    name,
                    format!("is {}, but the model needs {dtype}", tensor.dtype()),
                ));
            }
            signature = signature.value(name, tensor.clone());
        }
        Ok(signature)
    }

    pub fn bind(&self, signature: &Signature) -> Result<Bindings> {
        let mut unknown: BTreeSet<_> = signature.shapes.keys().collect();
        for port in &self.inputs {
            unknown.remove(&port.name);
        }
        if let Some(name) = unknown.first() {
            return Err(no_such_port(name, "input", &self.inputs));
        }
        self.inputs.iter().map(|port| bind(port, signature)).collect::<Result<_>>().map(Bindings)
    }

    /// The error for inputs that give one named axis two lengths. Models often reuse a name for
    /// unrelated axes, so this only explains a failure, and is not checked ahead.
    pub fn disagreement(&self, bindings: &Bindings) -> Option<Error> {
        let mut seen = HashMap::new();
        for (port, binding) in self.inputs.iter().zip(&bindings.0) {
            let Some((declared, binding)) = port.shape.as_ref().zip(binding.as_ref()) else {
                continue;
            };
            for (dimension, &size) in declared.iter().zip(&binding.layout.shape) {
                let Dimension::Named(axis) = dimension else { continue };
                let (first, length) = *seen.entry(axis).or_insert((&port.name, size));
                if length != size {
                    let reason = format!(
                        "has a {} of {size}, but {} has {length}",
                        quoted(axis),
                        quoted(first)
                    );
                    return Some(invalid(&port.name, reason));
                }
            }
        }
        None
    }
}

fn bind(port: &Port, signature: &Signature) -> Result<Option<Binding>> {
    let name = &port.name;
    let Ok(dtype) = port.dtype else { return Ok(None) };
    let fixed = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => Some(*size),
        Dimension::Named(_) | Dimension::Unknown => None,
    };
    let shape = match signature.shapes.get(name) {
        Some(shape) => Some(shape.clone()),
        None if port.has_default => return Ok(None),
        None => port.shape.as_ref().and_then(|shape| shape.iter().map(fixed).collect()),
    };
    let declared = || port.type_text();
    let shape =
        shape.ok_or_else(|| invalid(name, format!("is {}, so it needs a shape", declared())))?;
    if shape.len() > Layout::MAX_RANK {
        let reason = format!("it has more than the limit of {} axes", Layout::MAX_RANK);
        return Err(Error::unsupported(format!("the input {}", quoted(name)), reason));
    }
    let fits = |declared: &Vec<Dimension>| {
        let mut axes = declared.iter().map(fixed).zip(&shape);
        declared.len() == shape.len()
            && axes.all(|(fixed, &size)| fixed.is_none_or(|it| it == size))
    };
    if !port.shape.as_ref().is_none_or(fits) {
        return Err(invalid(
            name,
            format!("has the shape {shape:?}, but the model needs {}", declared()),
        ));
    }
    let layout = Layout::dense(dtype, shape);
    if layout.validate().is_err() || layout.shape.iter().any(|&size| size > MAX_AXIS) {
        return Err(invalid(name, format!("is {layout}, which is too large")));
    }

    let mut value = None;
    if port.is_static && layout.len() <= MAX_STATIC_INPUT {
        if !signature.values.contains(name) {
            return Err(invalid(
                name,
                "decides a shape or a branch, so it needs a value".to_owned(),
            ));
        }
        value = Some(signature.values.get_as(name, dtype, &layout.shape)?.bytes()?.into_owned());
    }
    Ok(Some(Binding { layout, value }))
}

/// The shapes of some bindings, for a message.
pub(crate) struct Shapes<'a>(pub &'a Contents, pub &'a Bindings);

impl fmt::Display for Shapes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 8;
        let Self(model, Bindings(bindings)) = self;
        let given =
            model.inputs.iter().zip(bindings).filter_map(|(port, it)| Some((port, it.as_ref()?)));
        let texts = given.map(|(port, it)| format!("{} {:?}", quoted(&port.name), it.layout.shape));
        let mut texts: Vec<_> = texts.take(MAX_SHOWN + 1).collect();
        if let Some(extra) = texts.get_mut(MAX_SHOWN) {
            "...".clone_into(extra);
        }
        write!(f, "the inputs [{}]", texts.join(", "))
    }
}
