//! Makes one `map` of two. The value between them is still converted to its type, so no bit changes.

use std::borrow::Cow;

use stream_executor_sdk::expr::{Expr, Unary};
use stream_executor_sdk::ops::Map;

use super::fusion::Pair;
use crate::base::ranges::overlap;
use crate::compiler::expression::{Expression, Term, TermId, Terms};
use crate::compiler::graph::{Edge, Graph, Instruction, ValueId};
use crate::compiler::views::compose_positions;
use crate::{DType, Layout};

/// A long chain is cut into maps of this many steps. Their text always fits [`Expr::MAX_BYTES`].
const MAX_STEPS: usize = 160;
/// The most steps that are added by computing the producer again for each of its uses.
const MAX_REPEATED_STEPS: usize = 12;

/// `read` is the consumer's view of the producer's result, which may reshape or transpose it.
pub(super) fn merge<'p>(
    graph: &Graph<'p>,
    pair: Pair<'_, 'p>,
    read: &Layout,
) -> Option<Instruction<'p>> {
    let Pair { producer, consumer, value } = pair;
    let inner = producer.expression()?;
    let outer = consumer.expression()?;
    let made = &producer.edge("out")?.view;
    let out = consumer.edge("out")?;
    let is_rearranged = !read.is_same_view(made);
    if inner.arithmetic != outer.arithmetic || (is_rearranged && inner.has_index()) {
        return None;
    }

    let mut merged = MergedMap { inputs: Vec::new(), terms: Terms::default() };
    let inner_inputs = producer.reads().map(|edge| {
        let view = edge.view.broadcast(&made.shape)?;
        let view = if is_rearranged { compose_positions(&view, read)? } else { view };
        Some(merged.input(edge.value, view))
    });
    let inner_inputs = inner_inputs.collect::<Option<Vec<_>>>()?;
    let mut produced = merged.terms.inline(&inner, &inner_inputs);
    // Storing a float as an integer saturates, where a cast of an exact step would wrap.
    if made.dtype.is_integer() && made.dtype != DType::Bool && inner.arithmetic.is_float() {
        return None;
    }
    if needs_cast(producer, &inner, made.dtype) {
        produced = merged.terms.add(Term::Unary(Unary::cast_to(made.dtype)?, [produced]));
    }
    let outer_input = |edge: &Edge<'_>| {
        if edge.value == value {
            return Some(produced);
        }
        Some(merged.input(edge.value, edge.view.broadcast(&out.view.shape)?))
    };
    let outer_inputs = consumer.reads().map(outer_input).collect::<Option<Vec<_>>>()?;
    let root = merged.terms.inline(&outer, &outer_inputs);
    let expression = Expression { arithmetic: outer.arithmetic, terms: merged.terms, root };

    let size = expression.size();
    let steps_apart = inner.size().steps + outer.size().steps;
    let is_small = size.steps <= MAX_STEPS.min(steps_apart + MAX_REPEATED_STEPS)
        && expression.terms.count() <= MAX_STEPS
        && size.height <= Expr::MAX_LEVELS
        && merged.inputs.len() <= Expr::MAX_INPUTS;
    if !is_small || merged.inputs.iter().any(|input| is_clobbered(graph, input, out)) {
        return None;
    }
    let mut edges = merged.inputs;
    edges.push(out.clone());
    // The operands' types decide the arithmetic, and the value between the two is no operand now.
    if Map::arithmetic(edges.iter().map(|edge| edge.view.dtype)) != expression.arithmetic {
        return None;
    }
    Some(Instruction {
        edges,
        attributes: Cow::Borrowed(&[]),
        built_expression: Some(Box::new(expression)),
        origins: Default::default(),
        ..*consumer
    })
}

/// Whether the merged map has to convert the producer's result as storing it did. Without that it
/// might keep more bits, or be computed in integers where it was a float.
fn needs_cast(producer: &Instruction<'_>, inner: &Expression, stored: DType) -> bool {
    if stored != inner.arithmetic {
        return true;
    }
    let inner_types: Vec<_> = producer.reads().map(|edge| edge.view.dtype).collect();
    if stored.is_integer() {
        return inner_types.contains(&DType::U64);
    }
    let as_integer = inner.typed(&inner_types, DType::I64);
    as_integer.is_none_or(|typed| typed.result().is_integer())
}

/// Whether writing `out` may overwrite an element of `input` before it is read.
fn is_clobbered(graph: &Graph<'_>, input: &Edge<'_>, out: &Edge<'_>) -> bool {
    graph.buffer_of(input.value) == graph.buffer_of(out.value)
        && overlap(&input.view.byte_range(), &out.view.byte_range())
        && !input.view.is_same_view(&out.view)
}

/// The inputs and terms of the merged map so far.
struct MergedMap<'p> {
    inputs: Vec<Edge<'p>>,
    terms: Terms,
}

impl MergedMap<'_> {
    /// The term for an input of either map. Equal views of one value share an input.
    fn input(&mut self, value: ValueId, view: Layout) -> TermId {
        let is_same = |input: &Edge<'_>| input.value == value && input.view.is_same_view(&view);
        let place = self.inputs.iter().position(is_same).unwrap_or(self.inputs.len());
        if place == self.inputs.len() {
            let name = format!("{}x{place}", Map::INPUT_PREFIX);
            self.inputs.push(Edge::read(name, view, value));
        }
        self.terms.add(Term::Input(place))
    }
}
