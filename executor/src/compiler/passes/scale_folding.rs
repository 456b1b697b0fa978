//! Moves a constant scale and shift of each channel into the product before it.
//!
//! That is what a batch norm is at inference. If the maps after a product compute an affine
//! function `f`, then the new bias is `f(bias)`, and the new weights are `f` without its shifts,
//! applied to the old ones. Helpers compute both at initialize.

use std::borrow::Cow;
use std::collections::HashMap;

use stream_executor_sdk::expr::{Binary, Unary};
use stream_executor_sdk::ops::Map;

use super::epilogue::{Activated, reshaped};
use super::weights::{Weights, is_constant};
use crate::compiler::expression::{Expression, Term, TermId, Terms};
use crate::compiler::graph::{Edge, Graph, Insertion, Instruction, Stage, Tensor};
use crate::compiler::lower::to_node;
use crate::compiler::uses::Uses;
use crate::compiler::views::as_row;
use crate::{Activation, DType, Layout, Pass};

/// The most maps that are folded into one product.
const MAX_MAPS: usize = 8;
/// The product moves to the place of the last map, which may be this many instructions later.
const MAX_DISTANCE: usize = 64;

pub(super) fn run(graph: &mut Graph<'_>) {
    if !graph.instructions.iter().any(|it| it.is_op("gemm") || it.is_op("conv")) {
        return;
    }
    let uses = Uses::of(graph);
    let mut is_removed = vec![false; graph.instructions.len()];
    let mut helpers = Vec::new();
    let chains = (0..graph.instructions.len()).filter_map(|index| Chain::of(graph, &uses, index));
    for chain in chains.collect::<Vec<_>>() {
        let Some(Folded { mut product, new_helpers }) = chain.fold(graph) else { continue };
        let last = chain.maps[chain.maps.len() - 1];
        product.origins = std::mem::take(&mut graph.instructions[chain.product].origins);
        is_removed[chain.product] = true;
        for &index in &chain.maps {
            product.origins.append(&mut graph.instructions[index].origins);
            is_removed[index] = index != last;
        }
        graph.instructions[last] = product;
        let insertion = |instruction| Insertion { before: last, instruction };
        helpers.extend(new_helpers.into_iter().map(insertion));
    }
    graph.splice(&is_removed, helpers, Pass::ScaleFolding);
}

/// An affine function of a product's result, which is input 0.
#[derive(Clone, Copy)]
struct Affine {
    whole: TermId,
    /// The function without its shifts.
    linear: TermId,
}

/// A product, and the maps after it that are affine in its result.
struct Chain {
    product: usize,
    weights: Weights,
    maps: Vec<usize>,
    terms: Terms,
    /// The constant with an entry for each channel that is input `n + 1` of the terms.
    rows: Vec<Tensor>,
    function: Affine,
    /// What the last map applies to the function.
    activation: Option<Activation>,
}

struct Folded<'p> {
    product: Instruction<'p>,
    new_helpers: Vec<Instruction<'p>>,
}

impl Chain {
    /// The chain that starts at `index`, if folding it does more than an epilogue would.
    fn of(graph: &Graph<'_>, uses: &Uses, index: usize) -> Option<Self> {
        let product = &graph.instructions[index];
        let weights = Weights::of(graph, uses, product)?;
        let adds_tensor = product.edge("c").or(product.edge("residual")).is_some();
        let has_varying_bias =
            product.edge("bias").is_some_and(|bias| !is_constant(graph, uses, bias.value));
        if adds_tensor || has_varying_bias || product.attribute("activation").is_some() {
            return None;
        }
        // A wider result would lose the bits of the scale that the weights cannot hold.
        if product.edge("out")?.view.dtype != weights.stored.view.dtype {
            return None;
        }
        let mut terms = Terms::default();
        let x = terms.add(Term::Input(0));
        let mut chain = Self {
            product: index,
            weights,
            maps: Vec::new(),
            terms,
            rows: Vec::new(),
            function: Affine { whole: x, linear: x },
            activation: None,
        };
        while chain.maps.len() < MAX_MAPS && chain.activation.is_none() {
            if chain.extend(graph, uses).is_none() {
                break;
            }
        }

        let is_worthwhile = if chain.function.linear == x {
            let shifts = chain.inputs_of(chain.function.whole).len() - 1;
            shifts + usize::from(product.edge("bias").is_some()) > 1
        } else {
            // A scale that is only a number is no reason to round the weights again.
            chain.inputs_of(chain.function.linear).len() > 1
        };
        is_worthwhile.then_some(chain)
    }

    /// Takes in the only reader of the chain's result, if that is an affine map.
    fn extend(&mut self, graph: &Graph<'_>, uses: &Uses) -> Option<()> {
        let last = self.maps.last().copied().unwrap_or(self.product);
        let made = graph.instructions[last].edge("out").filter(|out| out.replaces_buffer())?;
        let [index] = uses[made.value].readers[..] else { return None };
        let map = &graph.instructions[index];
        let out = map.edge("out").filter(|out| out.view.dtype == made.view.dtype)?;
        let mut operands = graph.instructions[self.product].reads();
        let can_move = operands.all(|edge| uses[edge.value].outlasts(index));
        let is_near = index - self.product <= MAX_DISTANCE;
        if uses[made.value].escapes || map.is_pinned || !can_move || !is_near {
            return None;
        }
        let expression = map.expression().filter(|expression| !expression.has_index())?;

        let mut inputs = Vec::new();
        for edge in map.reads() {
            let view = edge.view.broadcast(&out.view.shape)?;
            let input = if edge.value == made.value {
                let reads_all = view.is_dense() && view.len() == made.view.len();
                reads_all.then_some(Dependence::Varying(self.function))?
            } else if is_constant(graph, uses, edge.value) && !view.dtype.is_integer() {
                let view = as_row(&view, self.weights.channels())?;
                self.rows.push(Tensor { value: edge.value, view });
                Dependence::Constant(self.terms.add(Term::Input(self.rows.len())))
            } else {
                return None;
            };
            inputs.push(input);
        }
        let Activated { argument, activation } = Activated::of(&expression);
        self.function = self.inline(&expression, argument, &inputs)?;
        self.activation = activation;
        self.maps.push(index);
        Some(())
    }

    /// Adds the term `root` of a map's expression, if it is affine.
    fn inline(
        &mut self,
        expression: &Expression,
        root: TermId,
        inputs: &[Dependence],
    ) -> Option<Affine> {
        let part = expression.terms.extract(root, expression.arithmetic, |_, term| term);
        let mut known = HashMap::new();
        for (id, term) in part.terms.iter() {
            let dependence = match term {
                Term::Input(input) => inputs[input],
                _ => self.apply(term, |argument| known[&argument])?,
            };
            known.insert(id, dependence);
        }
        match known[&part.root] {
            Dependence::Varying(function) => Some(function),
            Dependence::Constant(_) => None,
        }
    }

    /// Adds one operation, unless its result is neither constant nor affine.
    fn apply(&mut self, term: Term, of: impl Fn(TermId) -> Dependence) -> Option<Dependence> {
        use Binary::{Add, Divide, Multiply, Subtract};
        use Dependence::{Constant, Varying};
        let whole = self.terms.add(term.with_arguments(|argument| of(argument).whole()));
        if term.arguments().iter().all(|&argument| matches!(of(argument), Constant(_))) {
            return Some(Constant(whole));
        }
        let scaled = term.with_arguments(|argument| of(argument).linear());
        let linear = match term {
            Term::Unary(Unary::Negate, _) => scaled,
            Term::Binary(operator, [left, right]) => match (operator, of(left), of(right)) {
                (Add | Subtract, Varying(x), Constant(_)) | (Add, Constant(_), Varying(x)) => {
                    self.terms.get(x.linear)
                }
                (Subtract, Constant(_), Varying(x)) => Term::Unary(Unary::Negate, [x.linear]),
                (Multiply | Divide, Varying(_), Constant(_)) => scaled,
                (Multiply, Constant(_), Varying(_)) => scaled,
                _ => return None,
            },
            _ => return None,
        };
        Some(Varying(Affine { whole, linear: self.terms.add(linear) }))
    }

    /// The inputs that a term depends on.
    fn inputs_of(&self, root: TermId) -> Vec<usize> {
        let part = self.terms.extract(root, self.weights.stored.view.dtype, |_, term| term);
        let input = |(_, term)| if let Term::Input(input) = term { Some(input) } else { None };
        part.terms.iter().filter_map(input).collect()
    }

    /// The product with new weights and a new bias, writing the result of the last map.
    fn fold<'p>(&self, graph: &mut Graph<'p>) -> Option<Folded<'p>> {
        let mut product = graph.instructions[self.product].clone();
        let made = product.edge("out")?.view.as_ref().clone();
        let out = graph.instructions[*self.maps.last()?].edge("out")?;
        let out = Edge { view: Cow::Owned(reshaped(&out.view, &made)?), ..out.clone() };
        let old_bias = product.edge("bias").map(Edge::tensor);
        product.edges.retain(|edge| !edge.is_write() && edge.name != "bias");
        let mut new_helpers = Vec::new();

        if self.terms.get(self.function.linear) != Term::Input(0) {
            let Weights { field, stored, channel_axis, .. } = &self.weights;
            let scaled = graph.add_result(stored.view.dtype, stored.view.shape.clone());
            let operand = product.edges.iter_mut().find(|edge| edge.name == *field)?;
            *operand = Edge::read(*field, self.weights.oriented(&scaled.view), scaled.value);
            let linear = self.function.linear;
            let scaling = self.helper(&product, linear, Some(stored), scaled, *channel_axis);
            let may_overflow = stored.view.dtype == DType::F16;
            new_helpers.push(Instruction { may_overflow, ..scaling });
        }
        if old_bias.is_some() || self.function.whole != self.function.linear {
            let bias = graph.add_result(made.dtype, vec![self.weights.channels()]);
            product.edges.push(bias.tensor().read_as("bias"));
            new_helpers.push(self.helper(
                &product,
                self.function.whole,
                old_bias.as_ref(),
                bias,
                0,
            ));
        }
        if let Some(activation) = self.activation {
            product.attributes.to_mut().push(("activation".to_owned(), activation.into()));
        }
        product.edges.push(out);
        product.is_rewritten = true;
        let is_valid = new_helpers.iter().chain([&product]).all(|it| to_node(graph, it).is_ok());
        is_valid.then_some(Folded { product, new_helpers })
    }

    /// The map that writes the term `root` to `out`, with `x` or else 0 as the product's result.
    fn helper<'p>(
        &self,
        product: &Instruction<'p>,
        root: TermId,
        x: Option<&Tensor>,
        out: Edge<'p>,
        channel_axis: usize,
    ) -> Instruction<'p> {
        let along_channels = |row: &Tensor| {
            let mut strides = vec![0; out.view.rank()];
            strides[channel_axis] = row.view.strides[0];
            let view = Layout::strided(row.view.dtype, out.view.shape.clone(), strides);
            Tensor { value: row.value, view: view.at(row.view.offset) }
        };
        let mut inputs = Vec::new();
        let expression = self.terms.extract(root, Map::arithmetic([out.view.dtype]), |_, term| {
            let input = match (term, x) {
                (Term::Input(0), None) => return Term::ZERO,
                (Term::Input(0), Some(x)) => x.clone(),
                (Term::Input(input), _) => along_channels(&self.rows[input - 1]),
                (other, _) => return other,
            };
            inputs.push(input);
            Term::Input(inputs.len() - 1)
        });
        Instruction::helper(expression, inputs, out, product.origins[0], Stage::Initialize)
    }
}

/// How a term depends on the product's result.
#[derive(Clone, Copy)]
enum Dependence {
    Constant(TermId),
    Varying(Affine),
}

impl Dependence {
    fn whole(self) -> TermId {
        match self {
            Self::Constant(id) => id,
            Self::Varying(function) => function.whole,
        }
    }

    fn linear(self) -> TermId {
        match self {
            Self::Constant(id) => id,
            Self::Varying(function) => function.linear,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::constant_folding;
    use super::super::testing::{assert_keeps, assert_leaves};
    use super::run;
    use crate::{DType::F32, ProgramBuilder};

    #[test]
    fn a_scale_and_a_shift_go_into_the_weights_and_the_bias() {
        let p = ProgramBuilder::new();
        let features = p.input("x", F32, [1, 5, 3]).conv(p.constant("w", F32, [4, 1, 3])).emit();
        let scale = p.constant("variance", F32, [4]).map("rsqrt(x)");
        p.output("y", ((features - p.constant("mean", F32, [4])) * scale).map("relu(x)"));
        let fold = |graph: &mut super::Graph<'_>| {
            constant_folding::run(graph, 1 << 40);
            run(graph);
        };
        assert_leaves(
            p,
            fold,
            &[
                "%13 `y` = conv(x: %0 `x`, w: %14, bias: %15, activation: `relu`) from thunk 0, 2, 3, 4",
            ],
        );
    }

    #[test]
    fn only_a_constant_scale_of_each_channel_is_folded_and_only_into_unshared_weights() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        let row = p.constant("row", F32, [4]);
        let product = |name| x.matmul(p.constant(name, F32, [4, 4]));
        let shared = p.constant("shared", F32, [4, 4]);
        let read_twice = product("read_twice").emit();
        let results = [
            product("varying").emit() * x.at(0, 0),
            product("by_row").emit() * row.reshape([4, 1]),
            product("by_number").emit() * 2.0,
            product("bias_only").emit() + row,
            row / product("divisor").emit(),
            product("accumulating").plus(x).emit() * row,
            x.matmul(shared).emit() * row + shared,
            read_twice * row + read_twice,
        ];
        for (index, result) in results.into_iter().enumerate() {
            p.output(&format!("y{index}"), result);
        }
        assert_keeps(p, run);
    }
}
