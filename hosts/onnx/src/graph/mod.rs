//! A model's graph, ready to be walked.
//!
//! Each name has become a number that is unique in the model, and each call of a function has
//! become the function's nodes. Nodes stand in an order in which they can run, and those whose
//! results are never used are gone.

mod attribute;
mod order;
mod resolve;

pub(crate) use attribute::Attribute;
pub(crate) use resolve::{Resolved, resolve, standard_opset};

use stream_executor::DType;

use crate::error::{Checked, UnsupportedNode, quoted};
use crate::file::{StoredTensor, element_type};
use crate::ops::Op;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ValueId(pub usize);

/// What is known of a value before any node runs.
pub(crate) struct ValueInfo {
    pub name: String,
    /// The contents of an initializer or a `Constant`, or why they cannot be had.
    pub constant: Option<Result<StoredTensor, String>>,
    /// Whether a node that is kept reads it, or a graph gives it as an output.
    pub is_used: bool,
}

impl ValueInfo {
    /// Its contents, if it is a constant that can be had.
    pub fn stored(&self) -> Option<&StoredTensor> {
        self.constant.as_ref()?.as_ref().ok()
    }
}

#[derive(Default)]
pub(crate) struct Graph {
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub nodes: Vec<Node>,
    /// The values of the graphs around it that it reads.
    pub captured: Vec<ValueId>,
}

pub(crate) struct Node {
    pub name: String,
    /// The op's name, with its domain ahead of it unless that is ONNX's own.
    pub op_name: String,
    pub op: Option<&'static Op>,
    /// The version of ONNX's own ops that is in force.
    pub opset: i64,
    /// `None` for an optional one that is left out.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub attributes: Vec<(String, Attribute)>,
}

impl Node {
    /// The element types that its attributes name.
    pub fn stated_types(&self) -> impl Iterator<Item = Checked<DType>> {
        const NAMES: [&str; 4] = ["to", "dtype", "output_dtype", "output_datatype"];
        NAMES.into_iter().filter_map(|name| match self.attribute(name)? {
            Attribute::Int(code) => Some(element_type(*code)),
            _ => None,
        })
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    pub fn input(&self, index: usize) -> Option<ValueId> {
        self.inputs.get(index).copied().flatten()
    }

    /// Its branches, or its body.
    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(graph) => Some(graph),
            _ => None,
        })
    }

    /// Its inputs, and the values that its subgraphs read from outside.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        let captured = self.subgraphs().flat_map(|graph| &graph.captured);
        self.inputs.iter().flatten().chain(captured).copied()
    }

    /// How an error names it.
    pub fn place(&self) -> String {
        format!("node {} ({})", quoted(&self.name), quoted(&self.op_name).trim_matches('`'))
    }

    pub fn unsupported(&self, reason: String) -> UnsupportedNode {
        UnsupportedNode { name: self.name.clone(), op: self.op_name.clone(), reason }
    }
}

impl Graph {
    /// Calls `visit` for each node, and after it for the nodes of its subgraphs.
    pub fn for_each_node<'g>(&'g self, visit: &mut impl FnMut(&'g Node)) {
        for node in &self.nodes {
            visit(node);
            for graph in node.subgraphs() {
                graph.for_each_node(visit);
            }
        }
    }
}
