//! Cuts each large `map` that runs at initialize into slices.
//!
//! The loader then needs only one slice of a weight on the device while it computes a derived
//! constant, and only a few slices of that constant while a plan packs it.

use std::borrow::Cow;

use stream_executor_sdk::expr::Step;
use stream_executor_sdk::ops::Op;
use stream_executor_sdk::{ALIGNMENT, Layout, coalesce};

use super::graph::Stage;
use super::lower::{LoweredThunk, Module};
use crate::program::Node;

/// The most slices of one map.
const MAX_SLICES: usize = 64;
/// A smaller slice would cost more in launches than it saves in memory.
const MIN_SLICE_BYTES: usize = 512 << 10;
/// A map that is too small for this many slices stays whole.
const MIN_SLICES: usize = 32;

pub(super) fn run(module: &mut Module<'_>) {
    for thunk in std::mem::take(&mut module.thunks) {
        let slices = if thunk.stage == Stage::Initialize { slices(&thunk.node) } else { None };
        let Some(slices) = slices else {
            module.thunks.push(thunk);
            continue;
        };
        let with_node = |node| LoweredThunk { node: Cow::Owned(node), ..thunk.clone() };
        module.thunks.extend(slices.into_iter().map(with_node));
    }
}

/// The maps that together do the work of `node`, if it is a large map.
fn slices(node: &Node) -> Option<Vec<Node>> {
    let operands = &node.descriptor.operands;
    let bytes =
        operands.iter().map(|operand| operand.len().saturating_mul(operand.dtype.size())).max()?;
    let count = MAX_SLICES.min(bytes / MIN_SLICE_BYTES);
    if count < MIN_SLICES || node.host.is_some() || node.custom_kind.is_some() {
        return None;
    }
    let Ok(Op::Map(map)) = Op::parse(&node.descriptor) else { return None };
    // A slice would count its positions from 0.
    let has_index = map.expr.steps().iter().any(|step| matches!(step, Step::Index(_)));
    if has_index || map.out.is_empty() {
        return None;
    }

    let order = map.out.axes_by_stride();
    let in_order = |view: &Layout| Some(view.broadcast(&map.out.shape)?.with_axes(order.clone()));
    let views: Vec<_> = operands.iter().map(|operand| in_order(operand)).collect::<Option<_>>()?;
    let strides: Vec<_> = views.iter().map(|view| &*view.strides).collect();
    let axes = coalesce(&views[0].shape, &strides);
    let rows = axes[0].size;
    let mut height = rows.div_ceil(count);
    if height > ALIGNMENT {
        // Slices that are aligned alike share one plan.
        height = height.next_multiple_of(ALIGNMENT);
    }

    let slice = |first: usize| {
        let mut shape: Vec<_> = axes.iter().map(|axis| axis.size).collect();
        shape[0] = height.min(rows - first);
        let mut slice = node.clone();
        for (index, operand) in slice.descriptor.operands.iter_mut().enumerate() {
            let strides: Vec<_> = axes.iter().map(|axis| axis.strides[index]).collect();
            let offset = operand.offset + first * strides[0];
            operand.layout = Layout::strided(operand.dtype, shape.clone(), strides).at(offset);
        }
        slice
    };
    Some((0..rows).step_by(height).map(slice).collect())
}
