//! Cuts each large `map` that runs at initialize into slices.
//!
//! The loader then needs only one slice of a weight on the device while it computes a derived
//! constant, and only a few slices of that constant while a plan packs it.

use std::borrow::Cow;

use stream_executor_sdk::expr::Step;
use stream_executor_sdk::ops::Op;
use stream_executor_sdk::{ALIGNMENT, Axis, Layout, Operand, coalesce};

use super::graph::Stage;
use super::lower::{LoweredThunk, Module};
use crate::program::validate::check_compiled;
use crate::program::{BufferSpec, Node};

/// Slicing a smaller map would cost more in launches than it saves in memory.
const MIN_MAP_BYTES: usize = 16 << 20;
/// About how many slices a map is cut into. The largest may be `2 / SLICES` of it.
pub(crate) const SLICES: usize = 64;

pub(super) fn run(module: &mut Module<'_>) {
    for thunk in std::mem::take(&mut module.thunks) {
        let is_folded = thunk.stage == Stage::Initialize;
        let Some(slices) = is_folded.then(|| slices(&thunk.node, &module.buffers.specs)).flatten()
        else {
            module.thunks.push(thunk);
            continue;
        };
        let with_node = |node| LoweredThunk { node: Cow::Owned(node), ..thunk.clone() };
        module.thunks.extend(slices.into_iter().map(with_node));
    }
}

/// The maps that together do the work of `node`, if it is a large map.
fn slices(node: &Node, buffers: &[BufferSpec]) -> Option<Vec<Node>> {
    let operands = &node.descriptor.operands;
    let is_large = |it: &Operand| it.len().saturating_mul(it.dtype.size()) >= MIN_MAP_BYTES;
    if !operands.iter().any(is_large) || node.host.is_some() || node.custom_kind.is_some() {
        return None;
    }
    let Ok(Op::Map(map)) = Op::parse(&node.descriptor) else { return None };
    // `index(axis)` would start from 0 again in each slice.
    let has_index = map.expr.steps().iter().any(|step| matches!(step, Step::Index(_)));
    if has_index || map.out.is_empty() {
        return None;
    }

    let order = map.out.axes_by_stride();
    let in_order = |view: &Layout| Some(view.broadcast(&map.out.shape)?.with_axes(order.clone()));
    let views: Vec<_> = operands.iter().map(|operand| in_order(operand)).collect::<Option<_>>()?;
    let strides: Vec<_> = views.iter().map(|view| &*view.strides).collect();
    let whole = Slice {
        axes: coalesce(&views[0].shape, &strides),
        offsets: operands.iter().map(|operand| operand.offset).collect(),
    };
    whole.cut(SLICES).iter().map(|slice| slice.to_node(node, buffers)).collect()
}

/// Some of the elements of a map.
struct Slice {
    /// The loops over them, the outermost first, with a stride for each operand.
    axes: Vec<Axis>,
    /// The first element of each operand.
    offsets: Vec<usize>,
}

impl Slice {
    /// Cuts the outermost axis into about `count` ranges. If it is too short, the next is cut too.
    fn cut(&self, count: usize) -> Vec<Self> {
        let rows = self.axes[0].size;
        if rows < count && self.axes.len() > 1 {
            let cut_row = |row| {
                let mut row = self.rows(row, 1);
                row.axes.remove(0);
                row.cut(count.div_ceil(rows))
            };
            return (0..rows).flat_map(cut_row).collect();
        }
        let mut height = rows.div_ceil(count);
        if height > ALIGNMENT {
            // A multiple of `ALIGNMENT` rows keeps every operand's alignment, so the slices share a plan.
            height = height.next_multiple_of(ALIGNMENT);
        }
        (0..rows).step_by(height).map(|first| self.rows(first, height.min(rows - first))).collect()
    }

    /// `count` steps of the outermost axis, from `first` on.
    fn rows(&self, first: usize, count: usize) -> Self {
        let mut axes = self.axes.clone();
        axes[0].size = count;
        let offsets = self.offsets.iter().zip(&axes[0].strides);
        let offsets = offsets.map(|(offset, stride)| offset + first * stride).collect();
        Self { axes, offsets }
    }

    /// The map that computes these elements of `node`, if that is valid.
    fn to_node(&self, node: &Node, buffers: &[BufferSpec]) -> Option<Node> {
        let shape: Vec<_> = self.axes.iter().map(|axis| axis.size).collect();
        let mut node = node.clone();
        for (index, operand) in node.descriptor.operands.iter_mut().enumerate() {
            let strides: Vec<_> = self.axes.iter().map(|axis| axis.strides[index]).collect();
            let layout = Layout::strided(operand.dtype, shape.clone(), strides);
            operand.set_layout(layout.at(self.offsets[index]));
        }
        check_compiled(&mut node, buffers).ok().map(|()| node)
    }
}
