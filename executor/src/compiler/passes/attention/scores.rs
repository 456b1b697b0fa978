//! Reads the maps between the first product of an attention and its softmax.

use stream_executor_sdk::expr::{Binary, Unary};
use stream_executor_sdk::ops::Attention;

use super::is_plain_product;
use crate::DType;
use crate::compiler::expression::{Term, TermId};
use crate::compiler::trace::Trace;

/// The most terms that are searched for the product.
const MAX_VISITS: usize = 32;
/// A score up to this is taken to hide its key.
const MAX_HIDING_SCORE: f64 = -1e9;
/// The same among 16-bit scores, whose least value may be -65504.
const MAX_HIDING_HALF_SCORE: f64 = -6e4;
/// What a 16-bit score that hides its key is multiplied by, so that as a mask it does so too.
const HALF_HIDING_FACTOR: f64 = 16384.0;
const _: () =
    assert!(MAX_HIDING_HALF_SCORE * HALF_HIDING_FACTOR <= Attention::MAX_HIDING_BIAS as f64);

/// Scores of the form `softcap * tanh(scale * product / softcap) + bias`.
pub(super) struct Scores {
    /// The result of a `gemm`.
    pub product: TermId,
    pub scale: f64,
    pub softcap: Option<f64>,
    pub bias: Option<TermId>,
    /// Whether `bias` stands for a `select` that hides keys.
    hides_keys: bool,
}

impl Scores {
    /// `logits` is the input of the softmax.
    pub fn of(trace: &mut Trace<'_, '_>, logits: TermId) -> Option<Self> {
        let source = trace.uncast(logits);
        let is_half = trace.tensor(source)?.view.dtype.size() < DType::F32.size();
        let hiding_score = if is_half { MAX_HIDING_HALF_SCORE } else { MAX_HIDING_SCORE };
        let mut reader = Reader { trace, hiding_score, largest_hiding: f64::MIN, visits: 0 };
        let mut scores = reader.scores(logits)?;
        if reader.largest_hiding > Attention::MAX_HIDING_BIAS.into() {
            scores.bias = scores.bias.map(|bias| reader.lowered_where_hiding(bias));
        }
        Some(scores)
    }
}

struct Reader<'t, 'g, 'p> {
    trace: &'t mut Trace<'g, 'p>,
    hiding_score: f64,
    /// The largest number that has been seen to hide a key.
    largest_hiding: f64,
    visits: usize,
}

impl Reader<'_, '_, '_> {
    fn scores(&mut self, id: TermId) -> Option<Scores> {
        self.visits += 1;
        if self.visits > MAX_VISITS || !self.trace.is_private(id) {
            return None;
        }
        let opened = self.trace.open(id);
        match self.trace.terms.get(opened) {
            Term::Input(_) => self.product(opened),
            Term::Binary(Binary::Multiply, [a, b]) => match self.trace.terms.number(a) {
                Some(factor) => self.scaled(b, factor),
                None => self.scaled(a, self.trace.terms.number(b)?),
            },
            Term::Binary(Binary::Divide, [a, b]) => {
                self.scaled(a, self.trace.terms.number(b)?.recip())
            }
            Term::Binary(Binary::Add, [a, b]) => self.biased(a, b).or_else(|| self.biased(b, a)),
            Term::Binary(Binary::Subtract, [a, b]) => {
                let negated = self.trace.terms.add(Term::Unary(Unary::Negate, [b]));
                self.biased(a, negated)
            }
            Term::Binary(Binary::Max, [a, floor]) => self.clamped(a, floor),
            Term::Unary(Unary::Tanh, [x]) => {
                let scores = self.scores(x)?;
                let is_plain = scores.bias.is_none() && scores.softcap.is_none();
                is_plain.then_some(Scores { softcap: Some(1.0), ..scores })
            }
            Term::Select([condition, if_true, if_false]) => {
                self.masked(condition, if_true, if_false)
            }
            _ => None,
        }
    }

    /// The scores that are the result of a product, matrix for matrix.
    fn product(&mut self, product: TermId) -> Option<Scores> {
        let gemm = self.trace.writer(product).filter(|writer| is_plain_product(writer))?;
        let made = &gemm.edge("out")?.view;
        let read = &self.trace.tensor(product)?.view;
        let is_whole = read.is_dense() && read.len() == made.len();
        let has_same_matrices = made.shape.ends_with(&read.shape[2..]);
        let scores = Scores { product, scale: 1.0, softcap: None, bias: None, hides_keys: false };
        (is_whole && has_same_matrices).then_some(scores)
    }

    fn scaled(&mut self, id: TermId, factor: f64) -> Option<Scores> {
        let mut scores = self.scores(id)?;
        // A score that has hidden its key may no longer do so once it is scaled down.
        if factor <= 0.0 || (scores.hides_keys && factor < 1.0) {
            return None;
        }
        scores.scale *= factor;
        scores.softcap = scores.softcap.map(|softcap| softcap * factor);
        if let Some(bias) = &mut scores.bias {
            let factor = self.trace.terms.add_number(factor);
            *bias = self.trace.terms.add(Term::Binary(Binary::Multiply, [*bias, factor]));
        }
        Some(scores)
    }

    fn biased(&mut self, id: TermId, bias: TermId) -> Option<Scores> {
        let scores = self.scores(id)?;
        let sum = |earlier| self.trace.terms.add(Term::Binary(Binary::Add, [earlier, bias]));
        Some(Scores { bias: Some(scores.bias.map_or(bias, sum)), ..scores })
    }

    /// Scores that are kept from falling below `floor`, which only hidden ones would.
    fn clamped(&mut self, id: TermId, floor: TermId) -> Option<Scores> {
        self.hiding_number(floor)?;
        let scores = self.scores(id)?;
        let bias = self.trace.terms.add(Term::Binary(Binary::Max, [scores.bias?, floor]));
        Some(Scores { bias: Some(bias), hides_keys: true, ..scores })
    }

    /// A `select` between scores and a number that hides the key.
    fn masked(&mut self, condition: TermId, if_true: TermId, if_false: TermId) -> Option<Scores> {
        let hides_if_true = self.hiding_number(if_true).is_some();
        let [seen, hidden] = if hides_if_true { [if_false, if_true] } else { [if_true, if_false] };
        let hidden = self.hiding_number(hidden)?;
        let scores = self.scores(seen)?;

        let terms = &mut self.trace.terms;
        let seen = scores.bias.unwrap_or_else(|| terms.add(Term::ZERO));
        let hidden = terms.add_number(hidden);
        let arguments =
            if hides_if_true { [condition, hidden, seen] } else { [condition, seen, hidden] };
        Some(Scores { bias: Some(terms.add(Term::Select(arguments))), hides_keys: true, ..scores })
    }

    fn hiding_number(&mut self, id: TermId) -> Option<f64> {
        let number = self.trace.terms.number(id).filter(|&score| score <= self.hiding_score)?;
        self.largest_hiding = self.largest_hiding.max(number);
        Some(number)
    }

    /// `bias`, with each value that hides a 16-bit score made low enough to hide any. They keep their
    /// order, which decides a row whose keys are all hidden.
    fn lowered_where_hiding(&mut self, bias: TermId) -> TermId {
        let terms = &mut self.trace.terms;
        let [limit, factor] =
            [self.hiding_score, HALF_HIDING_FACTOR].map(|it| terms.add_number(it));
        let hides = terms.add(Term::Binary(Binary::LessEqual, [bias, limit]));
        let lowered = terms.add(Term::Binary(Binary::Multiply, [bias, factor]));
        terms.add(Term::Select([hides, lowered, bias]))
    }
}
