//! What can be told of a model without its shapes: which values decide a shape or a branch, and
//! which nodes cannot be run at any shape.

use std::collections::HashSet;

use crate::error::{Refusal, UnsupportedNode, quoted};
use crate::graph::{Attribute, Graph, Node, ValueId, ValueInfo};
use crate::ops::{Evaluation, NEWEST_OPSET};

pub(crate) struct Analysis {
    /// Whether each value depends on data that only an execution has.
    is_computed: Vec<bool>,
    /// Whether each value has to be known when the model is imported.
    is_static: Vec<bool>,
    /// Whether a sine or a cosine is taken of each value, or of one that is made from it.
    leads_to_angle: Vec<bool>,
    /// The number of nodes and outputs that read the elements of each value.
    readers: Vec<usize>,
    /// The values that an `Atan` reads.
    tangents: HashSet<ValueId>,
}

/// Which values the elements of each value are made from, and the reverse.
struct Flows {
    sources: Vec<Vec<usize>>,
    targets: Vec<Vec<usize>>,
}

impl Flows {
    /// Adds a flow from each of `from` to each of `to`. They meet in a point of their own, so that
    /// a node costs the sum of its inputs and outputs, and not the product.
    fn add(
        &mut self,
        from: impl IntoIterator<Item = ValueId>,
        to: impl IntoIterator<Item = ValueId>,
    ) {
        let junction = self.sources.len();
        self.sources.push(from.into_iter().map(|value| value.0).collect());
        self.targets.push(to.into_iter().map(|value| value.0).collect());
        for source in self.sources[junction].clone() {
            self.targets[source].push(junction);
        }
        for target in self.targets[junction].clone() {
            self.sources[target].push(junction);
        }
    }

    /// Adds a flow from each of `from` to the one at the same place in `to`.
    fn add_pairs(
        &mut self,
        from: impl IntoIterator<Item = Option<ValueId>>,
        to: impl IntoIterator<Item = Option<ValueId>>,
    ) {
        for (from, to) in from.into_iter().zip(to) {
            self.add(from, to);
        }
    }

    fn add_control_flow(&mut self, node: &Node) {
        let some = |values: &[ValueId]| values.iter().copied().map(Some).collect::<Vec<_>>();
        // The first output of a loop's body is its condition, and its first input the iteration.
        let skipped = usize::from(node.op_name == "Loop");
        for graph in node.subgraphs() {
            self.add_pairs(node.inputs.iter().copied(), some(&graph.inputs));
            self.add_pairs(
                some(&graph.outputs).into_iter().skip(skipped),
                node.outputs.iter().copied(),
            );
            if skipped > 0 {
                self.add_pairs(some(&graph.outputs), some(&graph.inputs).into_iter().skip(1));
            }
        }
    }
}

/// Marks all that can be reached from `start` along `edges`.
fn reachable(edges: &[Vec<usize>], start: impl IntoIterator<Item = ValueId>) -> Vec<bool> {
    let mut is_reached = vec![false; edges.len()];
    let mut pending: Vec<_> = start.into_iter().map(|value| value.0).collect();
    while let Some(point) = pending.pop() {
        if !std::mem::replace(&mut is_reached[point], true) {
            pending.extend(&edges[point]);
        }
    }
    is_reached
}

/// The values whose elements `node` needs when it is imported.
fn static_reads(node: &Node) -> Vec<ValueId> {
    let positions = node.op.map_or(&[][..], |op| op.static_inputs);
    let mut reads: Vec<_> = positions.iter().filter_map(|&position| node.input(position)).collect();
    if node.op_name == "Loop" && node.input(1).is_some() {
        reads.extend(node.subgraphs().filter_map(|body| body.outputs.first()));
    }
    reads
}

impl Analysis {
    /// `data_inputs` are those of the model's inputs that are too large to decide a shape. `angles` are
    /// those of its outputs that lead to a sine or a cosine outside it.
    pub fn new(
        graph: &Graph,
        value_count: usize,
        data_inputs: Vec<ValueId>,
        mut angles: Vec<ValueId>,
    ) -> Self {
        let mut flows = Flows {
            sources: vec![Vec::new(); value_count],
            targets: vec![Vec::new(); value_count],
        };
        let mut computed = data_inputs;
        let mut demanded = Vec::new();
        let mut tangents = HashSet::new();
        graph.for_each_node(&mut |node| {
            demanded.extend(static_reads(node));
            if matches!(&*node.op_name, "Sin" | "Cos") {
                angles.extend(node.input(0));
            }
            if node.op_name == "Atan" {
                tangents.extend(node.input(0));
            }
            let inputs = node.inputs.iter().flatten().copied();
            let outputs = node.outputs.iter().flatten().copied();
            match node.op.map(|op| op.evaluation) {
                Some(Evaluation::FromShapes) => {}
                Some(Evaluation::ControlFlow) => flows.add_control_flow(node),
                Some(Evaluation::Foldable) if node.op_name == "CastLike" => {
                    flows.add(node.input(0), outputs)
                }
                Some(Evaluation::Foldable) => flows.add(inputs, outputs),
                Some(Evaluation::OnDevice) => {
                    flows.add(inputs, outputs.clone());
                    computed.extend(outputs);
                }
                // What follows an unknown op is not blamed for it.
                None => {}
            }
        });
        for &output in &graph.outputs {
            flows.add([output], []);
        }

        let is_computed = reachable(&flows.targets, computed);
        let is_static =
            reachable(&flows.sources, demanded.into_iter().filter(|it| !is_computed[it.0]));
        let leads_to_angle = reachable(&flows.sources, angles);
        let readers = flows.targets.iter().map(Vec::len).collect();
        Self { is_computed, is_static, leads_to_angle, readers, tangents }
    }

    /// Whether the value needs all its bits, since an angle of thousands may be made from it.
    pub fn leads_to_angle(&self, value: ValueId) -> bool {
        self.leads_to_angle[value.0]
    }

    /// Whether the value decides a shape or a branch.
    pub fn is_static(&self, value: ValueId) -> bool {
        self.is_static[value.0]
    }

    /// Whether an `Atan` reads the value, and nothing else does.
    pub fn feeds_only_atan(&self, value: ValueId) -> bool {
        self.tangents.contains(&value) && self.has_one_reader(value)
    }

    pub fn has_one_reader(&self, value: ValueId) -> bool {
        self.readers[value.0] == 1
    }

    /// Why `node` cannot be run at any shape, if it cannot.
    pub fn refusal(&self, node: &Node, values: &[ValueInfo]) -> Option<String> {
        let Some(op) = node.op else {
            return Some(crate::ops::why_unknown(&node.op_name).to_owned());
        };
        if node.opset > NEWEST_OPSET && !node.op_name.contains('.') {
            let opset = node.opset;
            return Some(format!(
                "opset {opset} is newer than {NEWEST_OPSET}, the newest that is known"
            ));
        }
        for (name, value) in &node.attributes {
            if let Attribute::Unsupported(reason) = value {
                return Some(reason.clone());
            }
            if let Err(reason) = op.accepts(name, value) {
                return Some(reason);
            }
        }
        for dtype in node.stated_types() {
            if let Err(Refusal::Unsupported(reason)) = dtype {
                return Some(reason);
            }
        }
        for (position, input) in node.inputs.iter().enumerate() {
            match input.and_then(|input| values[input.0].constant.as_ref()) {
                Some(Err(reason)) => return Some(reason.clone()),
                Some(Ok(stored))
                    if stored.unpacked.is_some() && !op.inputs_of_4_bits.contains(&position) =>
                {
                    return Some("it needs integers of fewer than 8 bits".to_owned());
                }
                _ => {}
            }
        }
        let computed = static_reads(node).into_iter().find(|value| self.is_computed[value.0])?;
        Some(depends_on_data(&values[computed.0].name))
    }

    /// Each node of `graph` and of its subgraphs that has a [refusal](Self::refusal).
    pub fn refusals(&self, graph: &Graph, values: &[ValueInfo]) -> Vec<UnsupportedNode> {
        let mut found = Vec::new();
        graph.for_each_node(&mut |node| {
            found.extend(self.refusal(node, values).map(|reason| node.unsupported(reason)));
        });
        found
    }
}

/// The reason for refusing a node that needs the elements of the value `name`, which are computed.
pub(crate) fn depends_on_data(name: &str) -> String {
    format!("a shape or a branch depends on the computed data of {}", quoted(name))
}
