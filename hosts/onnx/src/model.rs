//! A model that has been read and checked.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::File;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use stream_executor::{DType, Error, Result, TensorFile, Tensors};

use crate::analysis::Analysis;
use crate::error::{Refusal, UnsupportedNode, quoted};
use crate::file::{self, Source, element_type, proto};
use crate::graph::{self, Graph, Resolved, ValueInfo};
use crate::limits::MAX_STATIC_INPUT;
use crate::ops::NEWEST_OPSET;

/// An ONNX model, which is not yet tied to a device or to the shapes of its inputs. Clones share it.
///
/// Its large tensors stay in their files, and are read when a program is initialized.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Contents>);

pub(crate) struct Contents {
    /// What errors call it.
    pub name: String,
    pub opset: i64,
    pub graph: Graph,
    pub values: Vec<ValueInfo>,
    pub analysis: Analysis,
    /// One for each of the graph's inputs.
    pub inputs: Vec<Port>,
    /// One for each of the graph's outputs.
    pub outputs: Vec<Port>,
    pub external_files: Vec<PathBuf>,
}

/// An input or an output of a model, as the model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// The type of its elements, or why it has none that a buffer can have.
    pub dtype: Result<DType, String>,
    /// The length of each axis, unless the model does not even say how many there are.
    pub shape: Option<Vec<Dimension>>,
    /// Whether it is an input that may be left out, since the model has a value for it.
    pub has_default: bool,
    /// Whether it is an input whose value decides a shape or a branch. Each value then needs an
    /// executable of its own.
    pub is_static: bool,
}

/// The length of an axis, as a model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// Always this.
    Fixed(usize),
    /// Any length, which the model calls by this name.
    Named(String),
    /// Any length.
    Unknown,
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(quoted(name).trim_matches('`')),
            Self::Unknown => f.write_str("?"),
        }
    }
}

impl Dimension {
    fn of(stored: &proto::Dimension) -> Self {
        match (stored.size, stored.name.as_str()) {
            (Some(size @ 0..), "") => Self::Fixed(size as usize),
            (_, "" | "?" | "-1" | "None") => Self::Unknown,
            (_, name) => Self::Named(name.to_owned()),
        }
    }
}

impl Port {
    fn of(stored: &proto::ValueInfo) -> Self {
        let tensor = stored.value_type.as_ref().and_then(|it| it.tensor.as_ref());
        let dtype = match tensor.map(|tensor| element_type(tensor.element.into())) {
            Some(Ok(dtype)) => Ok(dtype),
            Some(Err(Refusal::Unsupported(reason))) => Err(reason),
            None if stored.value_type.is_some() => {
                Err("it needs a sequence, a map or an optional value".to_owned())
            }
            _ => Err("the model does not give its type".to_owned()),
        };
        let shape = tensor.and_then(|tensor| tensor.shape.as_ref());
        let shape = shape.map(|shape| shape.dimensions.iter().map(Dimension::of).collect());
        Self { name: stored.name.clone(), dtype, shape, has_default: false, is_static: false }
    }

    /// Its type and shape, as in `f32[batch, 3]`.
    pub fn type_text(&self) -> String {
        let dtype = self.dtype.as_ref().map_or("?", |dtype| dtype.name());
        let Some(shape) = &self.shape else { return format!("{dtype}[...]") };
        let axes: Vec<_> = shape.iter().take(16).map(Dimension::to_string).collect();
        format!("{dtype}[{}]", axes.join(", "))
    }
}

impl Model {
    /// Reads and checks a file. Any external data has to be in its folder, or below that.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.display().to_string();
        let unreadable = |error| Error::io("read", path, error);
        let metadata = path.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Self::from_named_bytes(
                &std::fs::read(path).map_err(unreadable)?,
                &Tensors::new(),
                name,
            );
        }
        let file = File::open(path).map_err(unreadable)?;
        let stored = file::decode(&file, metadata.len(), &name)?;
        let mut real_folder = path.canonicalize().map_err(unreadable)?;
        real_folder.pop();
        let source = Source::File {
            model: TensorFile::new(file, path)?,
            bytes: metadata.len() as usize,
            folder: path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref()),
            real_folder,
            external: HashMap::new(),
        };
        Self::new(&stored, source, name, &[])
    }

    /// Reads and checks a model that has no external data, and keeps a copy of its tensors.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::from_parts(bytes, &Tensors::new())
    }

    /// Like [`Self::from_bytes`], for a model whose external data is in `external` and not in files.
    /// Each tensor there is named as the `location` that the model gives for it.
    pub fn from_parts(bytes: &[u8], external: &Tensors) -> Result<Self> {
        Self::from_named_bytes(bytes, external, "the model".to_owned())
    }

    fn from_named_bytes(bytes: &[u8], external: &Tensors, name: String) -> Result<Self> {
        let stored = file::decode(Cursor::new(bytes), bytes.len() as u64, &name)?;
        Self::new(&stored, Source::Memory { bytes, external }, name, &[])
    }

    /// `angles` has the places of the outputs that lead to a sine or a cosine outside the model.
    pub(crate) fn new(
        stored: &proto::Model,
        source: Source<'_>,
        name: String,
        angles: &[usize],
    ) -> Result<Self> {
        let Some(stored_graph) = stored.graph.as_ref().filter(|it| !it.outputs.is_empty()) else {
            return Err(Error::program(
                name,
                "it is no ONNX model, since it has no graph with an output",
            ));
        };
        if stored.opsets.is_empty() {
            return Err(Error::program(
                name,
                "it names no opset, so it may be cut short; get it again",
            ));
        }
        let opset = graph::standard_opset(&stored.opsets).unwrap_or(NEWEST_OPSET);
        if opset < 1 {
            return Err(Error::program(name, format!("its opset is {opset}; export it again")));
        }
        let Resolved { graph, values, external_files } =
            graph::resolve(stored, stored_graph, source, &name, opset)?;

        let mut inputs: Vec<_> = stored_graph.inputs.iter().map(Port::of).collect();
        let mut data_inputs = Vec::new();
        for (port, &id) in inputs.iter_mut().zip(&graph.inputs) {
            port.has_default = values[id.0].constant.is_some();
            if !port.has_default && holds_data(port) {
                data_inputs.push(id);
            }
        }
        let angles = angles.iter().map(|&place| graph.outputs[place]).collect();
        let analysis = Analysis::new(&graph, values.len(), data_inputs, angles);
        for (port, &id) in inputs.iter_mut().zip(&graph.inputs) {
            port.is_static = analysis.is_static(id);
        }
        let outputs = stored_graph.outputs.iter().map(Port::of).collect();
        Ok(Self(Arc::new(Contents {
            name,
            opset,
            graph,
            values,
            analysis,
            inputs,
            outputs,
            external_files,
        })))
    }

    /// The version of ONNX's own ops that it uses.
    pub fn opset(&self) -> i64 {
        self.0.opset
    }

    /// The files of its external data, in no order.
    pub fn external_files(&self) -> &[PathBuf] {
        &self.0.external_files
    }

    /// Its inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs
    }

    /// Its outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    /// The number of nodes of each op that its outputs depend on.
    pub fn ops(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        self.0.graph.for_each_node(&mut |node| *counts.entry(&*node.op_name).or_default() += 1);
        counts
    }

    /// The size of its tensors together.
    pub fn weight_bytes(&self) -> usize {
        let stored = self.0.values.iter().filter_map(ValueInfo::stored);
        stored.map(|it| it.tensor.len() * it.tensor.dtype().size()).fold(0, usize::saturating_add)
    }

    /// The parts of it that cannot be run at any shape. One in a branch matters only if that branch
    /// is taken. [`Self::import`] may find more, since it knows the types and shapes.
    pub fn unsupported(&self) -> Vec<UnsupportedNode> {
        let mut found = self.0.unsupported_inputs();
        found.extend(self.0.analysis.refusals(&self.0.graph, &self.0.values));
        found
    }
}

/// Whether an input cannot decide a shape. A list can, unless it is known to be long. So can a few
/// integers in any fixed shape.
fn holds_data(port: &Port) -> bool {
    let shape = match port.shape.as_deref() {
        Some(&[Dimension::Fixed(length)]) => return length > MAX_STATIC_INPUT,
        None | Some([] | [_]) => return false,
        Some(shape) => shape,
    };
    let length = |dimension: &Dimension| match dimension {
        Dimension::Fixed(length) => *length,
        Dimension::Named(_) | Dimension::Unknown => usize::MAX,
    };
    let count = shape.iter().map(length).fold(1, usize::saturating_mul);
    count > MAX_STATIC_INPUT || !port.dtype.as_ref().is_ok_and(|dtype| dtype.is_integer())
}

impl Contents {
    /// The inputs that have to be given and cannot be.
    pub fn unsupported_inputs(&self) -> Vec<UnsupportedNode> {
        let required = self.inputs.iter().filter(|port| !port.has_default);
        let refusal = |port: &Port| {
            let reason = port.dtype.clone().err()?;
            Some(UnsupportedNode { name: port.name.clone(), op: "input".to_owned(), reason })
        };
        required.filter_map(refusal).collect()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.0.name).finish()
    }
}
