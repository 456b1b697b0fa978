//! What the passes that derive new weights for a product have in common.

use crate::Layout;
use crate::compiler::graph::{Graph, Instruction, Stage, Tensor, ValueId};
use crate::compiler::uses::Uses;
use crate::compiler::views::{is_broadcast, memory_order, select_axes};
use crate::program::Role;

/// Whether a value is known at initialize. Constant folding has to have run.
pub(super) fn is_constant(graph: &Graph<'_>, uses: &Uses, value: ValueId) -> bool {
    let is_folded = |index: usize| graph.instructions[index].stage == Stage::Initialize;
    graph.spec_of(value).role == Role::Constant || uses[value].definition.is_some_and(is_folded)
}

/// The constant weights of a `gemm` or a `conv`.
pub(super) struct Weights {
    /// The product's name for the operand.
    pub field: &'static str,
    /// The operand, with its axes in the order in which new weights are to be stored. A matrix
    /// keeps its orientation, which the host may have chosen for speed.
    pub stored: Tensor,
    /// The axis of `stored` that has an entry for each channel of the product's result.
    pub channel_axis: usize,
    is_transposed: bool,
}

impl Weights {
    /// `None` also if anything else reads them, since new weights would then not replace them.
    pub fn of(graph: &Graph<'_>, uses: &Uses, product: &Instruction<'_>) -> Option<Self> {
        let is_gemm = product.is_op("gemm");
        if !is_gemm && !product.is_op("conv") {
            return None;
        }
        let field = if is_gemm { "b" } else { "w" };
        let edge = product.edge(field)?;
        let is_own = is_constant(graph, uses, edge.value) && uses[edge.value].readers.len() == 1;
        if !is_own || product.is_pinned || product.stage != Stage::Execute {
            return None;
        }
        let view = &edge.view;
        let is_batched = is_gemm && view.rank() != 2;
        if is_batched || view.is_empty() || view.dtype.is_complex() || is_broadcast(view) {
            return None;
        }
        let is_transposed = is_gemm && memory_order(view) == [1, 0];
        let channel_axis = usize::from(is_gemm && !is_transposed);
        let mut weights = Self { field, stored: edge.tensor(), channel_axis, is_transposed };
        weights.stored.view = weights.oriented(view);
        Some(weights)
    }

    pub fn channels(&self) -> usize {
        self.stored.view.shape[self.channel_axis]
    }

    /// Turns a view from the operand's order of axes to the stored one, or back.
    pub fn oriented(&self, view: &Layout) -> Layout {
        if self.is_transposed { select_axes(view, &[1, 0]) } else { view.clone() }
    }
}
