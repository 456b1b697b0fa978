//! Chooses the nodes that we claim, and groups them into as few partitions as the others allow.
//!
//! The importer decides what is supported. It is shown each node alone, and then the nodes together,
//! since only that shows a shape which depends on computed data.

use std::collections::{BTreeMap, HashSet};

use stream_executor::{Bool, DType, Error, Result, Tensor};
use stream_executor_onnx::{Dimension, ImportOptions, Model, Port, Signature};
use stream_executor_sdk::quoted;

use crate::api;
use crate::graph::Graph;

/// An op whose name holds one of these has enough work to pay for the copies around a partition.
const HEAVY_OPS: [&str; 10] =
    ["MatMul", "Gemm", "Conv", "Attention", "Einsum", "LSTM", "GRU", "RNN", "DFT", "STFT"];
/// The length that an open axis is given when a node is imported on trial.
const TRIAL_LENGTH: usize = 2;

/// The nodes of each partition, in order.
pub(crate) fn partitions(graph: &Graph) -> Result<Vec<Vec<usize>>> {
    let mut claims =
        Claims { graph, is_claimed: graph.nodes.iter().map(|node| !node.is_taken).collect() };
    let offered = claims.members();
    let varying = graph.varying_values();
    for &index in &offered {
        if let Some(reason) = refusal_alone(graph, index, &varying) {
            claims.leave(index, &reason);
        }
    }
    claims.leave_refused(&claims.members())?;
    // A partition takes a large input for computed data, even if an earlier one has made it from shapes.
    // So each may refuse more than the whole graph did.
    let mut groups = claims.groups();
    loop {
        let mut has_left_any = false;
        for members in &groups {
            has_left_any |= claims.leave_refused(members)?;
        }
        if !has_left_any {
            break;
        }
        groups = claims.groups();
    }

    if claims.members().len() < graph.nodes.len() {
        groups.retain(|members| {
            let pays = members.iter().any(|&index| is_heavy(graph, index));
            if !pays {
                tracing::info!(
                    "leaving {} nodes to ONNX Runtime: they would not pay for their copies",
                    members.len()
                );
            }
            pays
        });
    }
    let claimed: usize = groups.iter().map(Vec::len).sum();
    if !offered.is_empty() {
        tracing::info!(
            "taking {claimed} of {} nodes, in {} partitions",
            offered.len(),
            groups.len()
        );
    }
    Ok(groups)
}

fn is_heavy(graph: &Graph, index: usize) -> bool {
    let node = &graph.nodes[index].message;
    let has_subgraph = node.attributes.iter().any(|attribute| attribute.graph.is_some());
    has_subgraph || HEAVY_OPS.iter().any(|name| node.op.contains(name))
}

/// Why the node cannot be imported even alone, if that shows. `varying` has the
/// [`Graph::varying_values`].
fn refusal_alone(graph: &Graph, index: usize, varying: &HashSet<&str>) -> Option<String> {
    if graph.nodes[index].captures && !api::passes_captured_values() {
        return Some(
            "its subgraph reads a value from outside, which needs ONNX Runtime 1.27".to_owned(),
        );
    }
    let model = match graph.trial_model(&[index]) {
        Ok(model) => model?,
        Err(error) => return Some(error.to_string()),
    };
    if let Some(refused) = model.unsupported().into_iter().next() {
        return Some(refused.reason);
    }
    // The importer writes a loop out anew for each value of a static input. That may be its count, which
    // has no bound.
    let is_unbounded = |port: &&Port| {
        port.is_static && port.dtype != Ok(DType::Bool) && varying.contains(&*port.name)
    };
    if graph.nodes[index].holds_any(&["Loop"])
        && let Some(port) = model.inputs().iter().find(is_unbounded)
    {
        return Some(format!(
            "its loop would be written out for each value of {}",
            quoted(&port.name)
        ));
    }
    let has_flag = model.inputs().iter().any(is_flag);
    let flags: &[bool] = if has_flag { &[false, true] } else { &[false] };
    flags.iter().find_map(|&flag| {
        match model.import(&trial_signature(&model, flag).ok()?, &ImportOptions::default()) {
            Err(Error::Unsupported { reason, .. }) => Some(reason),
            // Any other error may only mean that the made-up shapes do not fit.
            _ => None,
        }
    })
}

/// Whether it is a boolean that chooses a branch or a mode.
fn is_flag(port: &Port) -> bool {
    port.is_static
        && port.dtype == Ok(DType::Bool)
        && port.shape.as_ref().is_some_and(Vec::is_empty)
}

/// Made-up shapes for the inputs, with each [flag](is_flag) at `flag`.
fn trial_signature(model: &Model, flag: bool) -> Result<Signature> {
    let length = |dimension: &Dimension| match dimension {
        Dimension::Fixed(length) => *length,
        Dimension::Named(_) | Dimension::Unknown => TRIAL_LENGTH,
    };
    let mut signature = Signature::new();
    for port in model.inputs() {
        if is_flag(port) {
            signature = signature.value(&port.name, Tensor::new([], &[Bool::from(flag)])?);
        } else if let Some(shape) = &port.shape {
            signature = signature.shape(&port.name, shape.iter().map(length).collect::<Vec<_>>());
        } else if flag {
            // A mode is refused at any rank, so a rank that is not known need not stop this trial.
            signature = signature.shape(&port.name, [TRIAL_LENGTH]);
        }
    }
    Ok(signature)
}

struct Claims<'g> {
    graph: &'g Graph,
    is_claimed: Vec<bool>,
}

impl Claims<'_> {
    fn members(&self) -> Vec<usize> {
        (0..self.is_claimed.len()).filter(|&index| self.is_claimed[index]).collect()
    }

    fn leave(&mut self, index: usize, reason: &str) {
        if std::mem::replace(&mut self.is_claimed[index], false) {
            let node = &self.graph.nodes[index].message;
            tracing::info!(
                "leaving {} {} to ONNX Runtime: {reason}",
                quoted(&node.op),
                quoted(&node.name)
            );
        }
    }

    /// Leaves those of `members` that the importer refuses in one model of them. Says if there are any.
    fn leave_refused(&mut self, members: &[usize]) -> Result<bool> {
        let Some(model) = self.graph.trial_model(members)? else {
            members.iter().for_each(|&index| self.leave(index, "nothing reads its results"));
            return Ok(!members.is_empty());
        };
        let mut has_left_any = false;
        // An input that is refused belongs to a node that was left when it was tried alone.
        for refused in model.unsupported().into_iter().filter(|refused| refused.op != "input") {
            if let Ok(index) = refused.name.parse() {
                self.leave(index, &refused.reason);
                has_left_any = true;
            }
        }
        Ok(has_left_any)
    }

    /// The claimed nodes by their stage. A run takes turns: our partition of a stage, and then ONNX
    /// Runtime's nodes of that stage. So no path leaves a partition and comes back to it.
    fn groups(&self) -> Vec<Vec<usize>> {
        let graph = self.graph;
        let count = graph.nodes.len();
        let mut stages = vec![0; count];
        let mut is_constant = vec![false; count];
        for index in 0..count {
            let after = |source: usize| {
                stages[source] + usize::from(self.is_claimed[index] && !self.is_claimed[source])
            };
            stages[index] = graph.sources(index).map(after).max().unwrap_or(0);
            is_constant[index] =
                !graph.reads_input(index) && graph.sources(index).all(|it| is_constant[it]);
        }
        // A node that only prepares constants joins its first reader, and is then computed at initialize.
        for index in (0..count).rev().filter(|&index| is_constant[index] && self.is_claimed[index])
        {
            stages[index] =
                graph.targets(index).map(|target| stages[target]).min().unwrap_or(stages[index]);
        }

        let mut groups = BTreeMap::<usize, Vec<usize>>::new();
        for index in self.members() {
            groups.entry(stages[index]).or_default().push(index);
        }
        groups.into_values().collect()
    }
}
