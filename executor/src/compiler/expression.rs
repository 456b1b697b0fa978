//! The expression of a `map` as a typed graph, in which equal subexpressions are one term.

use indexmap::IndexSet;
use stream_executor_sdk::expr::{Binary, Expr, Step, TypedExpr, Unary};

use crate::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct TermId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Term {
    /// A number, by the bits of its `f64`.
    Real(u64),
    Integer(i64),
    /// The element of the input at this place among the instruction's reads.
    Input(usize),
    /// The element's position along this axis.
    Index(usize),
    Unary(Unary, [TermId; 1]),
    Binary(Binary, [TermId; 2]),
    /// A condition, the value if it is not 0, and the value if it is.
    Select([TermId; 3]),
}

impl Term {
    pub const ZERO: Self = Self::Real(0f64.to_bits());

    pub fn arguments(&self) -> &[TermId] {
        match self {
            Self::Real(_) | Self::Integer(_) | Self::Input(_) | Self::Index(_) => &[],
            Self::Unary(_, arguments) => arguments,
            Self::Binary(_, arguments) => arguments,
            Self::Select(arguments) => arguments,
        }
    }

    pub fn with_arguments(self, replace: impl Fn(TermId) -> TermId) -> Self {
        match self {
            Self::Real(_) | Self::Integer(_) | Self::Input(_) | Self::Index(_) => self,
            Self::Unary(function, arguments) => Self::Unary(function, arguments.map(replace)),
            Self::Binary(operator, arguments) => Self::Binary(operator, arguments.map(replace)),
            Self::Select(arguments) => Self::Select(arguments.map(replace)),
        }
    }

    /// The step that follows those of its arguments.
    fn step(self) -> Step {
        match self {
            Self::Real(bits) => Step::Real(f64::from_bits(bits)),
            Self::Integer(value) => Step::Integer(value),
            Self::Input(input) => Step::Input(input),
            Self::Index(axis) => Step::Index(axis),
            Self::Unary(function, _) => Step::Unary(function),
            Self::Binary(operator, _) => Step::Binary(operator),
            Self::Select(_) => Step::Select,
        }
    }
}

/// Distinct terms, each after its arguments.
#[derive(Clone, Debug, Default)]
pub(super) struct Terms(IndexSet<Term>);

impl Terms {
    pub fn add(&mut self, term: Term) -> TermId {
        TermId(self.0.insert_full(term).0)
    }

    /// Adds a number of either sign. A text has no negative literals.
    pub fn add_number(&mut self, value: f64) -> TermId {
        let magnitude = self.add(Term::Real(value.abs().to_bits()));
        if value < 0.0 { self.add(Term::Unary(Unary::Negate, [magnitude])) } else { magnitude }
    }

    pub fn get(&self, id: TermId) -> Term {
        self.0[id.0]
    }

    /// Each term, after its arguments.
    pub fn iter(&self) -> impl Iterator<Item = (TermId, Term)> {
        self.0.iter().enumerate().map(|(index, &term)| (TermId(index), term))
    }

    /// The value of a term that is simple arithmetic on numbers, such as `-1 / sqrt(2)`.
    pub fn number(&self, id: TermId) -> Option<f64> {
        const MAX_HEIGHT: usize = 6;
        self.evaluate(id, MAX_HEIGHT)
    }

    fn evaluate(&self, id: TermId, height: usize) -> Option<f64> {
        let below = height.checked_sub(1)?;
        let value = |argument| self.evaluate(argument, below);
        match self.get(id) {
            Term::Real(bits) => Some(f64::from_bits(bits)),
            Term::Unary(Unary::Negate, [x]) => Some(-value(x)?),
            Term::Unary(Unary::Sqrt, [x]) => Some(value(x)?.sqrt()),
            Term::Unary(Unary::Rsqrt, [x]) => Some(value(x)?.sqrt().recip()),
            Term::Binary(Binary::Multiply, [a, b]) => Some(value(a)? * value(b)?),
            Term::Binary(Binary::Divide, [a, b]) => Some(value(a)? / value(b)?),
            _ => None,
        }
    }

    /// What `id` rounds to a narrower float, or else `id` itself.
    pub fn unrounded(&self, mut id: TermId) -> TermId {
        use Unary::{RoundBf16, RoundF16, RoundF32};
        while let Term::Unary(RoundF16 | RoundBf16 | RoundF32, [inner]) = self.get(id) {
            id = inner;
        }
        id
    }

    /// The expression of `root` alone. `replace` sees each of its terms, from the root down, and
    /// gives the term to use instead, whose arguments must be earlier ones.
    pub fn extract(
        &self,
        root: TermId,
        arithmetic: DType,
        mut replace: impl FnMut(TermId, Term) -> Term,
    ) -> Expression {
        let mut needed = vec![None; root.0 + 1];
        needed[root.0] = Some(self.get(root));
        for index in (0..=root.0).rev() {
            let Some(term) = needed[index] else { continue };
            let term = replace(TermId(index), term);
            needed[index] = Some(term);
            for &argument in term.arguments() {
                needed[argument.0] = Some(self.get(argument));
            }
        }
        let mut terms = Self::default();
        let mut copies = vec![root; needed.len()];
        for (index, term) in needed.into_iter().enumerate() {
            if let Some(term) = term {
                copies[index] = terms.add(term.with_arguments(|argument| copies[argument.0]));
            }
        }
        Expression { arithmetic, terms, root: copies[root.0] }
    }

    /// How many there are, with those that no result depends on.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Adds a copy of `expression` that has `inputs[n]` in place of its input `n`.
    pub fn inline(&mut self, expression: &Expression, inputs: &[TermId]) -> TermId {
        let mut copies = Vec::<TermId>::new();
        for &term in &expression.terms.0 {
            let copy = match term {
                Term::Input(input) => inputs[input],
                other => self.add(other.with_arguments(|argument| copies[argument.0])),
            };
            copies.push(copy);
        }
        copies[expression.root.0]
    }
}

#[derive(Clone, Debug)]
pub(super) struct Expression {
    /// The type of its floats, or `i64` if all its operands are integers.
    pub arithmetic: DType,
    pub terms: Terms,
    pub root: TermId,
}

/// The size of an expression when it is written out, with each use of a term in full.
#[derive(Clone, Copy, Debug)]
pub(super) struct Size {
    pub steps: usize,
    /// The steps on the longest way from the result to an input or a number.
    pub height: usize,
}

impl Expression {
    /// `None` unless the steps leave a value on the stack.
    pub fn from_steps(arithmetic: DType, steps: &[Step]) -> Option<Self> {
        let mut terms = Terms::default();
        let mut stack = Vec::new();
        for step in steps {
            let term = match *step {
                Step::Real(value) => Term::Real(value.to_bits()),
                Step::Integer(value) => Term::Integer(value),
                Step::Input(input) => Term::Input(input),
                Step::Index(axis) => Term::Index(axis),
                Step::Unary(function) => Term::Unary(function, pop(&mut stack)?),
                Step::Binary(operator) => Term::Binary(operator, pop(&mut stack)?),
                Step::Select => Term::Select(pop(&mut stack)?),
            };
            stack.push(terms.add(term));
        }
        Some(Self { arithmetic, terms, root: stack.pop()? })
    }

    /// The expression that is nothing but `term`, which has no arguments.
    pub fn of_term(arithmetic: DType, term: Term) -> Self {
        let mut terms = Terms::default();
        let root = terms.add(term);
        Self { arithmetic, terms, root }
    }

    pub fn term(&self, id: TermId) -> Term {
        self.terms.get(id)
    }

    /// Whether it asks for an element's position.
    pub fn has_index(&self) -> bool {
        self.terms.0.iter().any(|term| matches!(term, Term::Index(_)))
    }

    /// A copy with terms replaced, as [`Terms::extract`] does it.
    pub fn rewritten(&self, replace: impl FnMut(TermId, Term) -> Term) -> Self {
        self.terms.extract(self.root, self.arithmetic, replace)
    }

    pub fn size(&self) -> Size {
        let mut sizes = Vec::<Size>::new();
        for term in &self.terms.0 {
            let mut size = Size { steps: 1, height: 1 };
            for argument in term.arguments() {
                size.steps = size.steps.saturating_add(sizes[argument.0].steps);
                size.height = size.height.max(sizes[argument.0].height + 1);
            }
            sizes.push(size);
        }
        sizes[self.root.0]
    }

    /// The text that a plugin is given, with `names` for the inputs.
    pub fn to_text(&self, names: &[&str]) -> String {
        self.to_expr().to_text(|input| names[input].to_owned())
    }

    /// The type of each step with operands of these types, if it has a meaning for them.
    pub fn typed(&self, inputs: &[DType], out: DType) -> Option<TypedExpr> {
        TypedExpr::new(&self.to_expr(), inputs, out).ok()
    }

    fn to_expr(&self) -> Expr {
        // Visiting the last argument first gives the postfix order backwards.
        let mut steps = Vec::new();
        let mut pending = vec![self.root];
        while let Some(id) = pending.pop() {
            let term = self.term(id);
            steps.push(term.step());
            pending.extend(term.arguments());
        }
        steps.reverse();
        Expr::from_steps(steps)
    }
}

/// The top `N` entries of the stack, from the lowest.
fn pop<const N: usize>(stack: &mut Vec<TermId>) -> Option<[TermId; N]> {
    let top = *stack.last_chunk()?;
    stack.truncate(stack.len() - N);
    Some(top)
}

#[cfg(test)]
mod tests {
    use stream_executor_sdk::expr::Scope;

    use super::*;

    fn parse(text: &str) -> Expression {
        let parsed = Expr::parse(text, Scope { inputs: &["a", "b"], rank: 1, integer: false });
        Expression::from_steps(DType::F32, parsed.unwrap().steps()).unwrap()
    }

    #[test]
    fn equal_subexpressions_are_one_term_but_count_each_time_in_the_size() {
        let text = "select(a-b<0.0,-(a-b),a-b)/index(0)";
        let expression = parse(text);
        assert_eq!(expression.to_text(&["a", "b"]), text);
        assert_eq!(expression.terms.0.len(), 9);
        assert_eq!((expression.size().steps, expression.size().height), (15, 5));
    }

    #[test]
    fn inlining_puts_one_expression_in_place_of_an_input_of_another() {
        let mut terms = Terms::default();
        let inputs = [0, 1].map(|input| terms.add(Term::Input(input)));
        let sum = terms.inline(&parse("a + b"), &inputs);
        let root = terms.inline(&parse("a * abs(b)"), &[sum, inputs[0]]);
        let merged = Expression { arithmetic: DType::F32, terms, root };
        assert_eq!(merged.to_text(&["x", "y"]), "(x+y)*abs(x)");
    }
}
