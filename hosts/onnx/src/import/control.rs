//! `If`, `Loop` and `Scan`. Only the branch that is taken is imported, and a loop is written out.

use stream_executor::{Bool, Tensor, Value};

use super::{Importer, Known, Node, Slot};
use crate::analysis::depends_on_data;
use crate::error::{Checked, Refusal, invalid, require, unsupported};
use crate::graph::{self, Attribute, Graph, ValueId};
use crate::limits::MAX_NODES;
use crate::ops::axis_of;

/// The values of a node or a subgraph, or `None` if something inside it is unsupported.
type Outcome<'p> = Checked<Option<Vec<Slot<'p>>>>;

fn subgraph<'g>(node: &'g graph::Node, name: &str) -> Checked<&'g Graph> {
    match node.attribute(name) {
        Some(Attribute::Graph(graph)) => Ok(graph),
        _ => invalid!("it needs a graph as `{name}`"),
    }
}

/// All of `inputs`, none of which may be left out.
fn all_given<'p>(inputs: &[Option<Slot<'p>>]) -> Checked<Vec<Slot<'p>>> {
    match inputs.iter().cloned().collect() {
        Some(inputs) => Ok(inputs),
        None => invalid!("it leaves out one of its inputs"),
    }
}

impl<'p> Importer<'_, 'p> {
    pub(super) fn control_flow(
        &mut self,
        node: &graph::Node,
        inputs: &[Option<Slot<'p>>],
    ) -> Outcome<'p> {
        match node.op_name.as_str() {
            "If" => {
                let is_true = Node::new(node, inputs, &self.draft).known_int(0)? != 0;
                self.call(
                    node,
                    subgraph(node, if is_true { "then_branch" } else { "else_branch" })?,
                    Vec::new(),
                )
            }
            "Loop" => self.unroll_loop(node, inputs),
            _ => self.unroll_scan(node, inputs),
        }
    }

    fn call(&mut self, node: &graph::Node, graph: &Graph, arguments: Vec<Slot<'p>>) -> Outcome<'p> {
        let (wanted, given) = (graph.inputs.len(), arguments.len());
        require!(wanted == given, "its graph takes {wanted} inputs, not {given}");
        self.visit(node, wanted + graph.outputs.len()).map_err(Refusal::Failed)?;
        for (id, argument) in graph.inputs.iter().zip(arguments) {
            self.slots[id.0] = Some(argument);
        }
        self.walk(graph).map_err(Refusal::Failed)?;
        self.draft.builder.name_thunks(Some(&node.name));
        Ok(self.outputs_of(graph))
    }

    fn is_true(&self, slot: &Slot<'_>, id: ValueId) -> Checked<bool> {
        match slot {
            Slot::Known(known) if known.tensor.len() == 1 => Ok(known.integers()?[0] != 0),
            Slot::Known(_) => invalid!("its condition is not one value"),
            _ => Err(Refusal::Unsupported(depends_on_data(&self.model.values[id.0].name))),
        }
    }

    fn unroll_loop(&mut self, node: &graph::Node, inputs: &[Option<Slot<'p>>]) -> Outcome<'p> {
        let body = subgraph(node, "body")?;
        let reader = Node::new(node, inputs, &self.draft);
        let limit = if reader.has(0) { reader.known_int(0)? } else { i64::MAX };
        let has_condition = reader.has(1);
        let mut goes_on = !has_condition || reader.known_int(1)? != 0;
        if !has_condition && limit > MAX_NODES as i64 {
            unsupported!("it has more than the limit of {MAX_NODES} iterations");
        }
        let mut state = all_given(inputs.get(2..).unwrap_or_default())?;
        require!(body.outputs.len() > state.len(), "its body has too few outputs");

        let mut collected = vec![Vec::new(); body.outputs.len() - 1 - state.len()];
        for iteration in 0..limit {
            if !goes_on {
                break;
            }
            let counters = [Tensor::new([], &[iteration])?, Tensor::new([], &[Bool::from(true)])?];
            let counters = counters.map(|tensor| Slot::Known(Known::derived(tensor)));
            let count = state.len();
            let Some(results) =
                self.call(node, body, counters.into_iter().chain(state).collect())?
            else {
                return Ok(None);
            };
            goes_on = !has_condition || self.is_true(&results[0], body.outputs[0])?;
            state = results[1..=count].to_vec();
            for (list, result) in collected.iter_mut().zip(&results[1 + count..]) {
                list.push(result.clone());
            }
        }
        for list in &collected {
            state.push(Slot::Computed(self.stack(list, 0)?));
        }
        Ok(Some(state))
    }

    fn unroll_scan(&mut self, node: &graph::Node, inputs: &[Option<Slot<'p>>]) -> Outcome<'p> {
        if node.opset < 9 {
            unsupported!("it has the batches of opset 8");
        }
        let body = subgraph(node, "body")?;
        let reader = Node::new(node, inputs, &self.draft);
        let scanned = reader.size("num_scan_inputs", 0)?;
        require!((1..=inputs.len()).contains(&scanned), "it has no {scanned} inputs to scan");
        let count = inputs.len() - scanned;
        require!(body.outputs.len() >= count, "its body has too few outputs");
        let setting = |name, at: usize| {
            Ok::<_, Refusal>(reader.ints(name)?.and_then(|it| it.get(at).copied()).unwrap_or(0))
        };

        // Each sequence gets the axis that is scanned first, in the order in which it is read.
        let mut sequences = Vec::new();
        for at in 0..scanned {
            let sequence = reader.input_as_it_is(count + at)?;
            let axis = axis_of(setting("scan_input_axes", at)?, sequence.rank())?;
            let others = (0..sequence.rank()).filter(|&other| other != axis);
            let sequence = sequence.permute([axis].into_iter().chain(others).collect::<Vec<_>>());
            sequences.push(if setting("scan_input_directions", at)? == 0 {
                sequence
            } else {
                sequence.flip(0)
            });
        }
        let mut placements = Vec::new();
        for at in 0..body.outputs.len() - count {
            placements.push((
                setting("scan_output_axes", at)?,
                setting("scan_output_directions", at)? != 0,
            ));
        }
        self.draft.builder.check()?;
        let length = sequences[0].shape()[0];
        require!(
            sequences.iter().all(|it| it.shape()[0] == length),
            "its sequences differ in length"
        );

        let mut state = all_given(&inputs[..count])?;
        let mut collected = vec![Vec::new(); placements.len()];
        for step in 0..length {
            state.extend(sequences.iter().map(|sequence| Slot::Computed(sequence.at(0, step))));
            let Some(results) = self.call(node, body, state)? else { return Ok(None) };
            state = results[..count].to_vec();
            for (list, result) in collected.iter_mut().zip(&results[count..]) {
                list.push(result.clone());
            }
        }
        for (mut list, (axis, is_reversed)) in collected.into_iter().zip(placements) {
            if is_reversed {
                list.reverse();
            }
            state.push(Slot::Computed(self.stack(&list, axis)?));
        }
        Ok(Some(state))
    }

    /// Joins the results of all iterations along a new axis.
    fn stack(&self, results: &[Slot<'p>], axis: i64) -> Checked<Value<'p>> {
        let Some(last) = results.last() else {
            unsupported!("it has no iteration, so the shape of what it collects is not known");
        };
        let axis = axis_of(axis, last.shape().len() + 1)?;
        let mut parts = Vec::new();
        for result in results {
            parts.push(self.draft.value(result, last.dtype())?.unsqueeze(axis));
        }
        Ok(self.draft.builder.concat(axis, &parts))
    }
}
