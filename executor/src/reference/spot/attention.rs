//! The spots of `attention`.

use stream_executor_sdk::ops::Attention;

use super::{MAX_SPOTS, MAX_TERMS, MAX_TERMS_OF_SPOT, Patterns, SpotCheck, offset, random_index};
use crate::reference::array::Array;
use crate::reference::compare::Tolerance;
use crate::reference::products::{attention_score, attention_weights};
use crate::{DType, Descriptor, Result};

/// The weights of a row are most of a spot's work, so each row has several spots.
const SPOTS_OF_ROW: usize = 8;
const MIN_ROWS: usize = 4;

/// The multiplications of the whole op, or `None` if even `MIN_ROWS` rows would take too long.
pub(super) fn work(op: &Attention) -> Option<usize> {
    let rows = op.batch * op.queries * op.heads;
    let terms_of_row = op.keys.saturating_mul(op.depth + op.width);
    let is_affordable = terms_of_row <= MAX_TERMS_OF_SPOT * SPOTS_OF_ROW / MIN_ROWS;
    (is_affordable && op.width > 0).then(|| rows.saturating_mul(terms_of_row))
}

pub(super) fn check(descriptor: &Descriptor, op: &Attention) -> Result<SpotCheck> {
    let mut patterns = Patterns::new(descriptor)?;
    // With scores of a few units, the keys weigh differently enough for a wrong weight to show.
    let spread = (6.0 / (op.scale.abs() * (op.depth as f64).sqrt())).clamp(1e-3, 1e3);
    patterns.replace(&op.q, |random| spread * random);
    if let Some(lengths) = &op.lengths {
        // A causal sequence with fewer keys than queries is rare, and may take a slow path.
        let fewest = (op.keys / 2).max(if op.causal { op.queries } else { 0 }).min(op.keys);
        let spare = (op.keys - fewest) as f64;
        patterns.replace(lengths, |random| (fewest as f64 + spare * (1.0 + random) / 2.0).ceil());
    }

    if let Some(mask) = op.mask.as_ref().filter(|mask| mask.dtype == DType::Bool) {
        patterns.replace(mask, |random| f64::from(random > -0.5));
    }
    let rows = (MAX_TERMS / (op.keys * op.depth).max(1)).clamp(MIN_ROWS, MAX_SPOTS / SPOTS_OF_ROW);
    let mut offsets = Vec::new();
    let mut expected = Array::zeros(op.out.dtype, rows * SPOTS_OF_ROW + 1)?;
    let typical_magnitude = 1.0 / (op.keys.max(1) as f64).sqrt();
    expected.set_real(rows * SPOTS_OF_ROW, typical_magnitude);
    for row in 0..rows {
        let row = Row::at(op, &random_index(row, &op.out.shape));
        let weights = row.weights(op, &patterns);
        for _ in 0..SPOTS_OF_ROW {
            let spot = offsets.len();
            let column = random_index(spot, &[op.width])[0];
            let value =
                |key| patterns.value(&op.v, offset(&op.v, &[row.sequence, key, row.group, column]));
            let terms = weights.iter().enumerate().map(|(key, weight)| weight * value(key));
            expected.set_real(spot, terms.sum());
            offsets.push(offset(&op.out, &[row.sequence, row.query, row.head, column]));
        }
    }
    let tolerance = Tolerance::of_products(op.out.dtype, op.precision)?;
    Ok(SpotCheck { patterns, offsets, expected, tolerance })
}

/// One head of one query.
struct Row {
    sequence: usize,
    query: usize,
    head: usize,
    group: usize,
}

impl Row {
    /// The row of an element of the result.
    fn at(op: &Attention, index: &[usize]) -> Self {
        let group = index[2] / (op.heads / op.groups);
        Self { sequence: index[0], query: index[1], head: index[2], group }
    }

    /// The softmax weight of each key.
    fn weights(&self, op: &Attention, patterns: &Patterns) -> Vec<f64> {
        let mut length = op.keys;
        if let Some(lengths) = &op.lengths {
            length =
                length.min(patterns.value(lengths, offset(lengths, &[self.sequence])) as usize);
        }

        let of_query = |feature| offset(&op.q, &[self.sequence, self.query, self.head, feature]);
        let query: Vec<_> =
            (0..op.depth).map(|feature| patterns.value(&op.q, of_query(feature))).collect();
        let score = |key| {
            let first = offset(&op.k, &[self.sequence, key, self.group]);
            let of_key = (0..op.depth)
                .map(|feature| patterns.value(&op.k, first + feature * op.k.strides[3]));
            let product = query.iter().zip(of_key).map(|(q, k)| q * k).sum();
            let in_mask = [self.sequence, self.head, self.query, key];
            let mask =
                || op.mask.as_ref().map_or(0.0, |it| patterns.value(it, offset(it, &in_mask)));
            attention_score(op, product, mask)
        };
        attention_weights(op, self.query, length, score)
    }
}
