//! Copies ONNX Runtime's graph into the messages that the importer reads.

use stream_executor::{DType, Result};
use stream_executor_onnx::messages::{self, Attribute};

use super::handles::{AttributeRef, GraphRef, NodeRef, ValueRef};
use super::{Graph, Node};
use crate::api;
use crate::value::Value;

/// The numbers of `AttributeProto.AttributeType`.
mod kind {
    pub const FLOAT: i32 = 1;
    pub const INT: i32 = 2;
    pub const STRING: i32 = 3;
    pub const FLOATS: i32 = 6;
    pub const INTS: i32 = 7;
    pub const STRINGS: i32 = 8;
    /// It stands for every kind that the importer refuses.
    pub const TYPE_PROTO: i32 = 13;
}

/// `TensorProto.DataLocation.EXTERNAL`.
const EXTERNAL: i32 = 1;

impl GraphRef<'_> {
    /// A copy, with the nodes in the order of [`Self::nodes`].
    pub fn read(self) -> Result<Graph> {
        let mut graph = Graph { opsets: self.opsets()?, ..Graph::default() };
        for node in self.nodes()? {
            let mut reads = Vec::new();
            let captured = node.captured()?;
            let captures = !captured.is_empty();
            for value in node.inputs()?.into_iter().chain(captured) {
                reads.extend(graph.record_value(value)?);
            }
            for value in node.outputs()? {
                graph.record_value(value)?;
            }
            let message = graph.node(node)?;
            graph.add(Node { message, reads, captures, is_taken: !node.provider()?.is_empty() });
        }
        for output in self.outputs()? {
            graph.outputs.insert(output.name()?);
        }
        Ok(graph)
    }
}

fn declaration(value: ValueRef<'_>) -> Result<messages::ValueInfo> {
    Ok(messages::ValueInfo { name: value.name()?, value_type: value.declared_type()? })
}

impl Graph {
    /// Notes a value's type, and its contents if it is a constant. Gives its name, unless it is left out.
    fn record_value(&mut self, value: ValueRef<'_>) -> Result<Option<String>> {
        let name = value.name()?;
        if name.is_empty() {
            return Ok(None);
        }
        if !self.values.contains_key(&name) {
            self.values.insert(name.clone(), declaration(value)?);
            if let Some(contents) = value.constant()? {
                let constant = self.tensor(&name, &contents)?;
                self.constants.insert(name.clone(), constant);
            }
        }
        Ok(Some(name))
    }

    /// Keeps a copy of a tensor's data, and gives the message that refers to that.
    fn tensor(&mut self, name: &str, value: &Value<'_>) -> Result<messages::Tensor> {
        self.tensor_count += 1;
        let location = self.tensor_count.to_string();
        let has_4_bits = matches!(
            value.element,
            api::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4 | api::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4
        );
        // The importer refuses any other type before it looks for the data.
        if let Some(dtype) = value.dtype() {
            self.data.insert(&location, value.to_tensor(dtype, &value.shape)?);
        } else if has_4_bits {
            let bytes = value.shape.iter().product::<usize>().div_ceil(2);
            self.data.insert(&location, value.to_tensor(DType::U8, &[bytes])?);
        }
        let header = messages::TensorHeader {
            shape: value.shape.iter().map(|&size| size as i64).collect(),
            element: value.element,
            name: name.to_owned(),
            external: vec![messages::Entry { key: "location".to_owned(), value: location }],
            location: EXTERNAL,
        };
        Ok(messages::Tensor { header, pieces: Vec::new() })
    }

    fn node(&mut self, node: NodeRef<'_>) -> Result<messages::Node> {
        let mut attributes = Vec::new();
        for attribute in node.attributes()? {
            attributes.extend(self.attribute(attribute)?);
        }
        for (name, subgraph) in node.subgraphs()? {
            let graph = Some(Box::new(self.subgraph(subgraph)?));
            attributes.push(Attribute { name, graph, ..Attribute::default() });
        }
        Ok(messages::Node {
            inputs: node.input_names()?,
            outputs: node.output_names()?,
            name: node.name()?,
            op: node.op()?,
            attributes,
            domain: node.domain()?,
            overload: String::new(),
        })
    }

    fn subgraph(&mut self, graph: GraphRef<'_>) -> Result<messages::Graph> {
        let mut initializers = Vec::new();
        for value in graph.initializers()? {
            if let Some(contents) = value.constant()? {
                initializers.push(self.tensor(&value.name()?, &contents)?);
            }
        }
        Ok(messages::Graph {
            nodes: graph.nodes()?.into_iter().map(|node| self.node(node)).collect::<Result<_>>()?,
            initializers,
            inputs: graph.inputs()?.into_iter().map(declaration).collect::<Result<_>>()?,
            outputs: graph.outputs()?.into_iter().map(declaration).collect::<Result<_>>()?,
            sparse_initializers: Vec::new(),
        })
    }

    /// `None` for a subgraph, which a node lists apart.
    fn attribute(&mut self, attribute: AttributeRef<'_>) -> Result<Option<Attribute>> {
        let mut message = Attribute { name: attribute.name()?, ..Attribute::default() };
        let ints = |bytes: Vec<u8>| {
            bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes).collect::<Vec<_>>()
        };
        let floats = |bytes: Vec<u8>| {
            bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect::<Vec<_>>()
        };
        match attribute.kind() {
            Some(api::ORT_OP_ATTR_GRAPH) => return Ok(None),
            Some(api::ORT_OP_ATTR_TENSOR) => {
                let tensor = attribute.with_tensor(|value| self.tensor("", value))?;
                message.tensor = Some(Box::new(tensor));
            }
            Some(found @ api::ORT_OP_ATTR_INT) => {
                message.kind = kind::INT;
                message.int = ints(attribute.bytes(found)?).pop();
            }
            Some(found @ api::ORT_OP_ATTR_INTS) => {
                message.kind = kind::INTS;
                message.ints = ints(attribute.bytes(found)?);
            }
            Some(found @ api::ORT_OP_ATTR_FLOAT) => {
                message.kind = kind::FLOAT;
                message.float = floats(attribute.bytes(found)?).pop();
            }
            Some(found @ api::ORT_OP_ATTR_FLOATS) => {
                message.kind = kind::FLOATS;
                message.floats = floats(attribute.bytes(found)?);
            }
            Some(found @ api::ORT_OP_ATTR_STRING) => {
                message.kind = kind::STRING;
                message.text = Some(attribute.bytes(found)?);
            }
            Some(found @ api::ORT_OP_ATTR_STRINGS) => {
                message.kind = kind::STRINGS;
                message.texts =
                    attribute.bytes(found)?.split(|&byte| byte == 0).map(Vec::from).collect();
                // Nothing follows the last text's NUL.
                message.texts.pop();
            }
            _ => message.kind = kind::TYPE_PROTO,
        }
        Ok(Some(message))
    }
}
