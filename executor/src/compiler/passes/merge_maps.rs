//! Makes one `map` of two. A 16-bit value between them is still rounded, so no bit changes.

use std::borrow::Cow;

use stream_executor_sdk::expr::{Expr, Unary};
use stream_executor_sdk::ops::Map;

use super::fusion::Pair;
use crate::DType;
use crate::base::ranges::overlap;
use crate::compiler::expression::{Expression, Term, TermId, Terms};
use crate::compiler::graph::{Edge, Graph, Instruction};

/// A long chain is cut into maps of this many steps. Their text always fits [`Expr::MAX_BYTES`].
const MAX_STEPS: usize = 160;
/// The most steps that are added by computing the producer again for each of its uses.
const MAX_REPEATED_STEPS: usize = 12;

pub(super) fn merge<'p>(graph: &Graph<'p>, pair: Pair<'_, 'p>) -> Option<Instruction<'p>> {
    let Pair { producer, consumer, value } = pair;
    let inner = producer.expression()?;
    let outer = consumer.expression()?;
    let made = &producer.edge("out")?.view;
    let out = consumer.edge("out")?;
    if inner.arithmetic != outer.arithmetic || made.shape != out.view.shape {
        return None;
    }

    let mut merged = MergedMap { shape: &made.shape, inputs: Vec::new(), terms: Terms::default() };
    let inner_inputs = producer.reads().map(|edge| merged.input(edge));
    let inner_inputs = inner_inputs.collect::<Option<Vec<_>>>()?;
    let mut produced = merged.terms.inline(&inner, &inner_inputs);
    if made.dtype != inner.arithmetic {
        produced = merged.terms.add(Term::Unary(rounding_to(made.dtype)?, [produced]));
    }
    let outer_input = |edge: &Edge<'_>| {
        if edge.value == value { Some(produced) } else { merged.input(edge) }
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

/// The function that rounds as storing in this type does, if expressions have one.
fn rounding_to(dtype: DType) -> Option<Unary> {
    match dtype {
        DType::F16 => Some(Unary::RoundF16),
        DType::Bf16 => Some(Unary::RoundBf16),
        _ => None,
    }
}

/// Whether writing `out` may overwrite an element of `input` before it is read.
fn is_clobbered(graph: &Graph<'_>, input: &Edge<'_>, out: &Edge<'_>) -> bool {
    graph.buffer_of(input.value) == graph.buffer_of(out.value)
        && overlap(&input.view.byte_range(), &out.view.byte_range())
        && !input.view.is_same_view(&out.view)
}

/// The inputs and terms of the merged map so far.
struct MergedMap<'a, 'p> {
    /// The shape of its result.
    shape: &'a [usize],
    inputs: Vec<Edge<'p>>,
    terms: Terms,
}

impl MergedMap<'_, '_> {
    /// The term for an input of either map. Equal views of one value share an input.
    fn input(&mut self, edge: &Edge<'_>) -> Option<TermId> {
        let view = edge.view.broadcast(self.shape)?;
        let is_same = |input: &Edge<'_>| input.value == edge.value && *input.view == view;
        let place = self.inputs.iter().position(is_same).unwrap_or(self.inputs.len());
        if place == self.inputs.len() {
            let name = format!("{}x{place}", Map::INPUT_PREFIX);
            self.inputs.push(Edge::read(name, view, edge.value));
        }
        Some(self.terms.add(Term::Input(place)))
    }
}
