//! What `run` needs to take an ONNX model.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use clap::Args;
use stream_executor::{DType, Error, Layout, Result, Tensor, Tensors};
use stream_executor_onnx::{Dimension, ImportOptions, Imported, Model, Port, Precision};

/// The length of an axis that the model leaves open and no flag gives, unless it is the first.
const DEFAULT_LENGTH: usize = 128;

/// Whether a file is to be read as ONNX. A model starts with the key of its version, which no text
/// starts with. A pipe is known only by its name, since reading it would use it up.
pub fn is_model(path: &Path) -> bool {
    let mut first = [0];
    let mut starts_as_model =
        || File::open(path).and_then(|mut it| it.read_exact(&mut first)).is_ok() && first == [8];
    path.extension().is_some_and(|it| it.eq_ignore_ascii_case("onnx"))
        || (path.is_file() && starts_as_model())
}

#[derive(Args)]
#[command(next_help_heading = "Options for an ONNX model")]
pub struct ModelFlags {
    /// Compute an f32 model in f16 or bf16; its inputs and outputs keep their types
    #[arg(long, value_name = "TYPE")]
    precision: Option<Precision>,
    /// Without --data: the length of a named axis, as in batch=8, or an input's shape, as in x=1,3,224,224
    #[arg(long = "size", value_name = "NAME=SIZES", value_parser = size, conflicts_with = "data")]
    sizes: Vec<Size>,
}

#[derive(Clone)]
struct Size {
    name: String,
    lengths: Vec<usize>,
}

fn size(text: &str) -> Result<Size, &'static str> {
    const EXPECTED: &str = "expected NAME=SIZES, as in batch=8 or x=1,3,224,224";
    let (name, lengths) = text.rsplit_once('=').ok_or(EXPECTED)?;
    let lengths = lengths.split_terminator([',', 'x']).map(|length| length.trim().parse());
    Ok(Size {
        name: name.to_owned(),
        lengths: lengths.collect::<Result<_, _>>().map_err(|_| EXPECTED)?,
    })
}

impl ModelFlags {
    /// Refuses these flags, for a program that is no model.
    pub fn refuse(&self) -> Result<()> {
        if self.precision.is_none() && self.sizes.is_empty() {
            return Ok(());
        }
        Err(Error::argument(
            "`--precision` and `--size`",
            "are only for an ONNX model; leave them out",
        ))
    }

    /// Translates `model` for the inputs in `data`, each of which has a first axis for the replicas
    /// if there are several.
    pub fn import(&self, model: &Model, data: &Tensors, replicas: usize) -> Result<Imported> {
        let mut own = data.clone();
        for Port { name, is_static, .. } in model.inputs().iter().filter(|_| replicas > 1) {
            if data.contains(name) {
                own.insert(name, first_part(name, data.get(name)?, replicas, *is_static)?);
            }
        }
        let options = ImportOptions::default().precision(self.precision.unwrap_or_default());
        model.import(&model.signature(&own)?, &options)
    }

    /// Inputs to time `model` on: floats from 0 to 1, and ones, which are valid as ids and as masks.
    pub fn made_up_inputs(&self, model: &Model, replicas: usize) -> Result<Tensors> {
        let mut lengths = HashMap::new();
        let mut shapes = HashMap::new();
        let axes = || model.inputs().iter().flat_map(|port| port.shape.iter().flatten());
        for Size { name, lengths: given } in &self.sizes {
            match given[..] {
                [length]
                    if axes().any(|axis| matches!(axis, Dimension::Named(it) if it == name)) =>
                {
                    lengths.insert(name.as_str(), length);
                }
                _ if model.inputs().iter().any(|port| port.name == *name) => {
                    shapes.insert(name.as_str(), given.clone());
                }
                _ => {
                    let reason = "names no axis or input of the model; `inspect` lists those";
                    return Err(Error::argument(
                        format!("`--size {}`", name.escape_debug()),
                        reason,
                    ));
                }
            }
        }
        // An input's shape also gives the axes that it names.
        for port in model.inputs() {
            let given = shapes.get(&*port.name).into_iter().flatten();
            for (axis, &length) in port.shape.iter().flatten().zip(given) {
                if let Dimension::Named(name) = axis {
                    lengths.entry(name).or_insert(length);
                }
            }
        }

        let mut random = fastrand::Rng::with_seed(0);
        let mut inputs = Tensors::new();
        for port in model.inputs().iter().filter(|port| !port.has_default) {
            let Ok(dtype) = port.dtype else { continue };
            let subject = || format!("the input `{}`", port.name.escape_debug());
            if port.is_static {
                return Err(Error::data(
                    subject(),
                    "decides a shape or a branch; give the inputs with `--data`",
                ));
            }
            let shape = shapes
                .remove(&*port.name)
                .or_else(|| Some(default_shape(port.shape.as_ref()?, &mut lengths)));
            let mut shape = shape
                .ok_or_else(|| Error::data(subject(), "has no shape; give it one with `--size`"))?;
            if replicas > 1 {
                shape.insert(0, replicas);
            }
            inputs.insert(&port.name, made_up(Layout::dense(dtype, shape), &mut random)?);
        }
        Ok(inputs)
    }
}

/// A shape for `declared`. It adds to `lengths` what it chooses for a named axis.
fn default_shape<'m>(
    declared: &'m [Dimension],
    lengths: &mut HashMap<&'m str, usize>,
) -> Vec<usize> {
    let length = |(axis, dimension): (usize, &'m Dimension)| {
        let default = if axis == 0 { 1 } else { DEFAULT_LENGTH };
        match dimension {
            Dimension::Fixed(length) => *length,
            Dimension::Named(name) => *lengths.entry(name).or_insert(default),
            Dimension::Unknown => default,
        }
    };
    declared.iter().enumerate().map(length).collect()
}

fn made_up(layout: Layout, random: &mut fastrand::Rng) -> Result<Tensor> {
    let dtype = if layout.dtype.is_float() { DType::F32 } else { layout.dtype };
    let size = layout.len().saturating_mul(dtype.size());
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size).map_err(|_| {
        Error::data(format!("an input of {layout}"), "is too large for the host's memory")
    })?;
    for _ in 0..layout.len() {
        let bits = if dtype.is_float() { random.f32().to_bits().into() } else { 1u64 };
        bytes.extend(&bits.to_le_bytes()[..dtype.size()]);
    }
    Tensor::from_bytes(dtype, layout.shape, bytes)
}

/// The first replica's part of an input. The replicas share one program, and so the value of a static
/// input.
fn first_part(name: &str, whole: &Tensor, replicas: usize, is_static: bool) -> Result<Tensor> {
    let wrong =
        |reason: String| Error::data(format!("the input `{}`", name.escape_debug()), reason);
    if whole.shape().first() != Some(&replicas) {
        return Err(wrong(format!("needs a first axis of {replicas}, the number of replicas")));
    }
    let first = whole.index(0)?;
    if is_static && *whole.bytes()? != first.bytes()?.repeat(replicas) {
        return Err(wrong("decides a shape or a branch, so all replicas need the same".to_owned()));
    }
    Ok(first)
}
