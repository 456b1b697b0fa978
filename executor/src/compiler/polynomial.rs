//! Sums of products, in which formulas compare equal however they are associated or ordered.

use std::collections::BTreeMap;

use stream_executor_sdk::expr::{Binary, Unary};

use super::expression::{Term, TermId};
use crate::DType;

/// An expansion is given up after this many terms.
const MAX_VISITS: usize = 64;
/// The formulas that the passes look for have no more summands than this.
const MAX_SUMMANDS: usize = 6;
/// Nor do they have a higher power of an atom.
const MAX_POWER: i32 = 3;

/// The power of each atom in a product.
pub(super) type Monomial = BTreeMap<TermId, i32>;

/// The coefficient of each monomial.
#[derive(Clone, Debug, Default)]
pub(super) struct Polynomial(BTreeMap<Monomial, f64>);

/// What an expansion is to make of a term.
pub(super) enum Part {
    Number(f64),
    /// A factor that is not looked into.
    Atom(TermId),
    /// A term that is expanded if it is a sum or a product, and else is an atom.
    Term(TermId, Term),
}

impl Polynomial {
    pub fn number(value: f64) -> Self {
        Self::product(value, [])
    }

    /// `coefficient` times each atom to its power.
    pub fn product(coefficient: f64, powers: impl IntoIterator<Item = (TermId, i32)>) -> Self {
        Self(BTreeMap::from([(powers.into_iter().collect(), coefficient)]))
    }

    /// Multiplies `id` out, unless that grows large. `resolve` says what each term is.
    pub fn expand(id: TermId, resolve: impl FnMut(TermId) -> Part) -> Option<Self> {
        Expansion { resolve, visits: 0 }.expand(id)
    }

    pub fn monomials(&self) -> impl Iterator<Item = &Monomial> {
        self.0.keys()
    }

    /// Removes the summand that is only a number, and gives it.
    pub fn take_number(&mut self) -> f64 {
        self.0.remove(&Monomial::new()).unwrap_or(0.0)
    }

    /// The atom, if it is a multiple of one atom.
    pub fn only_atom(&self) -> Option<TermId> {
        let mut powers = self.monomials().flatten();
        let (&atom, &power) = powers.next()?;
        (self.0.len() == 1 && power == 1 && powers.next().is_none()).then_some(atom)
    }

    #[must_use]
    pub fn plus(mut self, other: Self) -> Self {
        for (monomial, coefficient) in other.0 {
            *self.0.entry(monomial).or_default() += coefficient;
        }
        self
    }

    #[must_use]
    pub fn times(&self, other: &Self) -> Self {
        let mut product = Self::default();
        for (left, left_coefficient) in &self.0 {
            for (right, right_coefficient) in &other.0 {
                let mut monomial = left.clone();
                for (&atom, power) in right {
                    *monomial.entry(atom).or_default() += power;
                }
                *product.0.entry(monomial).or_default() += left_coefficient * right_coefficient;
            }
        }
        product
    }

    /// Whether it has the summands of `expected`, with coefficients that differ by no more than
    /// constants do that were written for `dtype`.
    pub fn is_close(&self, expected: &Self, dtype: DType) -> bool {
        let tolerance = match dtype {
            DType::Bf16 => 1e-2,
            DType::F16 => 2e-3,
            DType::F32 => 2e-6,
            _ => 1e-14,
        };
        let mut coefficients = self.0.values().zip(expected.0.values());
        self.monomials().eq(expected.monomials())
            && coefficients.all(|(a, b)| (a - b).abs() <= tolerance * b.abs())
    }

    #[must_use]
    pub fn negated(&self) -> Self {
        self.times(&Self::number(-1.0))
    }

    /// One over it, if it has one summand.
    fn reciprocal(&self) -> Option<Self> {
        let (monomial, coefficient) = self.0.first_key_value().filter(|_| self.0.len() == 1)?;
        let powers = monomial.iter().map(|(&atom, power)| (atom, -power));
        Some(Self::product(coefficient.recip(), powers))
    }

    /// Whether it may still be one of the formulas. None has a power that cancels, as in `z / z`,
    /// which is not 1 for every `z`.
    fn is_plausible(&self) -> bool {
        let mut powers = self.monomials().flatten().map(|(_, power)| power.abs());
        self.0.len() <= MAX_SUMMANDS && powers.all(|power| (1..=MAX_POWER).contains(&power))
    }
}

struct Expansion<F> {
    resolve: F,
    visits: usize,
}

impl<F: FnMut(TermId) -> Part> Expansion<F> {
    fn expand(&mut self, id: TermId) -> Option<Polynomial> {
        self.visits += 1;
        if self.visits > MAX_VISITS {
            return None;
        }
        match (self.resolve)(id) {
            Part::Number(value) => Some(Polynomial::number(value)),
            Part::Atom(atom) => Some(Polynomial::product(1.0, [(atom, 1)])),
            Part::Term(id, term) => self.expand_term(id, term).filter(Polynomial::is_plausible),
        }
    }

    fn expand_term(&mut self, id: TermId, term: Term) -> Option<Polynomial> {
        let atom = || Polynomial::product(1.0, [(id, 1)]);
        Some(match term {
            Term::Unary(Unary::Negate, [x]) => self.expand(x)?.negated(),
            Term::Binary(Binary::Add, [a, b]) => self.expand(a)?.plus(self.expand(b)?),
            Term::Binary(Binary::Subtract, [a, b]) => {
                self.expand(a)?.plus(self.expand(b)?.negated())
            }
            Term::Binary(Binary::Multiply, [a, b]) => self.expand(a)?.times(&self.expand(b)?),
            Term::Binary(Binary::Divide, [a, b]) => {
                // A sum that divides is one atom.
                let reciprocal = self.expand(b)?.reciprocal();
                let reciprocal = reciprocal.unwrap_or_else(|| Polynomial::product(1.0, [(b, -1)]));
                self.expand(a)?.times(&reciprocal)
            }
            Term::Binary(Binary::Pow, [base, exponent]) => match (self.resolve)(exponent) {
                Part::Number(power @ (2.0 | 3.0)) => {
                    let base = self.expand(base)?;
                    let square = base.times(&base);
                    if power == 2.0 { square } else { square.times(&base) }
                }
                _ => atom(),
            },
            _ => atom(),
        })
    }
}
