//! A copy of ONNX Runtime's graph, of which any set of nodes can be made a model.

mod handles;
mod read;

use std::collections::{HashMap, HashSet};

pub(crate) use handles::{GraphRef, NodeRef};
use indexmap::IndexSet;
use stream_executor::{Result, Tensors};
use stream_executor_onnx::{Model, messages};

#[derive(Default)]
pub(crate) struct Graph {
    opsets: Vec<messages::Opset>,
    /// Each comes after those that it reads.
    pub nodes: Vec<Node>,
    /// The declared type of each value that a node reads or writes.
    values: HashMap<String, messages::ValueInfo>,
    constants: HashMap<String, messages::Tensor>,
    /// The data of the constants and of the attributes, by the location that their messages give.
    data: Tensors,
    tensor_count: usize,
    outputs: HashSet<String>,
    /// The node that writes each value, and the nodes that read it.
    writers: HashMap<String, usize>,
    readers: HashMap<String, Vec<usize>>,
}

pub(crate) struct Node {
    pub message: messages::Node,
    /// Its inputs, and the values that its subgraphs read from outside.
    reads: Vec<String>,
    /// Whether its subgraphs read any value from outside.
    pub captures: bool,
    /// Whether a provider has claimed it.
    pub is_taken: bool,
}

impl Node {
    /// Whether it, or any node in its subgraphs, is one of `ops`.
    pub fn holds_any(&self, ops: &[&str]) -> bool {
        fn holds(node: &messages::Node, ops: &[&str]) -> bool {
            let graphs = node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref());
            let mut inner = graphs.flat_map(|graph| &graph.nodes);
            ops.contains(&&*node.op) || inner.any(|node| holds(node, ops))
        }
        holds(&self.message, ops)
    }

    /// Whether its results depend on its inputs' elements, and not only on their shapes.
    fn reads_elements(&self) -> bool {
        !matches!(&*self.message.op, "Shape" | "Size")
    }
}

/// Names a node, and all in its subgraphs, by `index`.
fn name_by_index(node: &mut messages::Node, index: usize) {
    node.name = index.to_string();
    for graph in node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_mut()) {
        for inner in &mut graph.nodes {
            name_by_index(inner, index);
        }
    }
}

impl Graph {
    fn add(&mut self, node: Node) {
        let index = self.nodes.len();
        for name in &node.reads {
            self.readers.entry(name.clone()).or_default().push(index);
        }
        for name in node.message.outputs.iter().filter(|name| !name.is_empty()) {
            self.writers.insert(name.clone(), index);
        }
        self.nodes.push(node);
    }

    /// The nodes whose results this one reads.
    pub fn sources(&self, index: usize) -> impl Iterator<Item = usize> {
        self.nodes[index].reads.iter().filter_map(|name| self.writers.get(name).copied())
    }

    /// The nodes that read this one's results.
    pub fn targets(&self, index: usize) -> impl Iterator<Item = usize> {
        let outputs = self.nodes[index].message.outputs.iter();
        outputs.filter_map(|name| self.readers.get(name)).flatten().copied()
    }

    /// Whether the node reads an input of the graph.
    pub fn reads_input(&self, index: usize) -> bool {
        self.nodes[index].reads.iter().any(|name| self.is_input(name))
    }

    fn is_input(&self, name: &str) -> bool {
        !self.writers.contains_key(name) && !self.constants.contains_key(name)
    }

    /// The values whose elements lead to a `Sin` or a `Cos`. They need all their bits.
    pub fn angles(&self) -> HashSet<String> {
        let mut angles = HashSet::new();
        for node in self.nodes.iter().rev().filter(|node| node.reads_elements()) {
            let gives_angles = node.message.outputs.iter().any(|name| angles.contains(name));
            if gives_angles || node.holds_any(&["Sin", "Cos"]) {
                angles.extend(node.reads.iter().cloned());
            }
        }
        angles
    }

    /// The inputs, and the values that are made from their elements. A length is not among them, even
    /// if an input's elements have decided it.
    pub fn varying_values(&self) -> HashSet<&str> {
        let inputs = self.readers.keys().filter(|name| self.is_input(name));
        let mut varying: HashSet<_> = inputs.map(String::as_str).collect();
        for node in self.nodes.iter().filter(|node| node.reads_elements()) {
            if node.reads.iter().any(|name| varying.contains(name.as_str())) {
                varying.extend(node.message.outputs.iter().map(String::as_str));
            }
        }
        varying
    }

    fn reads_of(&self, members: &[usize]) -> IndexSet<&String> {
        members.iter().flat_map(|&index| &self.nodes[index].reads).collect()
    }

    /// The model that ONNX Runtime would ask us to compile for `members`, which are in order. Each node is
    /// named by its index. There is none if nothing reads their results.
    pub fn trial_model(&self, members: &[usize]) -> Result<Option<Model>> {
        let is_member = |index: &usize| members.binary_search(index).is_ok();
        let is_input = |name: &&String| {
            !self.constants.contains_key(*name) && !self.writers.get(*name).is_some_and(is_member)
        };
        let inputs: Vec<_> = self.reads_of(members).into_iter().filter(is_input).cloned().collect();
        let is_output = |name: &&String| {
            let mut readers = self.readers.get(*name).into_iter().flatten();
            self.outputs.contains(*name) || !readers.all(is_member)
        };
        let results = members.iter().flat_map(|&index| &self.nodes[index].message.outputs);
        let outputs: Vec<_> = results.filter(is_output).cloned().collect();
        if outputs.is_empty() {
            return Ok(None);
        }
        let mut graph = self.message(members, &inputs, &outputs);
        for (node, &index) in graph.nodes.iter_mut().zip(members) {
            name_by_index(node, index);
        }
        self.model(graph, &[]).map(Some)
    }

    /// The whole graph as the model of a fused node, which has these inputs and outputs. `angles` are
    /// the [`Self::angles`] of the graph that it is a part of.
    pub fn fused_model(
        &self,
        inputs: &[String],
        outputs: &[String],
        angles: &HashSet<String>,
    ) -> Result<Model> {
        let all: Vec<_> = (0..self.nodes.len()).collect();
        let angles: Vec<_> =
            (0..outputs.len()).filter(|&place| angles.contains(&outputs[place])).collect();
        self.model(self.message(&all, inputs, outputs), &angles)
    }

    fn message(&self, members: &[usize], inputs: &[String], outputs: &[String]) -> messages::Graph {
        let declare = |name: &String| {
            let undeclared = || messages::ValueInfo { name: name.clone(), value_type: None };
            self.values.get(name).cloned().unwrap_or_else(undeclared)
        };
        let constants =
            self.reads_of(members).into_iter().filter_map(|name| self.constants.get(name));
        messages::Graph {
            nodes: members.iter().map(|&index| self.nodes[index].message.clone()).collect(),
            initializers: constants.cloned().collect(),
            inputs: inputs.iter().map(declare).collect(),
            outputs: outputs.iter().map(declare).collect(),
            sparse_initializers: Vec::new(),
        }
    }

    fn model(&self, graph: messages::Graph, angles: &[usize]) -> Result<Model> {
        let model = messages::Model {
            graph: Some(graph),
            opsets: self.opsets.clone(),
            functions: Vec::new(),
        };
        messages::read(&model, &self.data, "a partition".to_owned(), angles)
    }
}
