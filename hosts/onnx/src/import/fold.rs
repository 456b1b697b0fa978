//! Computes a node on the host, when its inputs are known.
//!
//! The node is translated as any other, into a program of its own, which the executor's reference
//! then evaluates. So each op is written once.

use std::collections::HashMap;
use std::hash::Hash;

use stream_executor::{ProgramBuilder, Tensor};
use xxhash_rust::xxh3::Xxh3Default;

use super::program::Draft;
use super::{ImportOptions, Importer, Known, Node, Slot};
use crate::error::{Checked, unsupported};
use crate::graph;
use crate::limits::{MAX_FOLDED, MAX_FOLDED_IN_NODE};
use crate::ops::Evaluation;

/// A node that decides no shape is computed on the host if it touches at most this many elements.
/// That is quicker than compiling a kernel for it.
const MAX_OPTIONAL_ELEMENTS: usize = 4096;

/// The outputs of the nodes that have been computed, by a hash of all that decides them. The layers
/// of a model repeat the same arithmetic on shapes.
pub(super) type Memo = HashMap<u128, Vec<Option<Known>>>;

type Outputs<'p> = Vec<Option<Slot<'p>>>;

impl<'p> Importer<'_, 'p> {
    /// The outputs of `node`, if it can be computed on the host and that is needed or cheap.
    pub(super) fn fold(
        &mut self,
        node: &graph::Node,
        inputs: &[Option<Slot<'p>>],
    ) -> Checked<Option<Outputs<'p>>> {
        // A copy would hide that a weight is one of the model's.
        if node.op.is_none_or(|op| op.evaluation != Evaluation::Foldable)
            || node.op_name == "Identity"
        {
            return Ok(None);
        }
        let mut known = Vec::new();
        for (position, input) in inputs.iter().enumerate() {
            known.push(match input {
                None => None,
                Some(Slot::Known(known)) => Some(known.clone()),
                Some(like) if node.op_name == "CastLike" && position == 1 => {
                    Some(Known::derived(self.stand_in_for(like)?))
                }
                Some(_) => return Ok(None),
            });
        }

        let is_needed = node.outputs.iter().flatten().any(|&id| self.model.analysis.is_static(id));
        let limit = if is_needed {
            MAX_FOLDED_IN_NODE.min(self.fold_budget)
        } else {
            // Half of the budget is left for the nodes that need it.
            MAX_OPTIONAL_ELEMENTS.min(self.fold_budget.saturating_sub(MAX_FOLDED / 2))
        };
        match self.compute(node, &known, limit)? {
            Some(outputs) => Ok(Some(outputs.into_iter().map(|it| it.map(Slot::Known)).collect())),
            None if is_needed => unsupported!(
                "finding a shape would take more than {MAX_FOLDED_IN_NODE} elements in this node, \
                 or {MAX_FOLDED} in all"
            ),
            None => Ok(None),
        }
    }

    /// An empty tensor of the type that the model gives `like`.
    fn stand_in_for(&self, like: &Slot<'_>) -> Checked<Tensor> {
        Ok(Tensor::from_bytes(
            self.draft.options.precision.model_type(like.dtype()),
            [0],
            Vec::new(),
        )?)
    }

    /// `None` if it would touch more than `limit` elements.
    fn compute(
        &mut self,
        node: &graph::Node,
        inputs: &[Option<Known>],
        limit: usize,
    ) -> Checked<Option<Vec<Option<Known>>>> {
        let lengths = inputs.iter().flatten().map(|known| known.tensor.len());
        let read = lengths.fold(0, usize::saturating_add);
        if read > limit {
            return Ok(None);
        }
        self.fold_budget -= read;
        let key = self.key(node, inputs)?;
        if let Some(outputs) = self.folded.get(&key) {
            return Ok(Some(outputs.clone()));
        }

        let builder = ProgramBuilder::new();
        let options = ImportOptions::default();
        let draft = Draft::new(&builder, self.model, &options);
        let slots: Vec<_> = inputs.iter().map(|input| input.clone().map(Slot::Known)).collect();
        let results = Node::new(node, &slots, &draft).lower()?;
        for (position, result) in results.iter().enumerate() {
            if let Some(result) = result {
                builder.output(&position.to_string(), draft.value(result, result.dtype())?);
            }
        }
        let (program, constants) = draft.finish()?;
        let touched =
            program.buffers().iter().map(|it| it.elements()).fold(0, usize::saturating_add);
        if touched > limit {
            return Ok(None);
        }
        self.fold_budget = self.fold_budget.saturating_sub(touched);

        let tensors = program.evaluate(&constants)?;
        let output =
            |position: usize| tensors.get(&position.to_string()).ok().cloned().map(Known::derived);
        let outputs: Vec<_> = (0..results.len()).map(output).collect();
        self.folded.insert(key, outputs.clone());
        Ok(Some(outputs))
    }

    fn key(&self, node: &graph::Node, inputs: &[Option<Known>]) -> Checked<u128> {
        let mut hasher = Xxh3Default::new();
        (&node.op_name, node.opset, node.attributes.len(), inputs.len()).hash(&mut hasher);
        for (name, value) in &node.attributes {
            name.hash(&mut hasher);
            value.hash_into(&mut hasher)?;
        }
        for input in inputs {
            let tensor = input.as_ref().map(|known| &known.tensor);
            let bytes = tensor.map(Tensor::bytes).transpose()?;
            (tensor.map(|it| (it.dtype(), it.shape())), bytes).hash(&mut hasher);
        }
        for output in &node.outputs {
            output.is_some_and(|id| self.model.values[id.0].is_used).hash(&mut hasher);
            output.is_some_and(|id| self.model.analysis.feeds_only_atan(id)).hash(&mut hasher);
        }
        Ok(hasher.digest128())
    }
}
