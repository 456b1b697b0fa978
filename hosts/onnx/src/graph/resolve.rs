//! Builds a [`Graph`] from the messages of a file: resolves names, and writes out functions.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use stream_executor::{Error, Result, Tensor};

use super::order::live_nodes;
use super::{Attribute, Graph, Node, ValueId, ValueInfo};
use crate::error::{Checked, Refusal, quoted, unsupported};
use crate::file::{Source, StoredTensor, proto};
use crate::limits::{MAX_FIELDS, MAX_NESTING, MAX_NODE_VALUES, MAX_NODES};
use crate::ops::Op;

/// The bytes of a name or a tensor that count as one field toward [`MAX_FIELDS`].
const BYTES_PER_FIELD: usize = 64;
/// A node's name is cut to this length, since each of its thunks has a copy.
const MAX_NODE_NAME_BYTES: usize = 256;

/// A model's graph, and what is known of each value in it and in its subgraphs.
pub(crate) struct Resolved {
    pub graph: Graph,
    pub values: Vec<ValueInfo>,
    pub external_files: Vec<PathBuf>,
}

/// `name` is what errors call the model, and `opset` its version of ONNX's own ops.
pub(crate) fn resolve(
    model: &proto::Model,
    graph: &proto::Graph,
    source: Source<'_>,
    name: &str,
    opset: i64,
) -> Result<Resolved> {
    let functions = model.functions.iter().map(|it| ((&*it.domain, &*it.name, &*it.overload), it));
    let mut resolver = Resolver {
        name,
        source,
        functions: functions.collect(),
        values: Vec::new(),
        nodes: 0,
        fields: 0,
    };
    let context = Context { opset, depth: 0, arguments: &HashMap::new(), is_in_function: false };
    let graph = resolver.graph(graph, None, context)?;

    let mut values = resolver.values;
    let mut used = graph.outputs.clone();
    graph.for_each_node(&mut |node| {
        used.extend(node.inputs.iter().flatten());
        used.extend(node.subgraphs().flat_map(|graph| &graph.outputs));
    });
    for ValueId(index) in used {
        values[index].is_used = true;
    }
    Ok(Resolved { graph, values, external_files: resolver.source.external_files() })
}

/// The version of ONNX's own ops among `opsets`.
pub(crate) fn standard_opset(opsets: &[proto::Opset]) -> Option<i64> {
    opsets.iter().find(|opset| is_standard(&opset.domain)).map(|opset| opset.version)
}

fn is_standard(domain: &str) -> bool {
    domain.is_empty() || domain == "ai.onnx"
}

struct Resolver<'m> {
    name: &'m str,
    source: Source<'m>,
    functions: HashMap<(&'m str, &'m str, &'m str), &'m proto::Function>,
    values: Vec<ValueInfo>,
    nodes: usize,
    /// The size of all that writing out functions has copied.
    fields: usize,
}

/// The names that a graph or the body of a function defines.
struct Scope<'s, 'm> {
    /// `None` for an input that the call of a function leaves out.
    names: HashMap<&'m str, Option<ValueId>>,
    outer: Option<&'s Scope<'s, 'm>>,
}

impl Scope<'_, '_> {
    fn find(&self, name: &str, reader: impl FnOnce() -> String) -> Result<Option<ValueId>> {
        if name.is_empty() {
            return Ok(None);
        }
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        scopes.find_map(|scope| scope.names.get(name).copied()).ok_or_else(|| {
            Error::program(reader(), format!("it reads {}, which nothing defines", quoted(name)))
        })
    }
}

#[derive(Clone, Copy)]
struct Context<'c, 'm> {
    opset: i64,
    depth: usize,
    /// The attributes of the call whose function is being written out.
    arguments: &'c HashMap<&'m str, &'m proto::Attribute>,
    is_in_function: bool,
}

impl<'m> Context<'_, 'm> {
    /// The attribute that `attribute` stands for. It has none if the call leaves that out.
    fn substitute(&self, attribute: &'m proto::Attribute) -> Option<&'m proto::Attribute> {
        if attribute.reference.is_empty() {
            return Some(attribute);
        }
        self.arguments.get(&*attribute.reference).copied()
    }
}

impl<'m> Resolver<'m> {
    fn past_limit(&self, what: std::fmt::Arguments<'_>) -> Error {
        Error::program(self.name, format!("with its functions written out, it {what}"))
    }

    /// Counts something that is copied for each call of the function that it is in.
    fn count(&mut self, fields: usize, bytes: usize, context: Context<'_, 'm>) -> Result<()> {
        if context.is_in_function {
            self.fields += fields + bytes / BYTES_PER_FIELD;
        }
        if self.fields > MAX_FIELDS {
            return Err(
                self.past_limit(format_args!("has more than the limit of {MAX_FIELDS} fields"))
            );
        }
        Ok(())
    }

    fn nested<'c>(&self, context: Context<'c, 'm>) -> Result<Context<'c, 'm>> {
        if context.depth == MAX_NESTING {
            return Err(
                self.past_limit(format_args!("nests deeper than the limit of {MAX_NESTING}"))
            );
        }
        Ok(Context { depth: context.depth + 1, ..context })
    }

    fn define(
        &mut self,
        scope: &mut Scope<'_, 'm>,
        name: &'m str,
        context: Context<'_, 'm>,
    ) -> Result<ValueId> {
        self.count(1, name.len(), context)?;
        let id = ValueId(self.values.len());
        self.values.push(ValueInfo { name: name.to_owned(), constant: None, is_used: false });
        if scope.names.insert(name, Some(id)).is_some() {
            return Err(Error::program(
                format!("the value {}", quoted(name)),
                "it is defined twice",
            ));
        }
        Ok(id)
    }

    /// Reads a tensor. One that is valid but cannot be used is a fault only of those that read it.
    fn tensor(
        &mut self,
        stored: &proto::Tensor,
        name: &str,
        context: Context<'_, 'm>,
    ) -> Result<Result<StoredTensor, String>> {
        self.count(
            stored.pieces.len(),
            stored.pieces.iter().map(|piece| piece.len).sum(),
            context,
        )?;
        match self.source.tensor(stored) {
            Ok(tensor) => Ok(Ok(tensor)),
            Err(Refusal::Unsupported(reason)) => Ok(Err(reason)),
            Err(refusal) => Err(refusal.at(format!("the tensor {}", quoted(name)))),
        }
    }

    fn graph(
        &mut self,
        stored: &'m proto::Graph,
        outer: Option<&Scope<'_, 'm>>,
        context: Context<'_, 'm>,
    ) -> Result<Graph> {
        let first_own = self.values.len();
        let mut scope = Scope { names: HashMap::new(), outer };
        let mut graph = Graph::default();
        for input in &stored.inputs {
            graph.inputs.push(self.define(&mut scope, &input.name, context)?);
        }
        for initializer in &stored.initializers {
            let name = &initializer.header.name;
            let id = match scope.names.get(&**name) {
                // An initializer that is listed as an input is that input's default.
                Some(&Some(input)) if self.values[input.0].constant.is_none() => input,
                _ => self.define(&mut scope, name, context)?,
            };
            self.values[id.0].constant = Some(self.tensor(initializer, name, context)?);
        }
        for sparse in stored.sparse_initializers.iter().filter_map(|it| it.values.as_ref()) {
            let id = self.define(&mut scope, &sparse.header.name, context)?;
            self.values[id.0].constant = Some(Err("it needs sparse tensors".to_owned()));
        }

        let mut nodes = Vec::new();
        self.add_nodes(&stored.nodes, &mut scope, context, &mut nodes)?;
        self.count(stored.outputs.len(), 0, context)?;
        for output in &stored.outputs {
            let place = || format!("the output {}", quoted(&output.name));
            let found = scope.find(&output.name, place)?;
            graph.outputs.push(found.ok_or_else(|| Error::program(place(), "it has no value"))?);
        }
        graph.nodes = live_nodes(nodes, &graph.outputs)?;
        let reads = graph.nodes.iter().flat_map(Node::reads).chain(graph.outputs.iter().copied());
        let mut seen = HashSet::new();
        graph.captured = reads.filter(|&value| value.0 < first_own && seen.insert(value)).collect();
        Ok(graph)
    }

    fn add_nodes(
        &mut self,
        stored: &'m [proto::Node],
        scope: &mut Scope<'_, 'm>,
        context: Context<'_, 'm>,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        self.nodes += stored.len();
        if self.nodes > MAX_NODES {
            return Err(
                self.past_limit(format_args!("has more than the limit of {MAX_NODES} nodes"))
            );
        }
        // All outputs are defined first, since a node may stand before the one that it reads.
        for name in stored.iter().flat_map(|node| &node.outputs).filter(|name| !name.is_empty()) {
            self.define(scope, name, context)?;
        }
        for stored in stored {
            let mut node = self.node_without_attributes(stored, scope, context)?;
            let function = self.functions.get(&(&*stored.domain, &*stored.op, &*stored.overload));
            if let (Some(&function), None) = (function, node.op) {
                self.add_call(function, stored, &node, context, nodes)?;
                continue;
            }
            self.add_attributes(stored, &mut node, scope, context)?;
            match node.outputs[..] {
                [Some(output)] if node.op_name == "Constant" => {
                    self.values[output.0].constant = Some(constant(&node)?);
                }
                _ => nodes.push(node),
            }
        }
        Ok(())
    }

    fn node_without_attributes(
        &mut self,
        stored: &'m proto::Node,
        scope: &Scope<'_, 'm>,
        context: Context<'_, 'm>,
    ) -> Result<Node> {
        let proto::Node { inputs, outputs, name, op, domain, .. } = stored;
        let names = || inputs.iter().chain(outputs).chain([name, op, domain]);
        self.count(names().count(), names().map(String::len).sum(), context)?;
        let op_name = if is_standard(domain) { op.clone() } else { format!("{domain}.{op}") };
        let name = outputs.first().filter(|_| name.is_empty()).unwrap_or(name);
        let mut node = Node {
            name: name[..name.floor_char_boundary(MAX_NODE_NAME_BYTES)].to_owned(),
            op: Op::named(&op_name),
            op_name,
            opset: context.opset,
            inputs: Vec::new(),
            outputs: Vec::new(),
            attributes: Vec::new(),
        };
        if inputs.len() + outputs.len() > MAX_NODE_VALUES {
            let reason = format!("it has more than the limit of {MAX_NODE_VALUES} values");
            return Err(Error::program(node.place(), reason));
        }
        let find_all = |names: &[String]| -> Result<Vec<_>> {
            names.iter().map(|name| scope.find(name, || node.place())).collect()
        };
        (node.inputs, node.outputs) = (find_all(inputs)?, find_all(outputs)?);
        Ok(node)
    }

    fn add_attributes(
        &mut self,
        stored: &'m proto::Node,
        node: &mut Node,
        scope: &Scope<'_, 'm>,
        context: Context<'_, 'm>,
    ) -> Result<()> {
        self.count(stored.attributes.len(), 0, context)?;
        let mut seen = HashSet::new();
        for attribute in &stored.attributes {
            let name = &attribute.name;
            if !seen.insert(name) {
                return Err(Error::program(node.place(), format!("it has {} twice", quoted(name))));
            }
            let Some(value) = context.substitute(attribute) else { continue };
            let items = value.ints.len() + value.floats.len() + value.texts.len();
            let texts = value.texts.iter().chain(&value.text).map(Vec::len);
            self.count(items, name.len() + texts.sum::<usize>(), context)?;
            let value = if let Some(graph) = &value.graph {
                Attribute::Graph(self.graph(graph, Some(scope), self.nested(context)?)?)
            } else if let Some(tensor) = &value.tensor {
                match self.tensor(tensor, &node.name, context)? {
                    Ok(stored) => Attribute::Tensor(stored),
                    Err(reason) => Attribute::Unsupported(reason),
                }
            } else {
                Attribute::plain(value)
            };
            node.attributes.push((name.clone(), value));
        }
        Ok(())
    }

    /// Adds the nodes of `function`, for the node `call`.
    fn add_call(
        &mut self,
        function: &'m proto::Function,
        stored: &'m proto::Node,
        call: &Node,
        caller: Context<'_, 'm>,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        if call.inputs.len() > function.inputs.len() || call.outputs.len() > function.outputs.len()
        {
            return Err(Error::program(call.place(), "it has more values than its function"));
        }
        let mut arguments: HashMap<_, _> =
            function.defaults.iter().map(|it| (&*it.name, it)).collect();
        let mut parameters: HashSet<_> = arguments.keys().copied().collect();
        parameters.extend(function.attribute_names.iter().map(String::as_str));
        for attribute in &stored.attributes {
            if !parameters.contains(&*attribute.name) {
                let reason = format!("its function has no attribute {}", quoted(&attribute.name));
                return Err(Error::program(call.place(), reason));
            }
            arguments.extend(caller.substitute(attribute).map(|value| (&*attribute.name, value)));
        }
        let opset = standard_opset(&function.opsets).unwrap_or(caller.opset);
        let depth = self.nested(caller)?.depth;
        let context = Context { opset, depth, arguments: &arguments, is_in_function: true };
        let names = || parameters.iter().copied().chain(function.inputs.iter().map(String::as_str));
        let fields = names().count() + stored.attributes.len() + function.opsets.len();
        self.count(fields, names().map(str::len).sum(), context)?;

        let inputs = function.inputs.iter().enumerate().map(|(at, name)| (&**name, call.input(at)));
        let mut scope = Scope { names: inputs.collect(), outer: None };
        self.add_nodes(&function.nodes, &mut scope, context, nodes)?;
        for (name, &output) in function.outputs.iter().zip(&call.outputs) {
            self.count(1, name.len() + call.name.len(), context)?;
            nodes.push(Node {
                name: call.name.clone(),
                op_name: "Identity".to_owned(),
                op: Op::named("Identity"),
                opset,
                inputs: vec![scope.find(name, || call.place())?],
                outputs: vec![output],
                attributes: Vec::new(),
            });
        }
        Ok(())
    }
}

/// The value of a `Constant`, or why it cannot be had.
fn constant(node: &Node) -> Result<Result<StoredTensor, String>> {
    let [(name, value)] = &node.attributes[..] else {
        return Err(Error::program(node.place(), "it needs exactly one attribute"));
    };
    let plain = |tensor| StoredTensor { tensor, unpacked: None };
    let read = || -> Checked<StoredTensor> {
        Ok(match (name.as_str(), value) {
            ("value", Attribute::Tensor(stored)) => stored.clone(),
            ("value_int", Attribute::Int(number)) => plain(Tensor::new([], &[*number])?),
            ("value_float", Attribute::Float(number)) => plain(Tensor::new([], &[*number])?),
            ("value_ints", Attribute::Ints(list)) => plain(Tensor::new([list.len()], list)?),
            ("value_floats", Attribute::Floats(list)) => plain(Tensor::new([list.len()], list)?),
            ("value", Attribute::Unsupported(reason)) => unsupported!("{reason}"),
            _ => unsupported!("it needs a constant that is given as {}", quoted(name)),
        })
    };
    match read() {
        Ok(stored) => Ok(Ok(stored)),
        Err(Refusal::Unsupported(reason)) => Ok(Err(reason)),
        Err(refusal) => Err(refusal.at(node.place())),
    }
}
