//! Finds GELU and SiLU in the expressions of maps, and fuses again so that products apply them.
//!
//! By now fusion has made one `map` of the steps of an activation. Each of its terms is multiplied
//! out and compared with the formulas, so the order of the steps does not matter.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use stream_executor_sdk::expr::{Binary, Unary};

use super::fusion;
use crate::compiler::expression::{Expression, Term, TermId, Terms};
use crate::compiler::graph::{Graph, Instruction};
use crate::compiler::polynomial::{Part, Polynomial};
use crate::{DType, Result};

/// The coefficient of the cube in the approximation of GELU by `tanh`.
const CUBE_COEFFICIENT: f64 = 0.044715;

pub(super) fn run(graph: &mut Graph<'_>) -> Result<()> {
    let mut is_changed = false;
    for instruction in graph.instructions.iter_mut().filter(|it| !it.is_pinned) {
        if let Some(expression) = with_activations(instruction) {
            instruction.set_expression(expression);
            is_changed = true;
        }
    }
    if is_changed { fusion::run(graph) } else { Ok(()) }
}

/// The expression of a `map` with each activation as one call, if it spells any out.
fn with_activations(map: &Instruction<'_>) -> Option<Expression> {
    use Unary::{Erf, Exp, Sigmoid, Tanh};
    let expression = map.expression()?;
    let is_gate = |(_, term)| matches!(term, Term::Unary(Erf | Tanh | Sigmoid | Exp, _));
    if !expression.terms.iter().any(is_gate) {
        return None;
    }
    let floats = map.reads().map(|edge| edge.view.dtype).filter(|dtype| dtype.is_float());
    let dtype = floats.min_by_key(|dtype| dtype.size())?;
    let matcher = Matcher { terms: &expression.terms, dtype };
    let mut is_changed = false;
    let rewritten = expression.rewritten(|id, term| {
        let activation = matcher.activation(id);
        is_changed |= activation.is_some();
        activation.unwrap_or(term)
    });
    is_changed.then_some(rewritten)
}

struct Matcher<'e> {
    terms: &'e Terms,
    /// The narrowest float type of the map's inputs, to which the constants may have been rounded.
    dtype: DType,
}

impl Matcher<'_> {
    /// The call of an activation that computes the term `id`.
    fn activation(&self, id: TermId) -> Option<Term> {
        use Binary::{Add, Divide, Multiply};
        if !matches!(self.terms.get(id), Term::Binary(Add | Multiply | Divide, _)) {
            return None;
        }
        let actual = self.expand(id)?;
        // Each activation has a summand that is `x` times a function of `x`, its gate.
        let gated = actual.monomials().find(|monomial| monomial.len() == 2)?;
        // A term comes after its arguments.
        let x = *gated.keys().next()?;
        let gate = *gated.keys().next_back()?;

        let power = |coefficient, power| Polynomial::product(coefficient, [(x, power)]);
        let x_times_gate = Polynomial::product(1.0, [(x, 1), (gate, 1)]);
        let gelu = || power(0.5, 1).plus(x_times_gate.times(&Polynomial::number(0.5)));
        let is = |expected: &Polynomial| actual.is_close(expected, self.dtype);
        let function = match self.terms.get(self.terms.unrounded(gate)) {
            Term::Unary(Unary::Erf, [argument]) => {
                let matches = is(&gelu()) && self.equals(argument, &power(FRAC_1_SQRT_2, 1));
                matches.then_some(Unary::Gelu)
            }
            Term::Unary(Unary::Tanh, [argument]) => {
                let slope = FRAC_2_PI.sqrt();
                let cubic = power(slope, 1).plus(power(slope * CUBE_COEFFICIENT, 3));
                (is(&gelu()) && self.equals(argument, &cubic)).then_some(Unary::GeluTanh)
            }
            Term::Unary(Unary::Sigmoid, [argument]) => {
                (is(&x_times_gate) && self.equals(argument, &power(1.0, 1))).then_some(Unary::Silu)
            }
            _ => {
                let quotient = Polynomial::product(1.0, [(x, 1), (gate, -1)]);
                let matches = is(&quotient) && self.is_one_plus_exp(gate, &power(-1.0, 1));
                matches.then_some(Unary::Silu)
            }
        };
        Some(Term::Unary(function?, [x]))
    }

    /// Whether the term `id` is `1 + exp(exponent)`.
    fn is_one_plus_exp(&self, id: TermId, exponent: &Polynomial) -> bool {
        let Some(mut sum) = self.expand(id) else { return false };
        let number = sum.take_number();
        let Some(atom) = sum.only_atom() else { return false };
        let Term::Unary(Unary::Exp, [argument]) = self.terms.get(atom) else { return false };
        number == 1.0
            && sum.is_close(&Polynomial::product(1.0, [(atom, 1)]), self.dtype)
            && self.equals(argument, exponent)
    }

    fn equals(&self, id: TermId, expected: &Polynomial) -> bool {
        self.expand(id).is_some_and(|actual| actual.is_close(expected, self.dtype))
    }

    fn expand(&self, id: TermId) -> Option<Polynomial> {
        Polynomial::expand(id, |id| {
            let id = self.terms.unrounded(id);
            self.terms.number(id).map_or(Part::Term(id, self.terms.get(id)), Part::Number)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_leaves};
    use super::Graph;
    use crate::{DType::F32, DType::F64, ProgramBuilder};

    fn run(graph: &mut Graph<'_>) {
        super::run(graph).unwrap();
    }

    #[test]
    fn each_spelling_of_an_activation_becomes_a_call() {
        for (spelled, call) in [
            ("x * (erf(x / 1.4142135381698608) + 1) * 0.5", "gelu(x)"),
            ("x / 2 + x / 2 * erf(rsqrt(2) * x)", "gelu(x)"),
            ("0.5 * x * (1 + tanh(0.7978845608 * (x + 0.044715 * pow(x, 3))))", "gelu_tanh(x)"),
            ("x * 0.5 * (1 + tanh(0.79788456 * x * (1 + 0.044715 * x * x)))", "gelu_tanh(x)"),
            ("sigmoid(x) * x * cos(x)", "silu(x)*cos(x)"),
            ("x / (1 + exp(-x))", "silu(x)"),
        ] {
            let p = ProgramBuilder::new();
            p.output("y", p.input("x", F32, [4]).map(spelled));
            assert_leaves(p, run, &[&format!("%2 `y` = map(x: %0 `x`, `{call}`) from thunk 0")]);
        }
    }

    #[test]
    fn what_only_resembles_an_activation_stays() {
        for (dtype, lookalike) in [
            (F32, "x * sigmoid(1.702 * x)"),
            (F32, "x * (1 + erf(x / sqrt(2)))"),
            (F32, "0.5 * x * (1 + erf(x / 1.41))"),
            (F32, "0.5 * x * (1 + tanh(0.7978845608 * x))"),
            (F32, "abs(x) * sigmoid(x)"),
            (F32, "x * cos(x) * sigmoid(x) / cos(x)"),
            (F32, "x / (1 + exp(x))"),
            (F32, "x / (2 + exp(-x))"),
            (F64, "0.5 * x * (1 + erf(x / 1.4142135381698608))"),
        ] {
            let p = ProgramBuilder::new();
            p.output("y", p.input("x", dtype, [4]).map(lookalike));
            assert_keeps(p, run);
        }
    }
}
