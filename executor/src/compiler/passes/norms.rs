//! Makes one `norm` of the maps and reductions that spell a layer or RMS norm out.
//!
//! A norm is recognized by its deviation, the root of a mean square plus a number. That says which
//! rows are normalized, and whether they are centered. The result is then multiplied out and
//! compared with `(x - mean) / deviation * scale + bias`, so any arrangement of that is found.

use std::collections::VecDeque;

use stream_executor_sdk::coalesce;
use stream_executor_sdk::expr::{Binary, Unary};
use stream_executor_sdk::ops::NormMode;

use super::norm_residual;
use super::replace::Replacer;
use crate::compiler::expression::{Term, TermId};
use crate::compiler::graph::{Edge, Graph, Instruction};
use crate::compiler::lower::to_node;
use crate::compiler::polynomial::{Part, Polynomial};
use crate::compiler::trace::Trace;
use crate::compiler::uses::Uses;
use crate::compiler::views::{as_row, compose, has_dense_rows, long_axes, select_axes};
use crate::{Layout, Pass};

/// The most maps from a reduction to the result of its norm.
const MAX_MAPS: u8 = 10;
/// The most terms that are searched for a deviation.
const MAX_VISITS: usize = 24;

pub(super) fn run(graph: &mut Graph<'_>) {
    if graph.instructions.iter().any(is_sum_or_mean) {
        find_norms(graph);
    }
    norm_residual::run(graph);
}

fn is_sum_or_mean(instruction: &Instruction<'_>) -> bool {
    instruction.is_op("reduce")
        && (instruction.has_text("mode", "mean") || instruction.has_text("mode", "sum"))
}

fn find_norms(graph: &mut Graph<'_>) {
    let uses = Uses::of(graph);
    let follows_reduction = follows_reduction(graph);
    let mut replacer = Replacer::new(graph, &uses);
    // The last map of a norm comes first, so that the scale and the bias are taken in.
    for index in (0..graph.instructions.len()).rev() {
        let root = &graph.instructions[index];
        let is_candidate = root.is_op("map")
            && root.writes().all(|out| follows_reduction[out.value.0] && out.replaces_buffer());
        if !is_candidate || root.is_pinned || replacer.is_removed(index) {
            continue;
        }
        let Some(out) = root.edge("out") else { continue };
        let mut matcher = Matcher {
            trace: Trace::new(graph, &uses, index),
            follows_reduction: &follows_reduction,
            out: select_axes(&out.view, &long_axes(&out.view)),
        };
        if let Some(norm) = matcher.norm(root).filter(|norm| to_node(graph, norm).is_ok()) {
            replacer.replace(graph, index, norm);
        }
    }
    replacer.finish(graph, Pass::Norms);
}

/// Whether each value is a sum or a mean, or is computed from one by a few maps.
fn follows_reduction(graph: &Graph<'_>) -> Vec<bool> {
    let mut reach = vec![0u8; graph.value_count()];
    for instruction in &graph.instructions {
        let left = if is_sum_or_mean(instruction) {
            MAX_MAPS + 1
        } else if instruction.is_op("map") {
            let of_inputs = instruction.reads().map(|edge| reach[edge.value.0]);
            of_inputs.max().unwrap_or(0).saturating_sub(1)
        } else {
            0
        };
        for edge in instruction.writes() {
            reach[edge.value.0] = left;
        }
    }
    reach.into_iter().map(|left| left > 0).collect()
}

/// A square root or its reciprocal.
struct Deviation {
    atom: TermId,
    /// The power of `atom` that divides by the root.
    power: i32,
    radicand: TermId,
}

/// The mean of each row of `operand`.
struct RowMean {
    operand: TermId,
    /// The mean as a multiple of a reduction's result.
    value: Polynomial,
}

/// What a deviation says about its norm.
struct Statistics {
    x: TermId,
    /// The mean that is taken off, in a layer norm.
    mean: Option<Polynomial>,
    epsilon: f64,
}

struct Matcher<'g, 'p> {
    trace: Trace<'g, 'p>,
    follows_reduction: &'g [bool],
    /// The root's result, without its axes of length 1. Every tensor of the trace has this shape.
    out: Layout,
}

impl<'p> Matcher<'_, 'p> {
    /// The `norm` that computes what the map `root` does.
    fn norm(&mut self, root: &Instruction<'p>) -> Option<Instruction<'p>> {
        if self.out.rank() == 0 || self.out.dtype.is_integer() {
            return None;
        }
        let result = self.trace.input(root.edge("out")?.value, self.out.clone())?;
        let deviations = self.deviations(result);
        deviations.iter().find_map(|deviation| self.norm_with(root, result, deviation))
    }

    /// Whether a term may depend on a norm's statistics. No other is worth opening.
    fn is_derived(&self, id: TermId) -> bool {
        self.trace.tensor(id).is_none_or(|tensor| self.follows_reduction[tensor.value.0])
    }

    /// The square roots among the factors and summands of `result`, from the nearest.
    fn deviations(&mut self, result: TermId) -> Vec<Deviation> {
        use Binary::{Add, Divide, Multiply, Pow, Subtract};
        let mut found = Vec::new();
        let mut pending = VecDeque::from([result]);
        for _ in 0..MAX_VISITS {
            let Some(id) = pending.pop_front() else { break };
            if !self.is_derived(id) {
                continue;
            }
            let atom = self.trace.open(id);
            match self.trace.terms.get(atom) {
                Term::Unary(Unary::Rsqrt, [radicand]) => {
                    found.push(Deviation { atom, power: 1, radicand });
                }
                Term::Unary(Unary::Sqrt, [radicand]) => {
                    found.push(Deviation { atom, power: -1, radicand });
                }
                Term::Binary(Pow, [radicand, exponent]) => {
                    match self.trace.terms.number(exponent) {
                        Some(-0.5) => found.push(Deviation { atom, power: 1, radicand }),
                        Some(0.5) => found.push(Deviation { atom, power: -1, radicand }),
                        _ => {}
                    }
                }
                Term::Unary(Unary::Negate, arguments) => pending.extend(arguments),
                Term::Binary(Add | Subtract | Multiply | Divide, arguments) => {
                    pending.extend(arguments);
                }
                _ => {}
            }
        }
        found
    }

    fn norm_with(
        &mut self,
        root: &Instruction<'p>,
        result: TermId,
        deviation: &Deviation,
    ) -> Option<Instruction<'p>> {
        let Statistics { x, mean, epsilon } = self.statistics(deviation.radicand)?;
        let rows = self.trace.tensor_of_type(x, self.out.dtype)?;
        if !has_dense_rows(&rows.view) {
            return None;
        }
        let x = self.trace.uncast(x);
        let actual = Polynomial::expand(result, |id| self.part(id, x))?;

        // The scale is what else multiplies `x`, and the bias is the summand without a deviation.
        let scaled = actual.monomials().find(|monomial| monomial.contains_key(&x))?;
        let scale = scaled.keys().copied().find(|&atom| atom != x && atom != deviation.atom);
        let shift = actual.monomials().find(|monomial| !monomial.contains_key(&deviation.atom));
        let bias = shift.and_then(|monomial| monomial.keys().next().copied());

        let mode = if mean.is_some() { NormMode::Layer } else { NormMode::Rms };
        let centered = Polynomial::product(1.0, [(x, 1)]).plus(mean.unwrap_or_default().negated());
        let factors = scale.map(|atom| (atom, 1)).into_iter();
        let factor = Polynomial::product(1.0, factors.chain([(deviation.atom, deviation.power)]));
        let shift = bias.map(|atom| Polynomial::product(1.0, [(atom, 1)]));
        if !self.is_close(&actual, &centered.times(&factor).plus(shift.unwrap_or_default())) {
            return None;
        }

        let mut edges = vec![rows.read_as("x")];
        for (name, atom) in [("scale", scale), ("bias", bias)] {
            let Some(atom) = atom else { continue };
            let tensor = self.trace.tensor_of_type(atom, self.out.dtype)?;
            edges.push(Edge::read(name, as_row(&tensor.view, self.width())?, tensor.value));
        }
        edges.push(Edge::write("out", self.out.clone(), root.edge("out")?.value));
        let attributes =
            vec![("mode".to_owned(), mode.into()), ("epsilon".to_owned(), epsilon.into())];
        Some(root.replaced_by("norm", edges, attributes))
    }

    /// What a term is in the polynomial of a norm of `x`.
    fn part(&mut self, id: TermId, x: TermId) -> Part {
        if self.trace.uncast(id) == x {
            Part::Atom(x)
        } else if self.is_derived(id) {
            self.trace.part(id)
        } else {
            Part::Atom(id)
        }
    }

    /// Reads `radicand` as `mean(a * a) + epsilon`, where `a` may be `x - mean(x)`.
    fn statistics(&mut self, radicand: TermId) -> Option<Statistics> {
        let mut variance = Polynomial::expand(radicand, |id| self.trace.part(id))?;
        let epsilon = variance.take_number();
        if !epsilon.is_finite() {
            return None;
        }
        let squares = self.row_mean(variance)?.operand;
        let base = match self.trace.operation(squares) {
            Term::Binary(Binary::Multiply, [a, b]) if self.is_same(a, b) => a,
            Term::Binary(Binary::Pow, [a, b]) if self.trace.terms.number(b) == Some(2.0) => a,
            _ => return None,
        };
        if let Term::Binary(Binary::Subtract, [x, subtrahend]) = self.trace.operation(base)
            && let Some(subtrahend) = Polynomial::expand(subtrahend, |id| self.trace.part(id))
            && let Some(mean) = self.row_mean(subtrahend)
            && self.is_same(mean.operand, x)
        {
            return Some(Statistics { x, mean: Some(mean.value), epsilon });
        }
        Some(Statistics { x: base, mean: None, epsilon })
    }

    /// Reads `value` as a mean along the last axis, or as such a sum over its length.
    fn row_mean(&mut self, value: Polynomial) -> Option<RowMean> {
        let atom = value.only_atom()?;
        let reduce = self.trace.writer(atom).filter(|writer| is_sum_or_mean(writer))?;
        let factor = if reduce.has_text("mode", "sum") { 1.0 / self.width() as f64 } else { 1.0 };
        if !self.is_close(&value, &Polynomial::product(factor, [(atom, 1)])) {
            return None;
        }
        let x = reduce.edge("x")?;
        let reduced = select_axes(&x.view, &reduce.reduced_axes()?);
        let [row] = &coalesce(&reduced.shape, &[&reduced.strides])[..] else { return None };
        let read = &self.trace.tensor(atom)?.view;
        let last = self.out.rank() - 1;
        if row.size != self.width() || read.strides[last] != 0 {
            return None;
        }
        let mut rows = compose(&select_axes(&x.view, &reduce.kept_axes()?), read)?;
        rows.strides[last] = row.strides[0];
        Some(RowMean { operand: self.trace.input(x.value, rows)?, value })
    }

    fn width(&self) -> usize {
        self.out.shape[self.out.rank() - 1]
    }

    fn is_same(&mut self, a: TermId, b: TermId) -> bool {
        self.trace.uncast(a) == self.trace.uncast(b)
    }

    /// The statistics of 16-bit rows are computed in `f32`, so their constants are as exact.
    fn is_close(&self, actual: &Polynomial, expected: &Polynomial) -> bool {
        actual.is_close(expected, self.out.dtype.accumulator())
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_leaves};
    use super::run;
    use crate::{DType::F32, ProgramBuilder, Value};

    fn mean(x: Value<'_>, axis: usize) -> Value<'_> {
        let mut shape = x.shape();
        shape[axis] = 1;
        x.mean([axis]).reshape(shape)
    }

    #[test]
    fn a_spelled_layer_norm_becomes_one_with_its_scale_and_bias() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        let centered = x - mean(x, 1);
        let normal = centered / (mean(centered * centered, 1) + 0.25).map("sqrt(x)");
        p.output("y", normal * p.input("g", F32, [4]) + p.input("b", F32, [4]));
        assert_leaves(
            p,
            run,
            &[
                "%20 `y` = norm(x: %0 `x`, scale: %8 `g`, bias: %10 `b`, mode: `layer`, epsilon: 0.25) from thunk 8",
            ],
        );
    }

    #[test]
    fn a_scale_of_each_row_stays_outside_the_norm() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        p.output("y", x * mean(x * x, 1).map("rsqrt(x)") * p.input("g", F32, [4, 1]));
        assert_leaves(
            p,
            run,
            &[
                "%10 = norm(x: %0 `x`, mode: `rms`, epsilon: 0.0) from thunk 3",
                "%11 `y` = map(a: %10, b: %5 `g`, `a*b`) from thunk 4",
            ],
        );
    }

    #[test]
    fn what_only_resembles_a_norm_stays() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        let other = p.input("other", F32, [4, 4]);
        let lookalikes = [
            x * mean(x * x, 0).map("rsqrt(x)"),
            x * mean(x * x, 1).transpose().map("rsqrt(x)"),
            x * mean(x * other, 1).map("rsqrt(x)"),
            other * mean(x * x, 1).map("rsqrt(x)"),
            x * mean(x * x, 1).map("sqrt(x)"),
            x / mean(x * x, 1).map("sqrt(x) + 0.1"),
            x * mean(x * x, 1).map("rsqrt(x - 0.1)"),
            x * mean(x * x, 1).map("rsqrt(4 / 3 * x)"),
            x * (x * x).sum([1]).reshape([4, 1]).map("rsqrt(x)"),
            x * mean((x - mean(x, 1)).map("x * x"), 1).map("rsqrt(x)"),
        ];
        for (index, lookalike) in lookalikes.into_iter().enumerate() {
            p.output(&format!("y{index}"), lookalike);
        }
        assert_keeps(p, run);
    }

    #[test]
    fn rows_that_are_overwritten_meanwhile_are_not_normalized_late() {
        let p = ProgramBuilder::new();
        let state = p.state("s", F32, [4, 4]);
        let factor = mean(state * state, 1).map("rsqrt(x)");
        let saved = state.copy();
        state.assign(p.input("x", F32, [4, 4]));
        p.output("y", saved * factor);
        assert_keeps(p, run);
    }
}
