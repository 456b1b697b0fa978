//! Chooses the order in which each temporary keeps its elements.
//!
//! A model that is written channels-first hands each convolution a permuted view, and its maps
//! write channels-first results. Here such a result is stored as its reader would like it, or else
//! as the writer's input is. So channels-last spreads along a chain of convolutions, and the copies
//! that transposed become plain ones, which are removed.

use std::borrow::Cow;

use super::copy_elimination::remove_copies;
use crate::compiler::expression::Term;
use crate::compiler::graph::{Edge, Graph, Instruction};
use crate::compiler::views::{
    compose, has_dense_rows, is_broadcast, long_axes, memory_order, select_axes,
};
use crate::program::{BufferSpec, Role};
use crate::{Access, Layout, Pass};

/// The ops that are about as fast on a view in any order.
const FLEXIBLE_OPS: &[&str] = &["map", "reduce", "resize", "gather_elements"];
/// The orders that are tried for one buffer.
const MAX_CANDIDATES: usize = 4;

/// An operand of an instruction.
#[derive(Clone, Copy)]
struct Place {
    instruction: usize,
    edge: usize,
}

pub(super) fn run(graph: &mut Graph<'_>) {
    if graph.instructions.iter().flat_map(|it| &it.edges).all(|edge| edge.view.is_dense()) {
        return;
    }
    // The operands that name each temporary, and the temporaries in the order of their first use.
    let mut places = vec![Vec::new(); graph.buffers.len()];
    let mut temps = Vec::new();
    for (instruction, user) in graph.instructions.iter().enumerate() {
        for (edge, operand) in user.edges.iter().enumerate() {
            let buffer = graph.buffer_of(operand.value);
            if graph.buffers[buffer].role != Role::Temp {
                continue;
            }
            if places[buffer].is_empty() {
                temps.push(buffer);
            }
            places[buffer].push(Place { instruction, edge });
        }
    }

    let mut is_changed = false;
    for buffer in temps {
        let Some(views) = choose_views(graph, &graph.buffers[buffer], &places[buffer]) else {
            continue;
        };
        for (place, view) in places[buffer].iter().zip(views) {
            let instruction = &mut graph.instructions[place.instruction];
            instruction.edges[place.edge].view = Cow::Owned(view);
            instruction.is_rewritten = true;
        }
        for place in &places[buffer] {
            let instruction = &mut graph.instructions[place.instruction];
            if instruction.edges[place.edge].is_write() {
                write_in_order(instruction, &graph.buffers[buffer]);
            }
        }
        is_changed = true;
    }
    if is_changed {
        remove_copies(graph, Pass::Layout);
    }
}

/// The view for each of `places` in a better order of their buffer, if there is one.
fn choose_views(graph: &Graph<'_>, spec: &BufferSpec, places: &[Place]) -> Option<Vec<Layout>> {
    let operands = places.iter().map(|place| {
        let instruction = &graph.instructions[place.instruction];
        BufferUse { instruction, edge: &instruction.edges[place.edge] }
    });
    let preferred = operands.clone().filter_map(BufferUse::preferred_view);
    let inherited = operands.clone().filter_map(BufferUse::view_in_input_order);
    for wanted in preferred.chain(inherited).take(MAX_CANDIDATES) {
        let Some(addresses) = new_addresses(&wanted, spec) else { continue };
        if addresses.is_dense() {
            return None;
        }
        let views = operands.clone().map(|operand| operand.moved(graph, &addresses));
        if let Some(views) = views.collect() {
            return Some(views);
        }
    }
    None
}

#[derive(Clone, Copy)]
struct BufferUse<'g, 'p> {
    instruction: &'g Instruction<'p>,
    edge: &'g Edge<'p>,
}

impl BufferUse<'_, '_> {
    fn is_flexible(self) -> bool {
        FLEXIBLE_OPS.iter().any(|op| self.instruction.is_op(op))
    }

    /// Its view, if its op would like that to be dense.
    fn preferred_view(self) -> Option<Layout> {
        let has_preference = match &*self.edge.name {
            "x" => ["conv", "pool", "norm", "softmax"].contains(&self.instruction.op),
            "dy" => self.instruction.is_op("conv_grad_input"),
            "out" => self.instruction.is_op("attention"),
            _ => false,
        };
        has_preference.then(|| self.edge.view.as_ref().clone())
    }

    /// A written view, with its axes in the order that they have in the writer's input.
    fn view_in_input_order(self) -> Option<Layout> {
        if !self.edge.is_write() || !self.is_flexible() {
            return None;
        }
        let out = &self.edge.view;
        let input = if self.instruction.is_op("reduce") {
            select_axes(&self.instruction.edge("x")?.view, &self.instruction.kept_axes()?)
        } else if self.instruction.is_op("map") {
            let mut inputs = self.instruction.reads();
            let whole = |edge: &Edge<'_>| edge.view.broadcast(&out.shape);
            inputs.find_map(|edge| whole(edge).filter(|view| !is_broadcast(view)))?
        } else {
            self.instruction.reads().next()?.view.as_ref().clone()
        };
        (input.rank() == out.rank()).then(|| select_axes(out, &memory_order(&input)))
    }

    /// Its view once the buffer's elements are at `addresses`, unless that is none or a worse one.
    fn moved(self, graph: &Graph<'_>, addresses: &Layout) -> Option<Layout> {
        let Self { instruction, edge } = self;
        if instruction.is_pinned || !instruction.is_pure() {
            return None;
        }
        let view = compose(addresses, &edge.view)?;
        if edge.is_write() {
            // Two parts of a buffer that lay apart may now be interleaved, which no thunk may have.
            let buffer = graph.buffer_of(edge.value);
            let mut parts =
                instruction.edges.iter().filter(|it| graph.buffer_of(it.value) == buffer);
            if !view.is_writable() || parts.any(|part| !part.view.is_same_view(&edge.view)) {
                return None;
            }
        }
        let is_as_good = has_dense_rows(&view) && (view.is_dense() || !edge.view.is_dense());
        (self.is_flexible() || is_as_good).then_some(view)
    }
}

/// Where each element of a buffer goes if that is stored in the order of the axes of `wanted`.
///
/// `wanted` may be a slice, as of some channels. Each of its axes is extended to fill the buffer.
fn new_addresses(wanted: &Layout, spec: &BufferSpec) -> Option<Layout> {
    if wanted.is_dense() {
        return Some(spec.layout());
    }
    let wanted = select_axes(wanted, &long_axes(wanted));
    let old_order = memory_order(&wanted);
    let mut shape = wanted.shape.clone();
    let mut extent = spec.elements();
    for &axis in &old_order {
        let stride = wanted.strides[axis];
        if stride == 0 || !extent.is_multiple_of(stride) {
            return None;
        }
        shape[axis] = extent / stride;
        extent = stride;
    }
    (extent == 1).then(|| select_axes(&Layout::dense(spec.dtype, shape), &old_order))
}

/// Permutes the axes of a `map` or a `reduce` so that it writes `spec` from front to back, which is
/// the form that the later passes look for.
fn write_in_order(instruction: &mut Instruction<'_>, spec: &BufferSpec) {
    let Some(out) = instruction.edge("out") else { return };
    let order = memory_order(&out.view);
    let shape = out.view.shape.clone();
    if let Some(expression) = instruction.expression() {
        if expression.has_index() {
            let place_of = |axis| order.iter().position(|&it| it == axis).unwrap_or(axis);
            let permuted = expression.rewritten(|_, term| match term {
                Term::Index(axis) => Term::Index(place_of(axis)),
                other => other,
            });
            instruction.set_expression(permuted);
        }
        for edge in &mut instruction.edges {
            let whole = edge.view.broadcast(&shape).expect("a map's inputs broadcast to `out`");
            edge.view = Cow::Owned(select_axes(&whole, &order));
        }
    } else if let Some(kept) = instruction.kept_axes() {
        for edge in &mut instruction.edges {
            let mut axes: Vec<_> = (0..edge.view.rank()).collect();
            if edge.is_write() {
                axes.clone_from(&order);
            } else {
                for (&place, &axis) in kept.iter().zip(&order) {
                    axes[place] = kept[axis];
                }
            }
            edge.view = Cow::Owned(select_axes(&edge.view, &axes));
        }
    }
    for edge in instruction.edges.iter_mut().filter(|edge| edge.name == "out") {
        if edge.access == Access::Write && edge.view.len() == spec.elements() {
            edge.keeps = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_leaves};
    use super::run;
    use crate::{DType::F32, ProgramBuilder};

    #[test]
    fn the_transposing_copies_between_two_convolutions_go() {
        let p = ProgramBuilder::new();
        let w = p.input("w", F32, [3, 1, 3]);
        let features = p.input("x", F32, [2, 5, 3]).conv(w).emit().transpose().copy();
        let sum = features + features.map("x + index(1)");
        p.output("y", sum.transpose().conv(w).emit());
        assert_leaves(
            p,
            run,
            &[
                "%7 = conv(x: %1 `x`, w: %0 `w`) from thunk 0",
                "%9 = map(x: %7, `x+index(2)`) from thunk 2",
                "%10 = map(a: %7, b: %9, `a+b`) from thunk 3",
                "%11 `y` = conv(x: %10, w: %0 `w`) from thunk 4",
            ],
        );
    }

    #[test]
    fn a_copy_stays_if_a_reader_needs_its_order() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        let for_product = x.transpose().copy();
        p.output("y", for_product.matmul(for_product).emit());
        let for_both = x.map("exp(x)");
        p.output("z", for_both.transpose().softmax() + for_both.softmax());
        p.output("flat", x.transpose().map("2 * x").reshape([16]).softmax());
        assert_keeps(p, run);
    }

    #[test]
    fn a_buffer_that_is_copied_within_itself_keeps_its_order() {
        let p = ProgramBuilder::new();
        let padded = p.temp(F32, [2, 4]);
        padded.at(0, 0).assign(p.input("x", F32, [4]));
        padded.at(0, 1).assign(padded.at(0, 0));
        p.output("y", padded.transpose().softmax());
        assert_keeps(p, run);
    }
}
