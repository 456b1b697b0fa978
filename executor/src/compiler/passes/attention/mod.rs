//! Makes one `attention` of two products with a softmax between them.
//!
//! The match starts at the second product and goes back through the softmax to the first, with
//! every tensor seen as `[batch, heads, rows, columns]`. [`scores`] reads the maps ahead of the
//! softmax, [`operands`] finds the queries, keys and values, and [`mask`] makes the mask.

mod mask;
mod operands;
mod scores;

use std::borrow::Cow;

use stream_executor_sdk::expr::Unary;

use super::replace::Replacer;
use crate::compiler::expression::{Term, TermId};
use crate::compiler::graph::{Edge, Graph, Instruction, Tensor};
use crate::compiler::lower::to_node;
use crate::compiler::trace::Trace;
use crate::compiler::uses::Uses;
use crate::compiler::views::{compose, reshape, select_axes};
use crate::{Attribute, DType, Pass, Precision};
use mask::{Mask, MaskHelpers};
use operands::Operands;
use scores::Scores;

/// Attention kernels are made for heads up to this wide. Products are faster for wider ones.
const MAX_HEAD_WIDTH: usize = 256;
/// One batch axis is split into at most this many heads, unless a reader shows that it has more.
const MAX_HEADS: usize = 128;
/// The order of `attention`'s axes, from `[batch, heads, rows, columns]`.
const HEADS_INSIDE: [usize; 4] = [0, 2, 1, 3];

pub(super) fn run(graph: &mut Graph<'_>) {
    if !graph.instructions.iter().any(|instruction| instruction.is_op("softmax")) {
        return;
    }
    let uses = Uses::of(graph);
    let mut replacer = Replacer::new(graph, &uses);
    let mut mask_helpers = MaskHelpers::default();
    for index in 0..graph.instructions.len() {
        let Some(Match { mut attention, mask }) = find(graph, &uses, index) else { continue };
        if to_node(graph, &attention).is_err() {
            continue;
        }
        if let Some(mask) = mask {
            let Some(mask) = mask_helpers.provide(graph, &mut replacer, index, mask) else {
                continue;
            };
            attention.edges.insert(attention.edges.len() - 1, mask.read_as("mask"));
        }
        replacer.replace(graph, index, attention);
    }
    replacer.finish(graph, Pass::Attention);
}

struct Match<'p> {
    /// The instruction, still without its mask.
    attention: Instruction<'p>,
    mask: Option<Mask>,
}

/// The attention that ends with the instruction at `index`.
fn find<'p>(graph: &Graph<'p>, uses: &Uses, index: usize) -> Option<Match<'p>> {
    let root = &graph.instructions[index];
    if !is_plain_product(root) || root.is_pinned || root.number("alpha").is_some_and(|it| it != 1.0)
    {
        return None;
    }
    let out = root.edge("out")?;
    let is_supported = matches!(out.view.dtype, DType::F16 | DType::Bf16 | DType::F32);
    if !is_supported || out.view.is_empty() || *out.view.shape.last()? > MAX_HEAD_WIDTH {
        return None;
    }
    let splits = match out.view.shape[..out.view.rank() - 2] {
        [] => vec![[1, 1]],
        [count] => {
            let heads = head_counts(graph, uses, out, count);
            heads.into_iter().map(|heads| [count / heads, heads]).collect()
        }
        [batch, heads] => vec![[batch, heads]],
        _ => return None,
    };
    splits.into_iter().find_map(|batch| {
        let mut matcher = Matcher { trace: Trace::new(graph, uses, index), batch };
        matcher.attention(root)
    })
}

/// Whether it is a `gemm` with no epilogue.
fn is_plain_product(instruction: &Instruction<'_>) -> bool {
    instruction.is_op("gemm")
        && instruction.reads().count() == 2
        && instruction.attribute("activation").is_none()
}

/// The numbers of heads that a single batch axis of `count` may stand for, from the likeliest.
fn head_counts(graph: &Graph<'_>, uses: &Uses, out: &Edge<'_>, count: usize) -> Vec<usize> {
    // A reader that joins the heads again has an axis that steps from one matrix to the next.
    let readers = uses[out.value].readers.first().map(|&reader| &graph.instructions[reader]);
    let reads = readers.into_iter().flat_map(Instruction::reads).filter(|it| it.value == out.value);
    let mut axes = reads.flat_map(|edge| edge.view.axes());
    let shown = axes.find(|&(size, stride)| size > 1 && stride == out.view.strides[0]);
    let guesses = std::iter::once(count).chain(1..count.min(MAX_HEADS + 1));
    let counts = shown.map(|(size, _)| size).into_iter().chain(guesses);
    counts.filter(|&heads| count.is_multiple_of(heads)).collect()
}

struct Matcher<'g, 'p> {
    trace: Trace<'g, 'p>,
    /// The number of sequences, and that of heads.
    batch: [usize; 2],
}

impl<'p> Matcher<'_, 'p> {
    fn attention(&mut self, root: &Instruction<'p>) -> Option<Match<'p>> {
        let weights = self.by_heads(root, "a")?;
        let weights = self.trace.input(weights.value, weights.view)?;
        let logits = self.softmax_input(weights)?;
        let scores = Scores::of(&mut self.trace, logits)?;
        let first = self.trace.writer(scores.product)?;

        let out = self.by_heads(root, "out")?;
        let queries = self.by_heads(first, "a")?;
        if queries.view.shape[3] > MAX_HEAD_WIDTH {
            return None;
        }
        let mut keys = self.by_heads(first, "b")?;
        keys.view = select_axes(&keys.view, &[0, 1, 3, 2]);
        let values = self.by_heads(root, "b")?;
        let given = Operands { queries, keys, values, scale: 1.0 };
        let operands = given.simplified(&mut self.trace, out.view.dtype)?;

        let mut edges = Vec::new();
        for (name, tensor) in
            [("q", operands.queries), ("k", operands.keys), ("v", operands.values)]
        {
            edges.push(Edge::read(name, select_axes(&tensor.view, &HEADS_INSIDE), tensor.value));
        }
        let view = Cow::Owned(select_axes(&out.view, &HEADS_INSIDE));
        edges.push(Edge { view, ..root.edge("out")?.clone() });

        let scale = scores.scale * operands.scale * first.number("alpha").unwrap_or(1.0);
        if scale < 0.0 || !(scale as f32).is_normal() {
            return None;
        }
        let mut attributes = vec![("scale".to_owned(), Attribute::Real(scale))];
        attributes.extend(scores.softcap.map(|softcap| ("softcap".to_owned(), softcap.into())));
        if [first, root].iter().all(|gemm| gemm.has_text("precision", Precision::Fast.name())) {
            attributes.push(("precision".to_owned(), Precision::Fast.into()));
        }
        let mask = match scores.bias {
            Some(bias) => {
                let shape = self.trace.tensor(logits)?.view.shape.clone();
                Some(Mask::of(&mut self.trace, bias, &shape, out.view.dtype)?)
            }
            None => None,
        };
        // A bias that is made from the product itself would keep that product running.
        let product = self.trace.tensor(scores.product)?.value;
        if mask.iter().flat_map(Mask::inputs).any(|input| input.value == product) {
            return None;
        }
        Some(Match { attention: root.replaced_by("attention", edges, attributes), mask })
    }

    /// An operand of a product, as `[batch, heads, rows, columns]`.
    fn by_heads(&self, gemm: &Instruction<'_>, name: &str) -> Option<Tensor> {
        let edge = gemm.edge(name)?;
        let out = &gemm.edge("out")?.view;
        let matrix = &edge.view.shape[edge.view.rank() - 2..];
        let whole = edge.view.broadcast(&[&out.shape[..out.rank() - 2], matrix].concat())?;
        Some(Tensor { value: edge.value, view: reshape(&whole, &[&self.batch, matrix].concat())? })
    }

    /// What `weights` is the softmax of, if nothing else needs that softmax.
    fn softmax_input(&mut self, weights: TermId) -> Option<TermId> {
        let probabilities = match self.trace.operation(weights) {
            Term::Select([condition, zero, kept]) if self.trace.terms.get(zero) == Term::ZERO => {
                self.expect_nan_test(condition, kept)?;
                kept
            }
            _ => weights,
        };
        if !self.trace.is_private(weights) || !self.trace.is_private(probabilities) {
            return None;
        }
        let result = self.trace.uncast(probabilities);
        let softmax = self.trace.writer(result).filter(|writer| writer.is_op("softmax"))?;
        let x = softmax.edge("x")?;
        let read = &self.trace.tensor(result)?.view;
        let is_whole = read.is_dense() && read.len() == x.view.len();
        let is_log = softmax.number("log").is_some_and(|log| log != 0.0);
        if !is_whole || is_log || read.shape.last() != x.view.shape.last() {
            return None;
        }
        let view = compose(&x.view, read)?;
        self.trace.absorb_writer(result);
        self.trace.input(x.value, view)
    }

    /// Checks that `condition` is `is_nan(probabilities)`. Exporters zero those, so that a query
    /// which sees no key gives zeros, as it does in `attention`.
    fn expect_nan_test(&mut self, condition: TermId, probabilities: TermId) -> Option<()> {
        let test = self.trace.definition(condition).unwrap_or(condition);
        let Term::Unary(Unary::IsNan, [tested]) = self.trace.terms.get(test) else { return None };
        let is_same = self.trace.uncast(tested) == self.trace.uncast(probabilities);
        (is_same && self.trace.is_private(condition)).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_leaves};
    use super::run;
    use crate::{DType::F32, DType::F64, ProgramBuilder, Value};

    /// The product of `x` with its transpose.
    fn scores(x: Value<'_>) -> Value<'_> {
        x.matmul(x.transpose()).emit()
    }

    #[test]
    fn two_products_around_a_softmax_become_attention() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [2, 3, 4, 4]);
        let logits = scores(x * 0.5) / 2.0 + p.input("bias", F32, [2, 1, 1, 4]);
        p.output("y", logits.softmax().matmul(x).emit());
        assert_leaves(
            p,
            run,
            &[
                "%13 `y` = attention(q: %0 `x`, k: %0 `x`, v: %0 `x`, mask: %4 `bias`, scale: 0.125) from thunk 5",
            ],
        );
    }

    #[test]
    fn a_soft_cap_becomes_an_attribute_and_a_select_a_bias() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [1, 1, 4, 4]);
        let capped = scores(x).map("8 * tanh(x / 16)");
        p.output(
            "y",
            capped.map("select(index(3) > index(2), -1e9, x)").softmax().matmul(x).emit(),
        );
        assert_leaves(
            p,
            run,
            &[
                "%11 = map(`select(index(3)>index(2),-1000000000.0,0.0)`) for thunk 4",
                "%10 `y` = attention(q: %0 `x`, k: %0 `x`, v: %0 `x`, mask: %11, scale: 0.5, softcap: 8.0) from thunk 4",
            ],
        );
    }

    #[test]
    fn what_only_resembles_attention_stays() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [1, 1, 4, 4]);
        let shown = scores(x).softmax();
        p.output("weights", shown * 2.0);
        let lookalikes = [
            shown,
            scores(x).log_softmax(),
            scores(x).softmax().transpose(),
            scores(x).transpose().softmax(),
            (scores(x) * x).softmax(),
            scores(x).map("select(index(3) > index(2), -10, x)").softmax(),
            scores(x).map("select(index(3) > index(2), -1e9, x) / 1e9").softmax(),
            (scores(x) + x).map("tanh(x)").softmax(),
            scores(x).map("x + x * x").softmax(),
        ];
        for (index, weights) in lookalikes.into_iter().enumerate() {
            p.output(&format!("y{index}"), weights.matmul(x).emit());
        }
        let wide = p.input("wide", F64, [4, 4]);
        p.output("exact", scores(wide).softmax().matmul(wide).emit());
        assert_keeps(p, run);
    }
}
