//! Has a product do the work of a `map` that adds a bias or a residual and applies an activation.
//!
//! The product's result is then not rounded before the sum, so the answer can only get closer.

use std::borrow::Cow;

use stream_executor_sdk::expr::{Binary, Unary};

use super::fusion::Pair;
use crate::compiler::expression::{Expression, Term, TermId};
use crate::compiler::graph::{Edge, Graph, Instruction};
use crate::compiler::lower::to_node;
use crate::compiler::views::as_row;
use crate::{Activation, Layout};

/// The product, a bias and a residual.
const MAX_SUMMANDS: usize = 3;

/// An expression of the form `activation(a + b + ..)`.
struct Epilogue {
    /// The inputs that are added.
    summands: Vec<usize>,
    activation: Option<Activation>,
}

pub(super) fn merge<'p>(graph: &Graph<'p>, pair: Pair<'_, 'p>) -> Option<Instruction<'p>> {
    let Pair { producer, consumer, value } = pair;
    let residual_field = residual_field(producer)?;
    if producer.attribute("activation").is_some() {
        return None;
    }
    let epilogue = Epilogue::of(&*consumer.expression()?)?;
    let made = &producer.edge("out")?.view;
    let out = consumer.edge("out")?;
    let inputs: Vec<_> = consumer.reads().collect();
    let summands = epilogue.summands.iter().map(|&input| inputs[input]);
    if summands.clone().filter(|edge| edge.value == value).count() != 1 {
        return None;
    }

    let mut merged = producer.clone();
    merged.edges.retain(|edge| !edge.is_write());
    for summand in summands.filter(|edge| edge.value != value) {
        let view = summand.view.broadcast(&out.view.shape)?;
        if merged.edge("bias").is_none()
            && let Some(row) = as_row(&view, *made.shape.last()?)
        {
            merged.edges.push(Edge::read("bias", row, summand.value));
        } else {
            merged.edges.push(Edge::read(residual_field, reshaped(&view, made)?, summand.value));
            // A `beta` that had no `c` to scale must not scale this one.
            merged.attributes.to_mut().retain(|(name, _)| name != "beta");
        }
    }
    if let Some(activation) = epilogue.activation {
        merged.attributes.to_mut().push(("activation".to_owned(), activation.into()));
    }
    merged.edges.push(Edge { view: Cow::Owned(reshaped(&out.view, made)?), ..out.clone() });
    // Validation refuses a field that the product already had, a wrong type, and an overlap.
    to_node(graph, &merged).is_ok().then_some(merged)
}

/// The operand by which a product adds a whole tensor. Other ops have no epilogue.
fn residual_field(instruction: &Instruction<'_>) -> Option<&'static str> {
    if instruction.is_op("gemm") {
        Some("c")
    } else if instruction.is_op("conv") {
        Some("residual")
    } else {
        None
    }
}

impl Epilogue {
    fn of(expression: &Expression) -> Option<Self> {
        let Activated { argument, activation } = Activated::of(expression);
        Some(Self { summands: summands(expression, argument)?, activation })
    }
}

/// An expression as the activation that it ends with, if any, and the rest.
pub(super) struct Activated {
    pub argument: TermId,
    pub activation: Option<Activation>,
}

impl Activated {
    pub fn of(expression: &Expression) -> Self {
        let plain = Self { argument: expression.root, activation: None };
        match expression.term(expression.root) {
            Term::Binary(Binary::Max, [argument, floor])
                if expression.term(floor) == Term::ZERO =>
            {
                Self { argument, activation: Some(Activation::Relu) }
            }
            Term::Unary(function, [argument]) => {
                let mut activations = Activation::ALL.iter().copied();
                let activation = activations.find(|&it| Unary::from(it) == function);
                if activation.is_some() { Self { argument, activation } } else { plain }
            }
            _ => plain,
        }
    }
}

/// The inputs that `sum` adds, from left to right, if it is nothing but a short sum of inputs.
fn summands(expression: &Expression, sum: TermId) -> Option<Vec<usize>> {
    let mut inputs = Vec::new();
    let mut pending = vec![sum];
    while let Some(id) = pending.pop() {
        match expression.term(id) {
            Term::Binary(Binary::Add, [left, right]) => pending.extend([right, left]),
            Term::Input(input) if inputs.len() < MAX_SUMMANDS => inputs.push(input),
            _ => return None,
        }
    }
    Some(inputs)
}

/// The same elements in the shape of `product`, whose type they must have.
pub(super) fn reshaped(view: &Layout, product: &Layout) -> Option<Layout> {
    if view.dtype != product.dtype {
        None
    } else if view.shape == product.shape {
        Some(view.clone())
    } else {
        view.is_dense().then(|| Layout::dense(view.dtype, product.shape.clone()).at(view.offset))
    }
}
